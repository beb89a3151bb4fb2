"""Bundles of operators, and graphs that call them."""

import functools
from pathlib import Path

import numpy as np
from onnx import parser

from tensoracle.core.scratch import ScratchFolder
from tensoracle.producer import compile_bundle
from tensoracle.producer.project import read_project
from tensoracle.runtime import add_operator, constant, trt

SOURCES = Path(__file__).parent / "data/operators"
LAYER_NORM = Path(__file__).parents[3] / "examples/cubin_plugin/kernels"
WIDTH = 8
WEIGHTS = np.random.default_rng(0).integers(-2, 3, (2, WIDTH, WIDTH)).astype(np.float32)
ROWS = {"rows": (1, 4, 16)}


def build_bundle(source, root, targets=None):
    project = read_project(source / "kernels.toml")
    ptx = targets is None and project.ptx
    return compile_bundle(
        project.specs, root, targets or project.targets, operators=project.operators, ptx=ptx
    ).root


@functools.cache
def _shared(source):
    folder = ScratchFolder()
    return folder, build_bundle(
        source, folder.path / "bundle", ["sm80", "sm90", "sm120"] if has_gpu() else ["sm80"]
    )


def has_gpu():
    from tensoracle.core import NoGpuError, describe_gpu

    try:
        return bool(describe_gpu())
    except NoGpuError:
        return False


def bundle(source=SOURCES):
    """Compiled once for each process."""
    return _shared(source)[1]


def rows_input(network, name="x", dtype=None):
    x = network.add_input(name, dtype or trt.float32, (-1, WIDTH))
    x.set_dimension_name(0, "rows")
    return x


def product(network, x, weights):
    plain = trt.MatrixOperation.NONE
    return network.add_matrix_multiply(x, plain, constant(network, weights), plain).get_output(0)


def plus(network, one, other):
    return network.add_elementwise(one, other, trt.ElementWiseOperation.SUM).get_output(0)


def mark(network, **outputs):
    for name, tensor in outputs.items():
        tensor.name = name
        network.mark_output(tensor)


def between(network, weights):
    """A kernel between two products, with a residual that crosses the cut."""
    hidden = product(network, rows_input(network), WEIGHTS[0])
    scaled = add_operator(network, "mylib::scale", x=hidden, factor=2.0)
    mark(network, y=plus(network, product(network, scaled, WEIGHTS[1]), hidden))


def between_answer(x):
    hidden = x @ WEIGHTS[0]
    return 2 * hidden @ WEIGHTS[1] + hidden


def alone(network, weights):
    mark(network, y=add_operator(network, "mylib::scale", rows_input(network), factor=3))


def deep(network, weights):
    """Three cuts. The first tensor crosses all, and is an output too."""
    first = x = product(network, rows_input(network), WEIGHTS[0])
    for number in range(3):
        x = plus(network, add_operator(network, "mylib::scale", x, factor=number + 2), first)
    mark(network, first=first, y=x)


def deep_answer(x):
    first = x @ WEIGHTS[0]
    return {"first": first, "y": ((first * 2 + first) * 3 + first) * 4 + first}


def rows_of(count, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, (count, WIDTH)).astype(np.float32)


def model_of(text, opset=18):
    """From ONNX's own syntax."""
    return parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : {opset}, "mylib" : 1, "example" : 1]>\n{text}'
    )


def attending(network, weights):
    """Two attentions over x [rows, 2, 16, 64], with the example's layer norm between them."""

    def attend(x):
        keys, values = (
            network.add_unary(x, op).get_output(0) for op in (trt.UnaryOperation.NEG, trt.UnaryOperation.ABS)
        )
        return network.add_attention(x, keys, values, trt.AttentionNormalizationOp.SOFTMAX, False).get_output(
            0
        )

    x = network.add_input("x", trt.float16, (-1, 2, 16, 64))
    x.set_dimension_name(0, "rows")
    gamma = np.full(64, 0.25, np.float16)
    mark(
        network,
        y=attend(add_operator(network, "example::residual_layer_norm", attend(x), x, gamma, 0 * gamma)),
    )


# Control flow on both sides of two calls that have no names.
LOOPING = """g (float[rows, 8] x, bool c) => (float[rows, 8] y) <int64 turns = {3}, bool yes = {1}> {
    r = Relu(x)
    l = Loop(turns, yes, r) <body = b (int64 i, bool k, float[rows, 8] u) => (bool go, float[rows, 8] v) {
        go = Identity(k) v = Add(u, r) }>
    s = mylib.scale<factor = 2.0>(l)
    chosen = If(c) <then_branch = t () => (float[rows, 8] p) { p = Add(s, r) },
        else_branch = e () => (float[rows, 8] q) { q = Neg(l) }>
    y = mylib.scale<factor = 3.0>(chosen) }"""
