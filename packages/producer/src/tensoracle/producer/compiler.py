"""NVRTC, and the CUDA headers beside it."""

import ctypes
import functools
import importlib.util
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from tensoracle.core import ArgumentError, TensoracleError
from tensoracle.producer import standard_headers
from tensoracle.producer.sources import SourceSet
from tensoracle.producer.targets import Target

FIXED_OPTIONS = [
    # With a driver present NVRTC would otherwise start CUDA and use its cache, whose hits have no spill report.
    "--no-cache",
    "--ptxas-options=-v",
    # Without it, NVRTC 13.0 takes a generic lambda in a kernel for a host function.
    "--device-as-default-execution-space",
]
_LOCATION = re.compile(r"^(\S.*?)\((\d+)\):", re.MULTILINE)
_NOT_FOUND = re.compile(
    r'^(\S.*?)\(\d+\): catastrophic error.*(?:cannot|could not) open source file "(.+?)"', re.M
)
_STATISTICS = re.compile(r"^ptxas\s+(?:info|\.).*\n?|^\s+\d+ bytes stack frame.*\n?", re.MULTILINE)


class CompileError(TensoracleError, ValueError):
    """A source did not compile. The message holds the compiler's log, with files and lines."""


@dataclass(frozen=True)
class Compiled:
    code: bytes
    ptx: bytes
    symbol: str
    spilled_bytes: int  # the stores of one thread
    log: str
    used_standard_headers: bool


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def _fetch(program: object, size_of: Callable[..., Any], copy: Callable[..., Any]) -> bytes:
    content = bytearray(_call(size_of, program))
    if content:
        _call(copy, program, content)
    return bytes(content)


def _wheel_folders() -> list[Path]:
    wheels = importlib.util.find_spec("nvidia")
    return [Path(folder, "cu13") for folder in (wheels and wheels.submodule_search_locations) or ()]


def _load_wheels_nvrtc() -> None:
    """cuda-bindings takes one that is loaded, but looks for a wheel only in site-packages, and not along sys.path."""
    libraries = (folder / "lib/libnvrtc.so.13" for folder in _wheel_folders())
    if library := next(filter(Path.is_file, libraries), None):
        # NVRTC opens its builtins by name alone.
        for path in (*library.parent.glob("libnvrtc-builtins.so.13*"), library):
            ctypes.CDLL(str(path))


@functools.cache
def header_folders() -> list[Path]:
    roots = _wheel_folders()
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    folders = [
        root / part for root in [*roots, Path("/usr/local/cuda")] for part in ("include", "include/cccl")
    ]
    # The parts come from separate wheels, which need not share a folder.
    markers = ("cuda_fp16.h", "crt/mma.h", "cuda/std/version")
    found = (next((folder for folder in folders if (folder / marker).is_file()), None) for marker in markers)
    return [folder for folder in dict.fromkeys(found) if folder]


def _header_version(header: str, macro: str) -> int:
    for folder in header_folders():
        if (folder / header).is_file():
            found = re.search(rf"#\s*define\s+{macro}\s+(\d+)".encode(), (folder / header).read_bytes())
            return int(found[1]) if found else 0
    return 0


@functools.cache
def describe_compiler() -> dict[str, str | int]:
    """The versions that shape the output. Raises CompileError if NVRTC 13 cannot be loaded."""
    advice = "Install nvidia-cuda-nvrtc 13 and cuda-bindings 13."
    try:
        _load_wheels_nvrtc()
        major = nvrtc.nvrtcVersion()[1]
    except (RuntimeError, OSError) as error:
        raise CompileError(f"NVRTC could not be loaded ({error}). {advice}") from None
    if major < 13:
        raise CompileError(f"NVRTC {major} was loaded. {advice}")
    # Only its output tells the library's full version.
    program = _call(nvrtc.nvrtcCreateProgram, b"__global__ void probe() {}", b"probe.cu", 0, [], [])
    try:
        _call(nvrtc.nvrtcCompileProgram, program, 1, [b"--no-cache"])
        version = re.search(rb"V(\d+\.\d+\.\d+)", _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return {
        "nvrtc": version[1].decode() if version else "{}.{}".format(*nvrtc.nvrtcVersion()[1:]),
        "cuda_headers": _header_version("cuda_runtime_api.h", "CUDART_VERSION"),
        "cccl_headers": _header_version("cuda/std/__cccl/version.h", "CCCL_VERSION"),
    }


def check_target(target: Target) -> None:
    version, known = describe_compiler()["nvrtc"], _call(nvrtc.nvrtcGetSupportedArchs)
    if target.capability not in known or target.capability < {"": 0, "a": 90, "f": 100}[target.suffix]:
        names = ", ".join(f"sm{capability}" for capability in known)
        raise ArgumentError(
            f"NVRTC {version} has no target {target.spelled()}; it has {names}, "
            "with the suffix 'a' from sm90 and 'f' from sm100"
        )


def _readable(log: str, sources: SourceSet) -> str:
    """The diagnostics alone, as `path:line:`, which editors can follow."""

    def locate(match: re.Match[str]) -> str:
        if match[1] == "__nv_name_map":
            return "the kernel's name:"
        return f"{os.path.normpath(sources.real_path(match[1]) or match[1])}:{match[2]}:"

    return _LOCATION.sub(locate, _STATISTICS.sub("", log)).strip()


def _spilled_bytes(log: str, symbol: str) -> int:
    # A kernel's part of the log also covers the functions that it calls.
    part = log.partition(f"Compiling entry function '{symbol}'")[2].partition("Compiling entry function")[0]
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", part)))


def compile_kernel(sources: SourceSet, name: str, options: Sequence[str], target: Target) -> Compiled:
    """Compiles for one target. `sources` gains the headers that macros turn out to name.

    The standard headers are added only once the source has failed without them, so one that brings its own
    definitions, or asks `__has_include`, compiles as under plain NVRTC.
    """
    flags = [f"--gpu-architecture={target.spelled('_')}", *FIXED_OPTIONS, *options]
    flags += [f"--include-path={folder}" for folder in header_folders()]
    standard: dict[str, bytes] = {}
    while True:
        # The main file stays first, and a header of the project's wins.
        texts = sources.texts() | standard | sources.texts()
        main, *names = map(os.fsencode, texts)
        text, *headers = texts.values()
        program = _call(nvrtc.nvrtcCreateProgram, text, main, len(headers), headers, names)
        try:
            _call(nvrtc.nvrtcAddNameExpression, program, name.encode())
            (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [os.fsencode(flag) for flag in flags])
            raw_log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            log = raw_log.rstrip(b"\0").decode(errors="replace")
            if status == nvrtc.nvrtcResult.NVRTC_SUCCESS:
                symbol = _call(nvrtc.nvrtcGetLoweredName, program, name.encode()).decode()
                ptx = _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0")
                code = ptx if target.ptx else _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
                return Compiled(
                    code, ptx, symbol, _spilled_bytes(log, symbol), _readable(log, sources), bool(standard)
                )
        finally:
            nvrtc.nvrtcDestroyProgram(program)
        missing = _NOT_FOUND.search(log)
        if missing and sources.add_computed_include(missing[1], missing[2]):
            continue
        implicit = [f"--pre-include={header}" for header in sorted(standard_headers.implicit_headers(log))]
        implicit = [flag for flag in implicit if flag not in flags]
        if not implicit and (standard or not missing or missing[2] not in standard_headers.HEADERS):
            advice = standard_headers.advice_for(missing[2]) if missing else ""
            raise CompileError(
                f"{name!r} in {os.fspath(sources.files[sources.main].path)!r} did not compile for "
                f"{target.spelled()}:\n{_readable(log, sources) or status.name}\n{advice}".rstrip()
            )
        standard = standard_headers.HEADERS
        flags += implicit
