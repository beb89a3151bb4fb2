"""One valid call of each `add_*` method, and ways to change one thing about what it adds."""

import functools

import numpy as np
from small_graphs import finish

from tensoracle.runtime import active_backend, as_weights, constant, trt
from tensoracle.runtime.backend.log import COMPLAINTS, Errors

# TensorRT-RTX has neither. What a plugin layer adds to a record is tested with plugins themselves.
PLUGIN_METHODS = {"add_plugin", "add_plugin_v2", "add_plugin_v3"}
TENSORS = {
    "image": ("float32", (2, 4, 4, 16)),
    "matrix": ("float32", (4, 4)),
    "cube": ("float32", (2, 4, 4)),
    "half": ("float16", (2, 4, 4, 16)),
    "tokens": ("float16", (2, 4, 16)),
    "scores": ("float16", (2, 4, 2)),
    "experts": ("int32", (2, 4, 2)),
    "angles": ("float16", (2, 4, 8)),
    "indices": ("int32", (4, 4)),
    "lengths": ("int32", (2,)),
    "bounds": ("int32", (2, 4, 1)),
    "grid": ("float32", (2, 4, 4, 2)),
    "mask": ("bool", (2, 4, 4, 4)),
    "flags": ("bool", (4, 4)),
    "flag": ("bool", ()),
    "count": ("int32", ()),
    "scalar": ("float32", ()),
    "pair": ("float32", (2,)),
    "row": ("float32", (1, 4)),
    "quantized": ("int8", (4, 4)),
}


class Scene:
    """Two tensors of each kind in TENSORS, so that a layer can be given the other one."""

    def __init__(self, network):
        self.network, self._twins = network, {}
        for name, (dtype, shape) in TENSORS.items():
            first, second = (constant(network, np.ones(shape, dtype)) for _ in range(2))
            setattr(self, name, first)
            self._twins[first.name] = second
        self.x = network.add_input("x", trt.float32, (-1, 4))
        self.y = network.add_identity(self.x).get_output(0)
        finish(network, self.y)

    def weights(self, count, value=1.0):
        return as_weights(self.network, np.full(count, value, np.float32))

    def others(self, value):
        """Values of the kind of `value`, of which TensorRT should take at least one in its place."""
        if isinstance(value, trt.ITensor):
            return [self._twins[value.name]]
        if isinstance(value, trt.Weights | np.ndarray):
            return [self.weights(value.size or 4, 2.0)]
        if hasattr(value, "__members__"):
            return [member for member in value.__members__.values() if member != value]
        if isinstance(value, bool):
            return [not value]
        if isinstance(value, int):
            return [
                other
                for other in (value + 1, value + 2, value * 2, value - 1, value // 2, 1)
                if other != value
            ]
        if isinstance(value, float):
            return [0.375 if value != 0.375 else 0.5]
        if isinstance(value, str):
            return ["ij,jk->ki" if "->" in value else value + "2"]
        if isinstance(value, trt.Permutation):
            return [(1, 0)]
        if isinstance(value, list) and value and isinstance(value[0], trt.ITensor):
            return [[value[0], *self.others(value[1])]]
        if value is not None and len(value):
            *start, last = value
            return [[*start, last + 1], [*start, last * 2]]
        tensors = [self.mask, self.lengths, self.scalar]
        return [(1, 2), (1, 1, 1, 2), [1.0, 1.0, 2.0, 2.0], *tensors]


def recipes(s):
    """For each method, its arguments."""
    softmax, none = trt.AttentionNormalizationOp.SOFTMAX, trt.MatrixOperation.NONE
    convolution = (s.image, 4, (1, 1), s.weights(16), s.weights(4))
    scale = (s.image, trt.ScaleMode.CHANNEL, s.weights(4), s.weights(4), s.weights(4))
    return {
        "add_activation": (s.image, trt.ActivationType.ELU),
        "add_assertion": (s.flag, "message"),
        "add_attention": (s.half, s.half, s.half, softmax, False),
        "add_attention_v2": (s.half, s.half, s.half, softmax, trt.CausalMaskKind.NONE),
        "add_cast": (s.image, trt.float16),
        "add_concatenation": ([s.image, s.image],),
        "add_constant": ((4,), s.weights(4)),
        "add_convolution_nd": convolution,
        "add_cumulative": (s.image, s.count, trt.CumulativeOperation.SUM, False, False),
        "add_deconvolution_nd": convolution,
        "add_dequantize": (s.quantized, s.scalar, trt.float32),
        "add_dist_collective": (s.image, trt.CollectiveOperation.REDUCE, trt.ReduceOperation.SUM, 0, [0, 1]),
        "add_dynamic_quantize": (s.image, 3, 16, trt.fp4, trt.fp8),
        "add_dynamic_quantize_v2": (s.image, (1, 1, 1, 16), trt.fp4, trt.fp8),
        "add_einsum": ([s.matrix, s.matrix], "ij,jk->ik"),
        "add_elementwise": (s.image, s.image, trt.ElementWiseOperation.SUM),
        "add_fill": ((4,), trt.FillOperation.LINSPACE, trt.float32),
        "add_gather": (s.image, s.indices, 1),
        "add_gather_v2": (s.matrix, s.indices, trt.GatherMode.DEFAULT),
        "add_grid_sample": (s.image, s.grid),
        "add_identity": (s.image,),
        "add_input": ("z", trt.float32, (4,)),
        "add_kv_cache_update": (s.half, s.half, s.lengths, trt.KVCacheMode.LINEAR),
        "add_lrn": (s.image, 3, 0.5, 0.5, 1.0),
        "add_matrix_multiply": (s.matrix, none, s.matrix, none),
        "add_moe": (s.tokens, s.experts, s.scores),
        "add_nms": (s.cube, s.cube, s.count, trt.int32),
        "add_non_zero": (s.matrix, trt.int32),
        "add_normalization": (s.matrix, s.row, s.row, 2),
        "add_normalization_v2": (s.matrix, s.row, s.row, 2),
        "add_one_hot": (s.indices, s.pair, s.count, 0),
        "add_padding_nd": (s.image, (1, 1), (1, 1)),
        "add_parametric_relu": (s.matrix, s.row),
        "add_pooling_nd": (s.image, trt.PoolingType.MAX, (2, 2)),
        "add_quantize": (s.matrix, s.scalar, trt.int8),
        "add_ragged_softmax": (s.cube, s.bounds),
        "add_reduce": (s.image, trt.ReduceOperation.SUM, 1, False),
        "add_resize": (s.image,),
        "add_reverse_sequence": (s.cube, s.lengths),
        "add_rotary_embedding": (s.half, s.angles, s.angles, False, 16),
        "add_scale": scale,
        "add_scale_nd": (*scale, 1),
        "add_scatter": (s.matrix, s.indices, s.matrix, trt.ScatterMode.ELEMENT),
        "add_select": (s.flags, s.matrix, s.matrix),
        "add_shape": (s.image,),
        "add_shuffle": (s.matrix,),
        "add_slice": (s.matrix, (0, 0), (1, 1), (1, 1)),
        "add_softmax": (s.image,),
        "add_squeeze": (s.image, s.lengths),
        "add_topk": (s.image, trt.TopKOperation.MAX, 1, 1, trt.int32),
        "add_unary": (s.image, trt.UnaryOperation.EXP),
        "add_unsqueeze": (s.image, s.lengths),
        "add_loop": (),
        "add_loop.add_iterator": (s.image, 0, False),
        "add_loop.add_loop_output": (s.image, trt.LoopOutput.CONCATENATE, 0),
        "add_loop.add_recurrence": (s.image,),
        "add_loop.add_trip_limit": (s.count, trt.TripLimit.COUNT),
        "add_if_conditional": (),
        "add_if_conditional.add_input": (s.image,),
        "add_if_conditional.add_output": (s.image, s.image),
        "add_if_conditional.set_condition": (s.flag,),
    }


def methods():
    """Every way that the installed backend has to add to a network."""
    owners = {"": trt.INetworkDefinition, "add_loop.": trt.ILoop, "add_if_conditional.": trt.IIfConditional}
    found = [
        prefix + name
        for prefix, owner in owners.items()
        for name in dir(owner)
        if name.startswith(("add_", "set_") if prefix else "add_")
    ]
    return [name for name in found if name not in PLUGIN_METHODS]


class RefusedError(Exception):
    """TensorRT did not take a value."""


def add(scene, method, arguments):
    outer, _, name = method.rpartition(".")
    added = getattr(getattr(scene.network, outer)() if outer else scene.network, name)(*arguments)
    if added is None:
        raise RefusedError
    # A loop or a conditional is a part of the network only through its layers.
    if not arguments:
        (added.add_recurrence if method == "add_loop" else added.add_input)(scene.image)
    return added


def _read(owner, name):
    try:
        return getattr(owner, name)
    except RuntimeError:
        return None


def graph(network, weights, *, method, change=None, choice=0):
    """Makes the call. `change` is the number of an argument or the name of an attribute, to be given another value.

    Raises IndexError when `choice` is past the last such value.
    """
    scene = Scene(network)
    arguments = list(recipes(scene)[method])
    if isinstance(change, int):
        arguments[change] = scene.others(arguments[change])[choice]
    added = add(scene, method, arguments)
    if not isinstance(change, str):
        return
    with Errors(quiet=COMPLAINTS):
        value = scene.others(_read(added, change))[choice]
    try:
        setattr(added, change, value)
    except (TypeError, RuntimeError, ValueError):
        raise RefusedError from None


def changes(method):
    """The numbers of the method's arguments, and the names of the settable attributes of what it returns."""
    network = trt.Builder(active_backend().logger).create_network(
        1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    )
    scene = Scene(network)
    arguments = recipes(scene)[method]
    kind = type(add(scene, method, arguments))
    settable = [name for name in dir(kind) if getattr(getattr(kind, name), "fset", None)]
    return [*range(len(arguments)), *settable]


def variants(method, change):
    """Graphs with that one change, for each value in turn. The first that raises IndexError is past the last."""
    return (functools.partial(graph, method=method, change=change, choice=choice) for choice in range(64))
