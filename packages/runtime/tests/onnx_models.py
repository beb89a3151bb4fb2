"""Small ONNX models, written by the onnx package, and a way to call the commands in this process."""

import contextlib
import io
import json
from dataclasses import dataclass

import numpy as np
import pytest

from tensoracle.core.command import main

onnx = pytest.importorskip("onnx", reason="onnx is not installed")
helper, FLOAT = onnx.helper, onnx.TensorProto.FLOAT
WIDTH = 64


def value(name, shape=(2, WIDTH), dtype=FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def tensor(name, fill=2.0):
    return onnx.numpy_helper.from_array(np.full((1, WIDTH), fill, np.float32), name)


def external(folder, name, location=None, fill=2.0):
    """A tensor whose values are in the file `name`.bin, and which says that they are at `location`."""
    result = tensor(name, fill)
    (folder / f"{name}.bin").write_bytes(result.raw_data)
    result.data_location = onnx.TensorProto.EXTERNAL
    for key, text in {"location": location or f"{name}.bin", "offset": 0, "length": 4 * WIDTH}.items():
        result.external_data.add(key=key, value=str(text))
    result.ClearField("raw_data")
    return result


def save(path, nodes, initializers=(), inputs=None, outputs=None, functions=()):
    graph = helper.make_graph(nodes, "test", inputs or [value("x")], outputs or [value("y")], initializers)
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("local", 1)]
    model = helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=9)
    path.write_bytes(model.SerializeToString())
    return path


def scaling(path, scale=None, rows=2):
    """y = x * scale."""
    scale = tensor("scale") if scale is None else scale
    node = helper.make_node("Mul", ["x", scale.name], ["y"])
    return save(path, [node], [scale], [value("x", (rows, WIDTH))], [value("y", (rows, WIDTH))])


def scattered(folder):
    """With external data in an initializer, a Constant, a subgraph and a function: y = x * 2 + 3 + 5 + 7."""
    node = helper.make_node

    def branch(name, held):
        return helper.make_graph([node("Add", ["b", held.name], [name])], name, [], [value(name)], [held])

    body = [
        node("Constant", [], ["k"], value=external(folder, "function", fill=7)),
        node("Add", ["i", "k"], ["o"]),
    ]
    nodes = [
        node("Mul", ["x", "initializer"], ["a"]),
        node("Constant", [], ["c"], value=external(folder, "constant", fill=3)),
        node("Add", ["a", "c"], ["b"]),
        node(
            "If",
            ["always"],
            ["d"],
            then_branch=branch("then", external(folder, "subgraph", fill=5)),
            else_branch=branch("else", tensor("inline")),
        ),
        node("Shift", ["d"], ["y"], domain="local"),
    ]
    function = helper.make_function("local", "Shift", ["i"], ["o"], body, [helper.make_opsetid("", 19)])
    held = [external(folder, "initializer"), onnx.numpy_helper.from_array(np.array(True), "always")]
    return save(folder / "scattered.onnx", nodes, held, functions=[function])


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.out + self.err
        return json.loads(self.out)


def tensoracle(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())
