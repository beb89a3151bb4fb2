"""Full TensorRT gets the graphs that its own manual describes, and not those that suit TensorRT-RTX's kernels."""

import numpy as np
import onnx_ir as ir
import pytest
import test_forms as blocks
import test_image_forms as images
from onnx_models import weights, written

from tensoracle.convert.onnx import Target, load_model, reference_session, reform, rewrite
from tensoracle.core import BuildError
from tensoracle.runtime import from_onnx, trt
from tensoracle.runtime.backend.builder import _require_sound_refit
from tensoracle.runtime.backend.shape_probe import empty_network


def formed(path, version=(11, 3), dtype="float16", **options):
    model = load_model(path)
    rewrite(model, dtype=dtype)
    return model, reform(model, "joined", target=Target(False, version), **options)


def nodes(model, op):
    return [node for node in model.graph if node.op_type == op]


def test_a_convolution_gets_no_false_dilation(tmp_path):
    model, _ = formed(images.deep(tmp_path, channels=2048, kernel=1, settings="group=1")[0])
    assert [max(node.attributes.get_ints("dilations", [1])) for node in nodes(model, "Conv")] == [1, 1]


@pytest.mark.parametrize(
    ("version", "summed_in"), [((11, 3), ir.DataType.FLOAT), ((11, 2), ir.DataType.FLOAT16)]
)
def test_attention_has_four_axes_and_no_cast_within(tmp_path, version, summed_in):
    path = blocks.block(tmp_path)
    model, passes = formed(path, version, accumulate="float32")
    assert {"fuse_qkv_projections", "accumulate_in_fp32"} <= set(passes)
    (softmax,) = nodes(model, "Softmax")
    (mixing,), node = softmax.successors(), softmax
    while node.op_type != "MatMul":
        assert node.op_type in ("Softmax", "Add")
        node = node.inputs[0].producer()
    assert (mixing.op_type, mixing.outputs[0].dtype, node.outputs[0].dtype) == (
        "MatMul",
        summed_in,
        summed_in,
    )
    assert all(len(own.attributes["perm"].value) == 4 for own in nodes(model, "Transpose"))
    inputs = {
        value.name: np.ones(shape, value.dtype.numpy()) if value.name != "x" else weights(*shape, scale=1)
        for value in model.graph.inputs
        for shape in [[size if isinstance(size, int) else 3 for size in value.shape]]
    }
    with reference_session(model) as found, reference_session(load_model(path)) as expected:
        np.testing.assert_allclose(found(inputs)["y"], expected(inputs)["y"], atol=3e-2)


def test_the_operators_of_plugins_are_not_cast_to_bfloat16(tmp_path):
    text = """g (float[1,2,4,4] x, float[1,2,4,4] at, int64[b,2,4,4] i) => (float[1,2,4,4] y) {
        c = DeformConv(x, w, at)  h = Conv(c, w)  y = ScatterElements<reduction="add">(h, i, h) }"""
    model, _ = formed(
        written(tmp_path / "m.onnx", text.replace("[1,2,4,4]", "[b,2,4,4]"), w=weights(2, 2, 1, 1)),
        dtype="bfloat16",
    )
    types = [nodes(model, op)[0].outputs[0].dtype for op in ("DeformConv", "Conv", "ScatterElements")]
    assert types == [ir.DataType.FLOAT, ir.DataType.BFLOAT16, ir.DataType.FLOAT]


def test_no_refittable_engine_is_built_by_the_release_that_drops_biases():
    with pytest.raises(BuildError, match="drop a layer's bias"):
        _require_sound_refit({"name": "tensorrt", "version": "11.3.0.99"})
    _require_sound_refit({"name": "tensorrt", "version": "11.2.1.2"})


def test_a_16_bit_attention_in_a_file_that_needs_no_repair_may_be_decomposed(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 23]> g (float16[1,2,4,64] q, float16[1,2,4,64] k,
        float16[1,2,4,64] v) => (float16[1,2,4,64] y) { y = Attention(q, k, v) }"""
    _builder, network = empty_network()
    _parser = from_onnx(written(tmp_path / "m.onnx", text))(network)
    (layer,) = (
        own for own in map(network.get_layer, range(network.num_layers)) if own.type.name == "ATTENTION_INPUT"
    )
    layer.__class__ = trt.IAttentionInputLayer
    assert layer.attention.decomposable
