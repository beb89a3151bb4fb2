"""From specs to a verified bundle."""

import copy
import hashlib
import json
import os
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensoracle.bundle.bundle import MANIFEST_NAME, StrPath
from tensoracle.core import ArgumentError, _native
from tensoracle.core.operators import OperatorSpec
from tensoracle.core.paths import user_path
from tensoracle.producer import folder, standard_headers
from tensoracle.producer.compiler import FIXED_OPTIONS, check_target, compile_kernel, describe_compiler
from tensoracle.producer.embedding import embedding_source
from tensoracle.producer.sources import SourceSet, read_file
from tensoracle.producer.spec import KernelSpec, check_operators
from tensoracle.producer.targets import DEFAULT_TARGETS, Target, parse_targets, with_ptx

_SCHEMA_VERSION = 1
_Earlier = dict[str, tuple[dict[str, Any], bytes]]


class RegisterSpillWarning(UserWarning):
    """A kernel keeps some of its values in local memory, for lack of registers."""


@dataclass(frozen=True)
class BuildResult:
    """`compiled` and `reused` name files. `spills` has a sentence for each cubin that spills registers."""

    root: Path
    digest: str
    compiled: tuple[str, ...]
    reused: tuple[str, ...]
    spills: tuple[str, ...]
    log: str  # the compiler's warnings, for what was compiled


@dataclass(frozen=True)
class _Product:
    entry: dict[str, Any]
    code: bytes
    origin: str  # "compiled", "reused" or "ready-made"
    log: str = ""


def _entry(spec: KernelSpec, code: bytes, facts: dict[str, Any]) -> dict[str, Any]:
    """Checks the spec against the code, and describes the two for the manifest."""
    entry = spec.declaration() | facts
    _native.check_cubin(json.dumps(entry), code, _label(spec))
    image = _native.describe_cubin(code, _label(spec))
    entry.setdefault("architecture", image["architecture"])
    kernels = image["kernels"] if image["format"] == "cubin" else []
    kernel: dict[str, int] = next((kernel for kernel in kernels if kernel["symbol"] == entry["symbol"]), {})
    entry |= {name: kernel.get(name, 0) for name in ("registers", "shared_memory", "stack")}
    entry |= {"format": image["format"], "size": len(code), "sha256": hashlib.sha256(code).hexdigest()}
    return entry | {"file": folder.cubin_name(entry)}


def _label(spec: KernelSpec) -> str:
    return os.fspath(spec.source).encode(errors="backslashreplace").decode()


def _adopt(spec: KernelSpec) -> _Product:
    code = read_file(spec.source)
    sources = {Path(spec.source).name: hashlib.sha256(code).hexdigest()}
    facts = {"sources": sources, "options": [], "inputs": "", "spilled_bytes": 0}
    return _Product(_entry(spec, code, facts), code, "ready-made")


def _inputs_digest(spec: KernelSpec, sources: SourceSet, target: Target, standard: bool) -> str:
    # The texts show which header each include resolved to, which the files' digests alone do not.
    given = (standard_headers.HEADERS if standard else {}) | sources.texts()
    texts = {name: hashlib.sha256(text).hexdigest() for name, text in given.items()}
    declared = [spec.symbol or spec.name, [kind for _, kind in spec.declaration()["signature"]]]
    inputs = [
        describe_compiler(),
        FIXED_OPTIONS,
        sources.main,
        sources.digests(),
        texts,
        declared,
        spec.compiler_options(),
        target.spelled(),
    ]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def _produce(spec: KernelSpec, sources: SourceSet, target: Target, earlier: _Earlier) -> _Product:
    facts: dict[str, Any] = {"architecture": target.spelled(), "options": spec.compiler_options()}
    digests = (_inputs_digest(spec, sources, target, standard) for standard in (False, True))
    if digest := next(filter(earlier.__contains__, digests), None):
        entry, code = earlier[digest]
        facts |= {name: entry[name] for name in ("symbol", "sources", "inputs", "spilled_bytes")}
        return _Product(_entry(spec, code, facts), code, "reused")
    # Each target may find other computed includes.
    sources = copy.deepcopy(sources)
    compiled = compile_kernel(sources, spec.symbol or spec.name, spec.compiler_options(), target)
    facts |= {"symbol": compiled.symbol, "spilled_bytes": compiled.spilled_bytes}
    facts |= {
        "sources": sources.digests(),
        "inputs": _inputs_digest(spec, sources, target, compiled.used_standard_headers),
    }
    entry = _entry(spec, compiled.code, facts)
    # PTX also tells a float from an integer of the same size.
    _native.check_cubin(json.dumps(entry), compiled.ptx or None, _label(spec))
    return _Product(entry, compiled.code, "compiled", compiled.log)


def _produce_all(
    specs: list[KernelSpec], targets: list[Target], ptx: bool | str, earlier: _Earlier, jobs: int
) -> list[_Product]:
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = []
        for spec in specs:
            if spec.ready_made:
                futures.append(pool.submit(_adopt, spec))
                continue
            sources = SourceSet(spec.source, spec.include_dirs)
            for target in parse_targets(spec.targets) if spec.targets else with_ptx(targets, ptx):
                check_target(target)
                futures.append(pool.submit(_produce, spec, sources, target, earlier))
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def compile_bundle(
    specs: KernelSpec | Iterable[KernelSpec],
    root: StrPath,
    targets: str | Iterable[str | int] = DEFAULT_TARGETS,
    *,
    operators: OperatorSpec | Iterable[OperatorSpec] = (),
    ptx: bool | str = False,
    jobs: int | None = None,
    force: bool = False,
) -> BuildResult:
    """Compiles each spec for each target, and writes the cubins, bundle.json and bundle.cpp into `root`.

    `operators` are for graphs to call, in an engine that is opened with `kernels=[root]`.
    `ptx` adds PTX for GPUs with no cubin: True for the oldest target, or a name such as "sm80". Cubins already in
    `root` are kept if their inputs are the same, unless `force` is set. Nothing is written until all of the
    bundle has compiled and verified. Raises CompileError, and ArgumentError where a signature does not match the
    code; both are ValueErrors. Spilled registers give a RegisterSpillWarning.
    """
    built = compile_quietly(specs, root, targets, operators=operators, ptx=ptx, jobs=jobs, force=force)
    for spill in built.spills:
        warnings.warn(spill, RegisterSpillWarning, stacklevel=2)
    return built


def compile_quietly(
    specs: KernelSpec | Iterable[KernelSpec],
    root: StrPath,
    targets: str | Iterable[str | int],
    *,
    operators: OperatorSpec | Iterable[OperatorSpec] = (),
    ptx: bool | str = False,
    jobs: int | None = None,
    force: bool = False,
) -> BuildResult:
    """As compile_bundle, with no warning: a caller can do nothing about the spills of tensoracle's own kernels."""
    specs, root = [specs] if isinstance(specs, KernelSpec) else list(specs), user_path(root, "root")
    if not specs or not all(isinstance(spec, KernelSpec) for spec in specs):
        raise ArgumentError(f"specs is {specs!r}; pass one or more KernelSpec")
    if jobs is not None and jobs < 1:
        raise ArgumentError(f"jobs is {jobs}; it must be at least 1")
    operators = [operators] if isinstance(operators, OperatorSpec) else list(operators)
    check_operators(operators, specs)
    folder.check_replaceable(root)
    earlier = {} if force else folder.earlier_cubins(root)
    products = _produce_all(specs, parse_targets(targets), ptx, earlier, jobs or len(os.sched_getaffinity(0)))

    manifest: dict[str, Any] = {
        "schema_version": _SCHEMA_VERSION,
        "compiler": None if all(spec.ready_made for spec in specs) else describe_compiler(),
        "cubins": [product.entry for product in products],
    }
    if operators:
        manifest["operators"] = [operator.to_manifest() for operator in operators]
    manifest["digest"] = folder.manifest_digest(manifest)
    files = {product.entry["file"]: product.code for product in products}
    files[MANIFEST_NAME] = (json.dumps(manifest, indent=1, sort_keys=True) + "\n").encode()
    _native.read_bundle(lambda name, _: files.get(name), "the new bundle")
    folder.replace_bundle(root, files | {folder.EMBEDDING_NAME: embedding_source(manifest, files)})

    spills = tuple(
        "kernel {kernel!r} ({variant}, {architecture}) spills {spilled_bytes} bytes a thread to local memory "
        "with {registers} registers".format(**entry)
        for entry in manifest["cubins"]
        if entry["spilled_bytes"]
    )
    return BuildResult(
        root=root,
        digest=manifest["digest"],
        compiled=tuple(product.entry["file"] for product in products if product.origin == "compiled"),
        reused=tuple(product.entry["file"] for product in products if product.origin == "reused"),
        spills=spills,
        log="\n".join(dict.fromkeys(product.log for product in products if product.log)),
    )
