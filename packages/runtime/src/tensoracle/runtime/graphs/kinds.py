"""Which kind of graph a caller has given."""

from tensoracle.runtime.declaring.options import EngineOptions
from tensoracle.runtime.graphs.function import FunctionGraph, GraphFunction
from tensoracle.runtime.graphs.protocol import Graph, Model


def graph_of(given: GraphFunction | Model, options: EngineOptions) -> Graph:
    """It imports only the kind that is given. Raises ArgumentError, and TypeError for an unknown or missing keyword."""
    if not isinstance(given, Model):
        return FunctionGraph(given, options)
    from tensoracle.runtime.graphs.torch.graph import TorchGraph

    if isinstance(given, TorchGraph):
        from tensoracle.runtime.graphs.torch.opening import OpenedModule

        return OpenedModule(given, options)
    from tensoracle.runtime.graphs.onnx.model import OnnxGraph, OpenedOnnx

    assert isinstance(given, OnnxGraph)
    return OpenedOnnx(given, options)
