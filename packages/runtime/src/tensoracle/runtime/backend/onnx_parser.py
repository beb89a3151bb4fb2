"""TensorRT's ONNX parser."""

import mmap
from pathlib import Path
from typing import Any

from tensoracle.core import BackendError, BuildError
from tensoracle.runtime.backend.library import Backend, active_backend
from tensoracle.runtime.backend.log import ERRORS, Errors
from tensoracle.runtime.backend.retaining_network import RetainingNetwork

_MAX_REPORTED = 10


def _describe(error: Any) -> str:
    # Where there is no GPU, TensorRT-RTX adds a CUDA error that has nothing to do with the node.
    lines = (
        line
        for line in error.desc().splitlines()
        if "cudaError 35" not in line and "cudaError 100" not in line
    )
    description = " ".join(" ".join(lines).split())
    if error.node() < 0 or not error.node_operator():
        return description
    name = repr(error.node_name()) if error.node_name() else "with no name"
    functions = "".join(f" in the function {function!r}" for function in error.local_function_stack()[::-1])
    return f"node {name} ({error.node_operator()}, number {error.node()}){functions}: {description}"


def _explain(backend: Backend, parser: Any, path: Path, logged: list[str]) -> str:
    errors = [parser.get_error(index) for index in range(parser.num_errors)]
    lines = list(dict.fromkeys(map(_describe, errors) if errors else logged))
    if len(lines) > _MAX_REPORTED:
        lines[_MAX_REPORTED:] = [f"and {len(lines) - _MAX_REPORTED} more"]
    unknown = {error.node_operator() for error in errors if error.node_operator()}
    if unknown := {operator for operator in unknown if not parser.supports_operator(operator)}:
        remedy = "TensorRT-RTX takes no plugins" if backend.is_rtx else "or give plugins that provide them"
        lines.append(
            f"It has no {', '.join(sorted(unknown))}: export the model with other operators; {remedy}."
        )
    return "\n  ".join([f"{backend.name} {backend.version} cannot import {str(path)!r}:", *lines])


def parse_model(network: Any, model: mmap.mmap, path: Path) -> Any:
    """Adds the model to `network`. The parser that it returns owns the weights. Raises BuildError."""
    backend = active_backend()
    if not hasattr(backend.module, "OnnxParser"):
        raise BackendError(
            f"{backend.name} has no ONNX parser; install tensoracle-runtime[tensorrt] or [rtx]"
        )
    retains = type(network) is RetainingNetwork
    # The parser holds its network by a reference that the collector cannot see, so a cycle would never be freed.
    parser = backend.module.OnnxParser(network._network if retains else network, backend.logger)
    if retains:
        network._retained.append(parser)
    with Errors(quiet=ERRORS) as errors:
        parsed = parser.parse(model, str(path))
    if not parsed:
        raise BuildError(_explain(backend, parser, path, errors.messages), kind="onnx")
    return parser
