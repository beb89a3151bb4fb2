"""TensorRT's ONNX parser."""

from typing import Any

from tensoracle.core import BackendError, BuildError
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.backend.retaining_network import RetainingNetwork
from tensoracle.runtime.backend.standard_plugins import register_standard_plugins


def create_parser(network: Any) -> Any:
    backend = active_backend()
    if not hasattr(backend.module, "OnnxParser"):
        raise BackendError(
            f"{backend.name} has no ONNX parser; install tensoracle-runtime[tensorrt] or [rtx]"
        )
    register_standard_plugins(backend)
    retains = type(network) is RetainingNetwork
    # The parser holds its network by a reference that the collector cannot see, so a cycle would never be freed.
    parser = backend.module.OnnxParser(network._network if retains else network, backend.logger)
    if retains:
        network._retained.append(parser)
    return parser


def libraries_of_parsed_plugins(network: RetainingNetwork) -> list[str]:
    """What a version-compatible plan must carry, for the operators that the parser made plugins of."""
    trt = active_backend().module
    parsers = (one for one in network._retained if isinstance(one, trt.OnnxParser))
    try:
        return sorted({path for parser in parsers for path in parser.get_used_vc_plugin_libraries()})
    except RuntimeError as error:
        raise BuildError(f"TensorRT could not find the plugins that this model needs: {error}") from None


def allow_unfused_attention(network: Any, layers: range) -> None:
    """The parser demands a fused kernel for each Attention. There is none for some widths, nor on some GPUs."""
    trt = active_backend().module
    for layer in map(network.get_layer, layers):
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            # The bindings hand out every layer as the base class.
            layer.__class__ = trt.IAttentionInputLayer
            layer.attention.decomposable = True
