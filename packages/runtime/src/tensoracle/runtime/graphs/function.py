"""A function of (network, weights) as a graph."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tensoracle.core import ArgumentError, Weights
from tensoracle.runtime.declaring.dims import Axes, parse_dims, resolve_profiles
from tensoracle.runtime.declaring.options import EngineOptions, check_keywords, parse_profiles
from tensoracle.runtime.declaring.request import encode_profiles
from tensoracle.runtime.graphs.protocol import Graph
from tensoracle.runtime.graphs.references import parse_tolerance

GraphFunction = Callable[[Any, Weights], object]


def _what_to_call(graph: object) -> str | None:
    """For a model that was given where its graph belongs."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(graph, torch.nn.Module):
        return "a PyTorch module; call compile_module(module, example), or pass from_torch(module, example)"
    if isinstance(graph, str | os.PathLike):
        path = os.fspath(graph)
        if str(path).endswith((".engine", ".plan", ".trt")):
            return f"a path; for an engine's file, call load_engine({path!r})"
        return f"a path; for an ONNX file, pass from_onnx({path!r})"
    if type(graph).__name__ in ("ModelProto", "ONNXProgram"):
        return f"an ONNX {type(graph).__name__}; pass from_onnx(model)"
    if type(graph).__name__ == "ExportedProgram":
        return "an ExportedProgram; pass from_torch(program.module(), example)"
    return None


def _axes_of(network: Any) -> Axes:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    return {
        tensor.name: [
            size if size >= 0 else tensor.get_dimension_name(axis) or ""
            for axis, size in enumerate(tensor.shape)
        ]
        for tensor in inputs
    }


class FunctionGraph(Graph):
    """Its axes are known only once it has run, so `dims` and the patterns in `inputs` enter the key as they are."""

    takes_weights = True

    def __init__(self, function: Any, options: EngineOptions) -> None:
        if advice := _what_to_call(function):
            raise ArgumentError(f"graph is {advice}")
        check_keywords(options)
        self.profiles, self.dims = parse_profiles(options.get("inputs")), parse_dims(options.get("dims"))
        if not callable(function):
            raise ArgumentError(
                f"graph must be a function of (network, weights), not {type(function).__name__}"
            )
        if options.get("verify") not in (None, False) or parse_tolerance(options.get("tolerance")):
            raise ArgumentError(
                "verify and tolerance compare an engine with its ONNX model or its module, and a graph function has "
                "neither; give samples with the expected outputs"
            )
        if options.get("tune") not in (None, False, "default"):
            raise ArgumentError(
                "tune chooses among the forms of an ONNX model or a module; a graph function has one"
            )
        self.function = function
        self.graph_version = getattr(function, "graph_version", None)
        self.graph_files = tuple(map(Path, getattr(function, "graph_files", ())))

    def identify(self) -> Mapping[str, object]:
        return {"dims": self.dims} if any(self.dims) else {}

    def define(self, network: Any, weights: Weights) -> Mapping[str, object]:
        self.function(network, weights)
        if not network.num_outputs:
            # The core reports that, which is the greater fault.
            return {}
        return {"profiles": encode_profiles(resolve_profiles(_axes_of(network), self.profiles, self.dims))}
