"""A fused residual + layer norm for graph functions. Pass `plugins=[LIBRARY]` to open_engine."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensoracle.core import PluginError
from tensoracle.runtime import register_plugins, trt

LIBRARY = Path(__file__).with_name("liblayer_norm.so")


def create_plugin(gamma: ArrayLike, beta: ArrayLike, epsilon: float = 1e-5) -> Any:
    """The IPluginV3, which has its own copy of the values."""
    register_plugins(LIBRARY)
    creator = trt.get_plugin_registry().get_creator("ResidualLayerNorm", "1", "tensoracle_example")
    # A PluginField only points to its array.
    gamma, beta = (np.ascontiguousarray(values, np.float16) for values in (gamma, beta))
    epsilons = np.array([epsilon], np.float32)
    fields = [
        trt.PluginField("gamma", gamma, trt.PluginFieldType.FLOAT16),
        trt.PluginField("beta", beta, trt.PluginFieldType.FLOAT16),
        trt.PluginField("epsilon", epsilons, trt.PluginFieldType.FLOAT32),
    ]
    plugin = creator.create_plugin("layer_norm", trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD)
    if plugin is None:
        raise PluginError("ResidualLayerNorm refused its fields; TensorRT's log has the cause")
    return plugin


def add_residual_layer_norm(
    network: Any, x: Any, residual: Any, gamma: ArrayLike, beta: ArrayLike, epsilon: float = 1e-5
) -> Any:
    """Adds layer_norm(x + residual) * gamma + beta over the last axis of two fp16 tensors, and returns its tensor."""
    return network.add_plugin_v3([x, residual], [], create_plugin(gamma, beta, epsilon)).get_output(0)
