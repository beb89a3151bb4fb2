"""Why a module has no engine, in a few words that hold no value of the caller's and so may be stored."""

import os
import re

import torch

from tensoracle.core import (
    ArgumentError,
    BuildError,
    CudaError,
    ExecutionError,
    FileError,
    LoadError,
    SampleCheckError,
    SignatureError,
    TensoracleError,
)

_BY_KIND = {
    "random": "it draws random numbers",
    "state": "it keeps state between calls",
    "unsteady": "its result varies in more than its tensors' values",
    "writes": "it changes an argument in a way that an engine cannot",
    "branch": "it branches on a size",
    "ties": "its choices hang on near ties, which rounding would decide",
    "float64": "it computes in float64",
    "reference": "it fails on made-up inputs",
    "too_large": "it runs out of memory in its check",
    "export": "it cannot be exported",
}
# The first sample has the example's shapes.
_WHATEVER_THE_SIZES = ("random", "state", "writes", "float64", "first_sample", "example")
_PLACE = re.compile(r"([^\s(\"']+\.py):(\d+)")
_OPERATOR = re.compile(r"operator ([\w:.]+)")


def _lacked_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or getattr(error, "kind", "") in ("too_large", "out_of_memory")
        or _lacked_memory(error.__cause__ or error.__context__)
    )


def is_lasting(error: Exception) -> bool:
    """Whether another process would meet it too. A full disk, a cache miss or a lack of memory may pass."""
    is_refusal = isinstance(error, BuildError | SampleCheckError | SignatureError | ArgumentError)
    return is_refusal and not _lacked_memory(error)


def is_shortage(error: Exception) -> bool:
    """Whether the disk is full, or the GPU too full to load an engine."""
    is_loading = isinstance(error, LoadError | CudaError | ExecutionError)
    return isinstance(error, FileError) or (is_loading and _lacked_memory(error))


def may_depend_on_sizes(error: Exception) -> bool:
    return getattr(error, "kind", "") not in _WHATEVER_THE_SIZES


def reason_for(error: Exception) -> str:
    if not is_lasting(error):
        first = str(error).strip().partition("\n")[0]
        return first if isinstance(error, TensoracleError) else f"{type(error).__name__}: {first}"
    if isinstance(error, SampleCheckError):
        return "its engine failed the check"
    words = _BY_KIND.get(getattr(error, "kind", ""), "TensorRT cannot build it")
    if isinstance(error, ArgumentError):
        words = "an engine cannot take its arguments or weights"
    if operator := _OPERATOR.search(str(error)):
        words += f": {operator[1].rstrip('.')}"
    place = _PLACE.search(str(error))
    return words + (f" ({os.path.basename(place[1])}:{place[2]})" if place else "")
