"""What is wrong with a machine. An error stops engines from being built or run safely; a warning may not."""

import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tensoracle.core import ArgumentError, _native
from tensoracle.core.terminal import format_size
from tensoracle.runtime.backend.library import EXTRAS, backend_named
from tensoracle.runtime.commands.machine import CacheFolder, InstalledBackend, Machine

_MIN_CAPABILITY = 75
# For the builds for each major CUDA version: the oldest driver that NVIDIA supports, and its CUDA version.
_OLDEST_DRIVERS = {12: (535, 12020), 13: (580, 13000)}
_RTX_CUDA = 12090
_LOW_SPACE = 1 << 30
# What each variable accepts, ignoring case where the pattern says so. Empty is the same as unset.
_FLAG = ("", "1 or 0")  # the core reads these
_SECONDS = (r"(?i)(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?", "a number of seconds")
_ANY = ("(?s).*", "")
_VARIABLES = {
    "TENSORACLE_BACKEND": ("|".join([*EXTRAS, *EXTRAS.values()]), f"one of {', '.join(EXTRAS)}"),
    "TENSORACLE_CACHE_DIR": _ANY,
    "TENSORACLE_CACHE_LAYERS": _ANY,
    "TENSORACLE_CHECK_GRAPH": _FLAG,
    "TENSORACLE_HEARTBEAT": _SECONDS,
    "TENSORACLE_LOCK_TIMEOUT": _SECONDS,
    "TENSORACLE_LOG": ("debug|info|warning", "debug, info or warning"),
    "TENSORACLE_NO_BUILD": _FLAG,
    "TENSORACLE_REMOTE": _ANY,
    "TENSORACLE_REMOTE_PUSH": _FLAG,
    "TENSORACLE_REMOTE_TIMEOUT": (rf"(?i)(?![0.]+$)({_SECONDS[0][4:]})", "a number of seconds above 0"),
}


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning"]
    code: str
    """A stable word for the cause."""
    message: str


def format_capability(capability: int) -> str:
    return f"{capability // 10}.{capability % 10}"


def format_cuda(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _driver(machine: Machine, active: InstalledBackend | None) -> Iterator[Finding]:
    driver = machine.driver
    if driver.problem:
        visible = machine.environment.get("CUDA_VISIBLE_DEVICES")
        hint = "" if visible is None else f" CUDA_VISIBLE_DEVICES is {visible!r}."
        builds = active is not None and active.name == "tensorrt_rtx"
        effect = "Engines can be built here, but not run." if builds else "Engines cannot be run here."
        yield Finding("warning" if builds else "error", "no_gpu", f"{driver.problem}.{hint} {effect}")
    if driver.cuda is not None:
        yield from _driver_age(driver.cuda, active)


def _driver_age(cuda: int, active: InstalledBackend | None) -> Iterator[Finding]:
    supports = f"the driver supports CUDA {format_cuda(cuda)}"
    build = active.cuda[0] if active is not None and len(active.cuda) == 1 else None
    release, needed = _OLDEST_DRIVERS.get(build or 12, _OLDEST_DRIVERS[13])
    if cuda >= needed:
        if cuda < _RTX_CUDA and active is not None and active.name == "tensorrt_rtx":
            message = f"{supports}, and TensorRT-RTX is made for {format_cuda(_RTX_CUDA)} or later."
            yield Finding("warning", "old_driver", f"{message} Try it with `tensoracle doctor --self-test`.")
        return
    needs = f"this build of {active.name}" if active is not None and build else "TensorRT"
    advice = f"Install driver {release} or later"
    if active is not None and cuda >= _OLDEST_DRIVERS[12][1]:
        advice += f", or uninstall this build and install tensoracle-runtime[{EXTRAS[active.name]}-cu12]"
    yield Finding("error", "old_driver", f"{supports}, and {needs} needs {format_cuda(needed)}. {advice}.")


def _gpus(machine: Machine, active: InstalledBackend | None) -> Iterator[Finding]:
    for name, capability in dict.fromkeys(
        (gpu["name"], gpu["compute_capability"]) for gpu in machine.driver.gpus
    ):
        gpu = f"{name} has compute capability {format_capability(capability)}"
        if capability < _MIN_CAPABILITY:
            yield Finding("error", "old_gpu", f"{gpu}; TensorRT needs 7.5 or later.")
        elif active is None or active.version is None or not active.compute_capabilities:
            continue
        elif advice := _native.backend_advice(
            json.dumps({"name": active.name, "version": active.version}), capability
        ):
            yield Finding("error", "unsupported_gpu", f"{gpu}. {advice}")
        elif capability not in active.compute_capabilities:
            refuses = tuple(map(int, active.version.split(".")[:2])) >= (1, 7)
            effect = (
                "Version 1.7 refuses such a GPU."
                if refuses
                else "It may work, but NVIDIA does not support it."
            )
            targets = ", ".join(map(format_capability, active.compute_capabilities))
            yield Finding(
                "error" if refuses else "warning",
                "unsupported_gpu",
                f"{gpu}, which is outside the support matrix of TensorRT-RTX {active.version} (its targets are "
                f"{targets}). {effect} Install tensoracle-runtime[tensorrt] for this GPU.",
            )
        elif capability == _MIN_CAPABILITY:
            yield Finding(
                "warning",
                "not_a_default_target",
                f"{gpu}, which TensorRT-RTX leaves out by default. Build with --compute-capabilities 75.",
            )


def _backends(machine: Machine) -> Iterator[Finding]:
    name = backend_named(machine.environment.get("TENSORACLE_BACKEND", ""))
    if name is not None and all(backend.name != name for backend in machine.backends):
        message = f"TENSORACLE_BACKEND asks for {name}, which is not installed. Install tensoracle-runtime"
        yield Finding("error", "no_backend", f"{message}[{EXTRAS[name]}].")
    elif not machine.backends:
        yield Finding(
            "error",
            "no_backend",
            "no TensorRT is installed. Install tensoracle-runtime[tensorrt] for data-centre GPUs, [rtx] for RTX "
            "GPUs and for building with no GPU, or [lean] to only load and run.",
        )
    for backend in machine.backends:
        if backend.problem:
            yield Finding("error" if backend.active else "warning", "broken_backend", backend.problem)
        if len(backend.cuda) > 1:
            yield Finding(
                "warning",
                "mixed_builds",
                f"{backend.name} is installed for CUDA {' and '.join(map(str, backend.cuda))}, and the builds "
                "overwrite each other's files. Uninstall both, and install one.",
            )


def _cache(cache: CacheFolder, builds: bool) -> Iterator[Finding]:
    what = f"the cache {'layer ' if cache.layer else ''}{cache.path!r}"
    if cache.layer and not cache.exists:
        yield Finding("warning", "missing_layer", f"{what} is not a folder. Check TENSORACLE_CACHE_LAYERS.")
    if cache.unreadable:
        yield Finding("error", "unreadable_cache", f"{what} cannot be read: {cache.unreadable}.")
    if cache.unwritable:
        yield Finding(
            "error" if builds else "warning",
            "unwritable_cache",
            f"{what} cannot be written ({cache.unwritable}), so neither engines nor compiled kernels are saved. "
            "Set TENSORACLE_CACHE_DIR to a folder of your own.",
        )
    elif cache.free is not None and cache.free < _LOW_SPACE:
        yield Finding(
            "warning",
            "low_space",
            f"{what} has {format_size(cache.free)} free. See `tensoracle cache prune`.",
        )
    if cache.world_writable:
        first, *others = cache.world_writable
        yield Finding(
            "error",
            "world_writable_cache",
            f"{first!r}{f' and {len(others)} more' if others else ''} can be written by every user, who can then "
            f"run code as you through {what}. Use `chmod o-w`, or move the cache.",
        )


def _flag(value: str) -> bool | None:
    try:
        return _native.read_flag("the flag", value)
    except ArgumentError:
        return None


def _environment(machine: Machine) -> Iterator[Finding]:
    for name, value in machine.environment.items():
        if name in _VARIABLES:
            pattern, expected = _VARIABLES[name]
            valid = re.fullmatch(pattern, value, re.ASCII) if pattern else _flag(value) is not None
            if value and not valid:
                # A wrong log level is ignored; the others make an open fail.
                severity: Literal["error", "warning"] = "warning" if name == "TENSORACLE_LOG" else "error"
                yield Finding(severity, "bad_setting", f"{name} is {value!r}; set it to {expected}.")
            elif pattern == _ANY[0] and (value != value.strip() or value[:1] in ("'", '"', "$")):
                message = f"{name} is {value!r}; its quotes, spaces or $ are taken as part of the name."
                yield Finding("warning", "odd_setting", message)
        elif name.startswith("TENSORACLE_"):
            suffixes = {known.partition("_")[2]: known for known in _VARIABLES}
            close = difflib.get_close_matches(name.partition("_")[2], suffixes, 1)
            hint = f" Did you mean {suffixes[close[0]]}?" if close else ""
            yield Finding("warning", "unknown_setting", f"{name} is not a setting of tensoracle.{hint}")
    if machine.missing_for_remote:
        yield Finding(
            "error",
            "no_remote_support",
            f"TENSORACLE_REMOTE is set, but {machine.missing_for_remote[0]} is missing. "
            "Install tensoracle-cache[remote].",
        )


def diagnose(machine: Machine) -> list[Finding]:
    """The errors, then the warnings."""
    active = next((backend for backend in machine.backends if backend.active), None)
    forbidden = _flag(machine.environment.get("TENSORACLE_NO_BUILD", ""))
    builds = not forbidden and (active is None or active.name != "tensorrt_lean")
    findings = [
        *_driver(machine, active),
        *_gpus(machine, active),
        *_backends(machine),
        *_environment(machine),
    ]
    findings += [finding for cache in machine.caches for finding in _cache(cache, builds)]
    return sorted(findings, key=lambda finding: finding.severity)
