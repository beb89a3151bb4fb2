"""The fingerprint of a network sees everything that the installed backend lets a graph say."""

import functools
import itertools
import random

import layer_catalogue as catalogue
import numpy as np
import pytest
from safetensors.numpy import save_file
from small_graphs import finish
from small_graphs import key_of as key_with

from tensoracle.core import ArgumentError, BuildError
from tensoracle.runtime import build_engine, constant, tensorrt_dtype, trt
from tensoracle.runtime.backend.plugin_record import record_plugin

# TensorRT takes no other value for these, at least not as the only change to the catalogue's call.
FIXED = {
    "add_cumulative": {2, "op"},
    "add_dist_collective": {1},
    "add_dynamic_quantize": {1},
    "add_dynamic_quantize_v2": {"block_size"},
    "add_kv_cache_update": {3, "cache_mode"},
    "add_rotary_embedding": {4},
}


def key_of(graph, **options):
    """With sizes for whichever inputs vary."""
    return key_with(graph, **{"inputs": {"*": (2, 4)}} | options)


def changed_key(method, change):
    """None if TensorRT takes none of the values."""
    for graph in catalogue.variants(method, change):
        try:
            return key_of(graph)
        except (catalogue.RefusedError, BuildError):
            continue
        except IndexError:
            break
    return None


def test_every_argument_and_attribute_of_every_layer_is_seen(subtests):
    plain = {}
    for method in catalogue.methods():
        with subtests.test(method):
            graph = functools.partial(catalogue.graph, method=method)
            plain[method] = key_of(graph)
            assert key_of(graph) == plain[method]
            keys = {change: changed_key(method, change) for change in catalogue.changes(method)}
            assert [change for change, key in keys.items() if key == plain[method]] == []
            refused = {change for change, key in keys.items() if key is None}
            assert refused <= FIXED.get(method, set()) | (set() if "attention" in method else {"num_ranks"})


def named_weights(s, name="w", first=True):
    values = [s.weights(4), s.weights(4)]
    for one in values:
        s.network.add_constant((4,), one)
    s.network.set_weights_name(values[0 if first else 1], name)


def experts(s):
    return s.network.add_moe(s.tokens, s.experts, s.scores)


def gated(s, last=1.0):
    shapes = [(3, 16, 8), (3, 16, 8), (3, 8, 16)]
    layer = experts(s)
    tensors = [constant(s.network, np.ones(shape), "float16") for shape in (*shapes, shapes[2])]
    layer.set_gated_weights(*tensors[:2], tensors[2 if last == 1 else 3], trt.MoEActType.SILU)


def fill(s, alpha, beta):
    layer = s.network.add_fill((4,), trt.FillOperation.LINSPACE, trt.float32)
    layer.alpha, layer.beta = alpha, beta


def loops(s, second):
    both = [s.network.add_loop() for _ in range(2)]
    for loop in both:
        loop.name = "loop"
        loop.add_trip_limit(s.count, trt.TripLimit.COUNT)
    both[second].add_recurrence(s.image)


def commas(s, order):
    """Either way, the names of the last layer's inputs read "a, b, c"."""
    names = ["a, b", "c", "a", "b, c"]
    tensors = [s.network.add_identity(s.matrix).get_output(0) for _ in names]
    for tensor, name in zip(tensors, names, strict=True):
        tensor.name = name
    s.network.add_concatenation(tensors[order : order + 2])


def outputs(s, order):
    both = [s.network.add_identity(s.x).get_output(0) for _ in range(2)]
    for index in order:
        s.network.mark_output(both[index])


def size_output(s, mark, computed_with):
    size = s.network.add_shape(s.x).get_output(0)
    if computed_with:
        shuffle = s.network.add_shuffle(s.x)
        shuffle.set_input(1, size)
        finish(s.network, shuffle.get_output(0), "reshaped")
        floats = s.network.add_cast(size, trt.float32).get_output(0)
        finish(
            s.network,
            s.network.add_elementwise(floats, s.pair, trt.ElementWiseOperation.SUM).get_output(0),
            "f",
        )
    getattr(s.network, mark)(size)


def raw_constant(s, dtype, byte):
    """Weights that did not come through as_weights, of a type that the bindings do not read back."""
    s.network._retained.append(content := np.full(16, byte, np.uint8))
    s.network.add_constant((8,), trt.Weights(tensorrt_dtype(dtype), content.ctypes.data, 8))


# What a graph can say other than by adding a layer or setting a layer's attribute, by the method or attribute.
STATEMENTS = {
    "name": [lambda s: setattr(s.network, "name", "other"), lambda s: setattr(s.x, "name", "other")],
    "shape": [lambda s: setattr(s.x, "shape", (-1, 5))],
    "allowed_formats": [
        lambda s: setattr(s.x, "allowed_formats", 1),
        lambda s: setattr(s.y, "allowed_formats", 1),
    ],
    "set_dimension_name": [
        lambda s: s.x.set_dimension_name(0, "rows"),
        lambda s: s.x.set_dimension_name(0, "batch"),
        lambda s: s.x.set_dimension_name(0, "rows, "),
    ],
    "mark_output": [functools.partial(outputs, order=order) for order in ([0], [1], [0, 1], [1, 0])],
    "unmark_output": [
        lambda s: (
            finish(s.network, s.network.add_shape(s.y).get_output(0), "z"),
            s.network.unmark_output(s.y),
        )
    ],
    "mark_output_for_shapes": [
        functools.partial(size_output, mark=mark, computed_with=computed_with)
        for mark in ("mark_output", "mark_output_for_shapes")
        for computed_with in (False, True)
    ],
    "mark_debug": [lambda s: s.network.mark_debug(s.y), lambda s: s.network.mark_debug(s.image)],
    "mark_unfused_tensors_as_debug_tensors": [lambda s: s.network.mark_unfused_tensors_as_debug_tensors()],
    "set_weights_name": [
        named_weights,
        lambda s: named_weights(s, "v"),
        lambda s: named_weights(s, first=False),
    ],
    "mark_weights_refittable": [lambda s: (named_weights(s), s.network.mark_weights_refittable("w"))],
    "add_input": [lambda s: s.network.add_input("z", trt.float32, (1,))],
    "set_input": [
        lambda s: s.network.add_shuffle(s.matrix),
        lambda s: s.network.add_shuffle(s.matrix).set_input(1, s.lengths),
        lambda s: s.network.add_slice(s.matrix, (0, 0), (1, 1), (1, 1)).set_input(1, s.lengths),
        lambda s: s.network.add_slice(s.matrix, (0, 0), (1, 1), (1, 1)).set_input(3, s.lengths),
    ],
    "set_gated_weights": [experts, gated, lambda s: gated(s, 2)],
    "set_swiglu_params": [lambda s: experts(s).set_swiglu_params(2.0, 3.0, 4.0)],
    "alpha and beta of two types": [
        functools.partial(fill, alpha=alpha, beta=beta)
        for alpha, beta in [(1, 0.5), (1, 0.25), (1.0, 2), (1.0, 3)]
    ],
    "add_dist_collective": [
        lambda s, op=op: s.network.add_dist_collective(
            s.image, getattr(trt.CollectiveOperation, op), trt.ReduceOperation.SUM, -1, None
        )
        for op in ("ALL_REDUCE", "REDUCE_SCATTER")
    ],
    "transposes": [
        lambda s, order=order: setattr(s.network.add_shuffle(s.image), "first_transpose", order)
        for order in itertools.permutations(range(4))
    ],
    "which loop": [functools.partial(loops, second=second) for second in (0, 1)],
    "commas in names": [functools.partial(commas, order=order) for order in (0, 2)],
    "a constant's type": [
        lambda s, dtype=dtype: constant(s.network, np.zeros(4, dtype))
        for dtype in ("float32", "int32", "int8", "bool")
    ],
    "raw weights": [
        functools.partial(raw_constant, dtype=dtype, byte=byte)
        for dtype in ("bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "int4", "float4_e2m1fn")
        for byte in (1, 2)
    ],
}
# These undo a statement, or set nothing but a layer's inputs and attributes, or do not shape an engine.
COVERED_OTHERWISE = {
    *("unmark_debug", "unmark_output_for_shapes", "unmark_weights_refittable"),
    *("unmark_unfused_tensors_as_debug_tensors", "remove_tensor", "error_recorder"),
    *("set_gated_biases", "set_quantization_static", "set_quantization_dynamic_dbl_q"),
    # TensorRT has these and TensorRT-RTX does not. The location is recorded; the other has no effect.
    *("location", "broadcast_across_batch"),
}


def test_everything_else_that_a_graph_can_say_is_seen():
    def key(statement):
        return key_of(lambda network, weights: statement(catalogue.Scene(network)))

    seen = {key(lambda s: None): "nothing"}
    assert key(lambda s: s.network.remove_tensor(s.network.add_input("z", trt.float32, (1,)))) in seen
    for name, statements in STATEMENTS.items():
        for index, statement in enumerate(statements):
            found = key(statement)
            assert found == key(statement)
            assert seen.setdefault(found, (name, index)) == (name, index)


def test_what_a_transpose_holds_past_the_rank_does_not_count():
    """The ONNX parser leaves that memory uninitialised."""

    def key(*order):
        def graph(network, weights):
            network.add_shuffle(catalogue.Scene(network).matrix).second_transpose = order

        return key_of(graph)

    assert key(1, 0) == key(1, 0, 619830064, 32581, -7) == key(1, 0, 2, 1) != key(0, 1, 619830064)


def test_the_backend_has_no_other_way_to_change_a_network():
    layers = [getattr(trt, name) for name in dir(trt) if name.startswith("I") and name.endswith("Layer")]
    ways = set()
    for kind in (trt.INetworkDefinition, trt.ITensor, trt.IAttention, *layers):
        for name in dir(kind):
            member = getattr(kind, name)
            if isinstance(member, property):
                ways |= {name} if member.fset and kind in (trt.INetworkDefinition, trt.ITensor) else set()
            elif not name.startswith(("_", "add_", "get_", "is_", "are_", "has_")):
                ways.add(name)
    assert ways - STATEMENTS.keys() - COVERED_OTHERWISE == set()


def test_what_was_added_behind_the_networks_back_and_cannot_be_read_asks_for_a_version():
    def graph(network, weights):
        scene = catalogue.Scene(network)
        trt.INetworkDefinition.add_dist_collective(
            network._network, *catalogue.recipes(scene)["add_dist_collective"]
        )

    with pytest.raises(
        ArgumentError, match=r"does not tell the operation of layer 41 .*Give it a graph_version"
    ):
        key_of(graph)
    assert key_of(graph, graph_version="1")


def test_each_field_of_a_plugin_written_in_python_is_seen():
    class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneRuntime):
        def __init__(self, gain=1.0, mode=b"a", version="1"):
            for base in Plugin.__bases__:
                base.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = "Gain", version, ""
            self.gain, self.mode = np.float32([gain]), mode

        def get_capability_interface(self, kind):
            return self

        def get_fields_to_serialize(self):
            kinds = trt.PluginFieldType
            fields = [
                trt.PluginField("gain", self.gain, kinds.FLOAT32),
                trt.PluginField("mode", self.mode, kinds.CHAR),
            ]
            return trt.PluginFieldCollection(fields)

    records = [
        str(record_plugin(one))
        for one in (Plugin(), Plugin(), Plugin(2), Plugin(mode=b"b"), Plugin(version="2"))
    ]
    assert records[0] == records[1]
    assert len(set(records)) == 4
    assert record_plugin(object()) == {"unreadable": "the plugin's fields"}


# For each kind of step of a random network, the values that each of its settings can have.
STEPS = {
    "activation": {
        "kind": ["ELU", "LEAKY_RELU", "HARD_SIGMOID"],
        "alpha": [0.1, 0.2, np.nextafter(np.float32(0.1), 1)],
    },
    "combine": {"op": ["SUB", "DIV", "MAX"], "back": [0, 1], "swap": [False, True]},
    "scale": {"dtype": ["float32", "float16", "bfloat16", "int32"], "place": [0, 7, 15], "value": [2, 3]},
    "product": {"tensor": ["a", "b"], "part": [0, 1], "transposed": [False, True], "copied": [False, True]},
    "shuffle": {"order": [(0, 1), (1, 0)]},
    "softmax": {"axes": [1, 2]},
}


def random_graph(network, weights, steps):
    made = [network.add_input(name, trt.float32, (4, 4)) for name in "wx"]
    for kind, chosen in steps:
        x = made[-1]
        if kind == "activation":
            layer = network.add_activation(x, getattr(trt.ActivationType, chosen["kind"]))
            layer.alpha = chosen["alpha"]
        elif kind == "combine":
            pair = [x, made[0 if chosen["back"] else -2] if len(made) > 2 else made[0]]
            pair = pair[::-1] if chosen["swap"] else pair
            layer = network.add_elementwise(*pair, getattr(trt.ElementWiseOperation, chosen["op"]))
        elif kind == "scale":
            values = np.ones(16)
            values[chosen["place"]] = chosen["value"]
            factor = network.add_cast(constant(network, values.reshape(4, 4), chosen["dtype"]), trt.float32)
            layer = network.add_elementwise(x, factor.get_output(0), trt.ElementWiseOperation.PROD)
        elif kind == "product":
            matrix = weights[chosen["tensor"]][chosen["part"]]
            matrix = constant(network, matrix.T if chosen["copied"] else matrix)
            how = trt.MatrixOperation
            layer = network.add_matrix_multiply(
                x, how.NONE, matrix, how.TRANSPOSE if chosen["transposed"] else how.NONE
            )
        elif kind == "shuffle":
            layer = network.add_shuffle(x)
            layer.first_transpose = chosen["order"]
        else:
            layer = network.add_softmax(x)
            layer.axes = chosen["axes"]
        made.append(layer.get_output(0))
    finish(network, made[-1])


def random_step(chance, kinds=tuple(STEPS)):
    kind = chance.choice(kinds)
    return kind, {name: chance.choice(values) for name, values in STEPS[kind].items()}


def with_one_change(chance, steps):
    # The first step has no two earlier tensors to choose between.
    index = chance.randrange(1, len(steps))
    kind, chosen = steps[index]
    name = chance.choice(list(chosen))
    other = chance.choice([value for value in STEPS[kind][name] if value != chosen[name]])
    replacements = [
        [],
        [random_step(chance), steps[index]],
        [random_step(chance, sorted(STEPS.keys() - {kind}))],
    ]
    return (
        steps[:index]
        + chance.choice(replacements + 6 * [[(kind, chosen | {name: other})]])
        + steps[index + 1 :]
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_random_network_with_one_change_is_never_a_hit(seed, tmp_path):
    values = np.random.default_rng(seed).standard_normal((2, 2, 4, 4), np.float32)
    save_file(dict(zip("ab", values, strict=True)), tmp_path / "w.safetensors")
    options, chance = {"name": "random", "weights": tmp_path / "w.safetensors"}, random.Random(seed)
    for number in range(25):
        steps = [random_step(chance) for _ in range(chance.randint(2, 12))]
        graph = functools.partial(random_graph, steps=steps)
        # Building them all would add nothing but time.
        key = key_with(graph, **options) if number else build_engine(graph, **options).key[:12]
        assert key_with(graph, **options) == key
        for _ in range(6):
            changed = with_one_change(chance, steps)
            assert key_with(functools.partial(random_graph, steps=changed), **options) != key, (
                steps,
                changed,
            )
