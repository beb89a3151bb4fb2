"""A model repository for Triton Inference Server: NAME/config.pbtxt and NAME/VERSION/model.plan."""

import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensoracle.cache.entries import SHORT_KEY, inspect_file
from tensoracle.cache.parcel import Parcel
from tensoracle.cache.triton_config import largest_batch, model_config
from tensoracle.core import ArgumentError, SampleCheckError, SignatureError, _native, digest_file
from tensoracle.core.atomic_file import atomic_write
from tensoracle.core.errors import file_errors

_log = logging.getLogger("tensoracle")
_PLAN = "model.plan"


@dataclass(frozen=True)
class TritonModel:
    """An exported entry. `name` is the model's, which is the entry's where a folder can have that."""

    name: str
    key: str
    version: int
    plan: Path


def _joins_rows(parcel: Parcel, header: dict[str, Any]) -> bool:
    """Whether the source, or else the engine, has been shown to compute each row of the first axis alone."""
    first_axes = dict.fromkeys((tensor["name"] for tensor in header["io"]), 0)
    by_source = first_axes in header["build"].get("notes", {}).get("rows", {}).values()
    proved = by_source or any(verdict.independent_rows for verdict in parcel.verdicts)
    if not proved and largest_batch(header) > 1:
        _log.warning(
            "Triton will not batch the requests of %r, since its rows are not proved independent. If they are, open "
            "a Batcher on the engine once, which proves that, and export it again.",
            parcel.name,
        )
    return proved


def _updates_a_cache(engine: Path, header: dict[str, Any]) -> bool:
    """The record of the network follows the plan, and names each layer's type."""
    with file_errors("read", engine), engine.open("rb") as file:
        file.seek(header["sections"]["network"][0])
        return b'"KV_CACHE_UPDATE"' in file.read()


def _require_servable(parcel: Parcel, header: dict[str, Any], unchecked: bool) -> None:
    if program := header["build"].get("program"):
        raise SignatureError(
            f"{parcel.name!r} is a program: it launches {program['launches'][0]!r} between its plans, and Triton's "
            "TensorRT backend runs one plan. Serve it with tensoracle, as in Triton's Python backend. If the "
            "kernels are there only for speed, build it with tune='one_plan'.",
            kind="program",
        )
    if header["identity"].get("model", {}).get("live_weights"):
        raise SignatureError(
            f"{parcel.name!r} reads its weights from its PyTorch module, which Triton does not have. Build it "
            "without live_weights.",
            kind="live_weights",
        )
    if _updates_a_cache(parcel.files[-1].source, header):
        raise SignatureError(
            f"{parcel.name!r} writes an output over one of its inputs, as a KV cache update does, and Triton gives "
            "each its own memory. Serve it with tensoracle, or build it to return a new tensor."
        )
    if not header.get("samples"):
        _log.warning("%r has no samples, so its plan has never been checked", parcel.name)
    elif not parcel.verdicts and unchecked:
        _log.warning("the plan of %r has never been checked here, and Triton will not check it", parcel.name)
    elif not parcel.verdicts:
        raise SampleCheckError(
            f"the plan of {parcel.name!r} has never been checked here, and Triton will not check it. Load it once on "
            f"a GPU, as `tensoracle bench {parcel.key[:SHORT_KEY]}` does; or give --unchecked (unchecked=True).",
            kind="unchecked",
        )


def _config_for(folder: Path, parcel: Parcel, header: dict[str, Any]) -> str | None:
    """None if the one that is there was written for the same tensors. It stays, with any edits."""
    config, path = (
        model_config(folder.name, header, joins_rows=_joins_rows(parcel, header)),
        folder / "config.pbtxt",
    )
    stamp = f"# From tensoracle, for the signature {hashlib.sha256(config.encode()).hexdigest()[:16]}."
    with file_errors("read", path):
        if not path.exists():
            return f"{stamp}\n{config}"
        if stamp.encode() in path.read_bytes():
            return None
    raise ArgumentError(
        f"{os.fspath(path)!r} was not written for this engine's tensors, ranges and batching. "
        "Remove that model's folder, or export to another repository."
    )


def _add_version(folder: Path, engine: Path) -> int:
    """The version that holds the plan. Triton may be polling, so a new one appears whole."""
    numbers = [int(name) for name in os.listdir(folder) if re.fullmatch("[1-9][0-9]*", name)]
    last = max(numbers, default=0)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
        staged, present = Path(scratch, "version"), folder / str(last) / _PLAN
        staged.mkdir()
        _native.open_entry(json.dumps({"path": os.fspath(engine), "will_load": False})).save_plan(
            staged / _PLAN
        )
        if present.is_file() and digest_file(present) == digest_file(staged / _PLAN):
            return last
        staged.rename(folder / str(last + 1))
    return last + 1


def _advise(name: str, identity: dict[str, Any], libraries: Sequence[Path]) -> None:
    needs = "Triton needs, for %r, --backend-config=tensorrt,%s"
    if libraries:
        _log.warning(needs, name, f'plugins="{";".join(os.fspath(path.absolute()) for path in libraries)}"')
    if identity["settings"].get("version_compatible"):
        _log.warning(needs, name, "version-compatible=true")
    if identity["backend"]["name"] == "tensorrt_rtx":
        _log.warning(
            "%r was built by TensorRT-RTX, whose plans Triton's TensorRT backend does not load; "
            "for that backend, build it with the server's version of TensorRT",
            name,
        )


def _write_model(folder: Path, parcel: Parcel, config: str | None) -> TritonModel:
    with file_errors("write", folder):
        folder.mkdir(parents=True, exist_ok=True)
        if config is not None:
            with atomic_write(folder / "config.pbtxt") as file:
                file.write(config.encode())
        for library in (file for file in parcel.files if file.name.endswith(".so")):
            with library.open() as source, atomic_write(folder / Path(library.name).name) as copy:
                shutil.copyfileobj(source, copy)
        version = _add_version(folder, parcel.files[-1].source)
    return TritonModel(folder.name, parcel.key, version, folder / str(version) / _PLAN)


def write_repository(repository: Path, parcels: Sequence[Parcel], unchecked: bool) -> list[TritonModel]:
    by_folder: dict[Path, Parcel] = {}
    for parcel in parcels:
        folder = repository / re.sub(r"^\.|[^A-Za-z0-9_.-]", "_", parcel.name)
        if (other := by_folder.setdefault(folder, parcel)) is not parcel:
            raise ArgumentError(
                f"{other.key[:SHORT_KEY]} and {parcel.key[:SHORT_KEY]} would both be the model {folder.name!r}; "
                "give the key of one",
                kind="ambiguous",
            )
    headers = {
        folder: inspect_file(parcel.files[-1].source)["header"] for folder, parcel in by_folder.items()
    }
    for folder, parcel in by_folder.items():
        _require_servable(parcel, headers[folder], unchecked)
    configs = {folder: _config_for(folder, by_folder[folder], header) for folder, header in headers.items()}
    models = []
    for folder, parcel in by_folder.items():
        models.append(_write_model(folder, parcel, configs[folder]))
        identity = headers[folder]["identity"]
        _advise(folder.name, identity, [folder / f"{digest}.so" for digest in identity["plugins"]])
    return models
