"""The linear layers of a decoder's step, against NumPy."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from tensoracle.convert.onnx import Target
from tensoracle.convert.onnx.export import step_products, step_split_k

DEPTH, WIDTHS = 256, (24, 40)


def two_layers(weights):
    kind = ir.TensorType(ir.DataType.FLOAT16)
    x = ir.Value(name="x", type=kind, shape=ir.Shape(["batch", "length", DEPTH]))
    inputs, nodes = [x], []
    for index, weight in enumerate(weights):
        inputs.append(ir.Value(name=f"w{index}", type=kind, shape=ir.Shape(weight.shape)))
        nodes.append(ir.node("Transpose", inputs[-1:], {"perm": [1, 0]}))
        product = ir.Value(name=f"y{index}", type=kind)
        nodes.append(ir.node("MatMul", [x, *nodes[-1].outputs], outputs=[product]))
    outputs = [node.outputs[0] for node in nodes[1::2]]
    return ir.Model(ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": 18}, name="g"), ir_version=10)


@pytest.mark.parametrize("rows", [(1, 1), (2, 1), (8, 1), (1, 9), (2, 16)])
def test_a_split_layer_gives_the_product_at_any_number_of_rows(monkeypatch, rows):
    monkeypatch.setattr(step_split_k, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(step_split_k, "_MOST_NARROW", WIDTHS[0])
    random = np.random.default_rng(0)
    x, *weights = (
        random.standard_normal((*leading, DEPTH)).astype(np.float16) for leading in (rows, *zip(WIDTHS))
    )
    model = two_layers(weights)
    step_products.share_weights_among_profiles(model, Target())
    assert sum(node.op_type == "Sum" for node in model.graph) == 2
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    found = session.run(None, {"x": x, "w0": weights[0], "w1": weights[1]})
    for product, weight in zip(found, weights, strict=True):
        np.testing.assert_allclose(product, x.astype(np.float64) @ weight.T.astype(np.float64), atol=0.05)
