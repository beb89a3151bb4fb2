"""Which kind of graph a caller has given."""

from tensoracle.runtime.declaring.options import EngineOptions
from tensoracle.runtime.graphs.function import FunctionGraph, GraphFunction
from tensoracle.runtime.graphs.onnx.model import OnnxGraph, OpenedOnnx
from tensoracle.runtime.graphs.protocol import Graph
from tensoracle.runtime.graphs.torch.graph import TorchGraph


def graph_of(given: GraphFunction | TorchGraph, options: EngineOptions) -> Graph:
    """Raises ArgumentError, and TypeError for a keyword that is unknown or missing."""
    if isinstance(given, TorchGraph):
        # It imports torch.
        from tensoracle.runtime.graphs.torch.opening import OpenedModule

        return OpenedModule(given, options)
    return OpenedOnnx(given, options) if isinstance(given, OnnxGraph) else FunctionGraph(given, options)
