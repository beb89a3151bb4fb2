"""Passes that call tensoracle's own kernels where those beat TensorRT's by more than the cut between plans costs."""

from tensoracle.convert.onnx.forms.kernels.attention import use_attention_kernels
from tensoracle.convert.onnx.forms.kernels.depthwise import use_depthwise_kernels

__all__ = ["use_attention_kernels", "use_depthwise_kernels"]
