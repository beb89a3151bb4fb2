"""Small ONNX models, written by the onnx package, and a way to call the commands in this process."""

import contextlib
import io
import json
from dataclasses import dataclass

import numpy as np
import pytest

from tensoracle.core import _native
from tensoracle.core.command import main
from tensoracle.core.dtypes import numpy_dtype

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


def written(path, text, **constants):
    """A model from ONNX's text form of its graph, with each keyword as an initializer."""
    header = "" if text.lstrip().startswith("<") else '<ir_version: 9, opset_import: ["" : 19]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()
    )
    onnx.save(model, path)
    return path


def weights(*shape, scale=None, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) * (scale or shape[0] ** -0.5)).astype(
        np.float32
    )


def decoder(path, mask="past + 1", layers=6):
    """With the signature of an exported decoder: ids, a mask and two cached tensors for each layer."""
    names = [f"past_{layer}_{part}" for layer in range(layers) for part in ("key", "value")]
    inputs = "".join(f", float[batch,2,past,4] {name}" for name in names)
    text = f"""g (float[batch,2,1,4] new, float[batch,"{mask}"] mask{inputs}) => (float[?,?,?,?] y) {{
        total = Sum({", ".join(names)})
        all = Concat<axis=2>(total, new)
        wide = Unsqueeze(mask, axes)
        y = Mul(all, wide)
    }}"""
    return written(path, text, axes=np.array([1, 3]))


def relative_error(found, expected):
    found, expected = (np.asarray(array, np.float64) for array in (found, expected))
    assert found.shape == expected.shape
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def stored(entry):
    """Each sample's record, and its tensors."""
    native = _native.open_entry(json.dumps({"path": str(entry.path)}))
    return [
        (
            record,
            {
                name: np.frombuffer(native.sample_data(index, name), numpy_dtype(own["dtype"]))
                for name, own in record["tensors"].items()
            },
        )
        for index, record in enumerate(json.loads(native.describe())["samples"])
    ]
