"""The forms of convolutions and windows. onnxruntime tells whether each computes what the fp32 model does."""

import numpy as np
import pytest
from formed_models import HEADER, assert_runs_alike, checked_form, count
from onnx_models import weights, written

from tensoracle.convert.onnx import load_model, reform, rewrite

pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")

AFFINE = {"gain": 1 + weights(64, scale=0.3, seed=8), "shift": weights(64, scale=0.3, seed=9)}


def convolutions(model):
    return [node for node in model.graph if node.op_type == "Conv"]


@pytest.mark.parametrize(("side", "axis", "rows"), [("6", -1, True), ("6", 3, True), ("side", -1, False)])
def test_an_images_channels_are_normalised_as_rows(tmp_path, side, axis, rows):
    text = f"""<ir_version: 10, opset_import: ["" : 20]>
    g (float[batch,5,{side},64] x) => (float[batch,64,5,{side}] y) {{
        p = MatMul(x, wq)  n = LayerNormalization<axis={axis}, epsilon=0.5>(p, gain, shift)
        t = Transpose<perm=[0,3,1,2]>(n)  y = Conv(t, kernel)
    }}"""
    path = written(tmp_path / "m.onnx", text, wq=weights(64, 64), **AFFINE, kernel=weights(64, 64, 1, 1))
    assert count(checked_form(path, {"x": weights(2, 5, 6, 64, scale=1)}), "Reshape") == 2 * rows


@pytest.mark.parametrize(
    ("kernel", "settings", "channels"),
    [
        ((7, 7), "strides=[2,2], pads=[3,3,3,3]", 16),
        ((3, 3), "strides=[2,2], pads=[0,0,1,1]", 16),
        ((6, 3), "strides=[2,2], pads=[2,1,2,1]", 16),
        ((3, 3), "strides=[2,2]", 16),
        ((4, 6), "strides=[4,6]", None),
        ((3, 3), "strides=[2,2], dilations=[2,2]", 3),
        ((3, 3), 'strides=[2,2], auto_pad="SAME_UPPER"', 3),
        ((5, 5), "strides=[5,5]", 3),
    ],
)
def test_a_stem_takes_blocks_of_pixels_where_it_can(tmp_path, kernel, settings, channels):
    text = f"g (float[batch,3,16,12] x) => (float[batch,8,?,?] y) {{ y = Conv<{settings}>(x, w, b) }}"
    path = written(tmp_path / "m.onnx", text, w=weights(8, 3, *kernel), b=weights(8))
    convolutions = [
        node for node in checked_form(path, {"x": weights(2, 3, 16, 12)}).graph if node.op_type == "Conv"
    ]
    assert [node.inputs[1].shape[1] for node in convolutions] == [channels] * (channels is not None)


def video(folder, kernel=(3, 7, 7), settings="strides=[1,2,2], pads=[1,3,3,1,3,3]", last="Relu", width=12):
    text = f"g (float[batch,3,4,8,{width}] x) => (float[batch,8,?,?,?] y) {{ c = Conv<{settings}>(x, w, b)  y = {last}(c) }}"
    path = written(folder / "m.onnx", text, w=weights(8, 3, *kernel), b=weights(8))
    return path, {"x": weights(2, 3, 4, 8, width, scale=1)}


@pytest.mark.parametrize(
    ("changes", "channels"),
    [
        ({}, [(16, 32)]),
        ({"last": "Neg"}, [(16, 32)]),
        ({"width": 10}, [(8, 16)]),
        ({"kernel": (3, 3, 3), "settings": "strides=[2,2,2], pads=[1,1,1,1,1,1]"}, [(16, 64)]),
        ({"kernel": (2, 4, 4), "settings": "strides=[2,4,4]"}, []),
        ({"settings": "strides=[2,1,1], pads=[1,3,3,1,3,3]"}, [(8, 3)]),
    ],
    ids=str,
)
def test_a_videos_stem_takes_blocks_of_pixels_too(tmp_path, changes, channels):
    model = checked_form(*video(tmp_path, **changes))
    assert [node.inputs[1].shape[:2] for node in convolutions(model)] == channels


def excited(
    folder, mean="m = ReduceMean(c, pixels)", side=12, hidden=6, activation="s = Sigmoid(h)  a = Mul(h, s)"
):
    text = f"""{HEADER} g (float[batch,16,{side},12] x) => (float[batch,16,{side},12] y) {{
        c = Conv(x, w)  {mean}  h = Conv(m, squeeze, b)  {activation}  e = Conv(a, excite)  y = Mul(c, e)
    }}"""
    constants = {
        "w": weights(16, 16, 1, 1),
        "squeeze": weights(hidden, 16, 1, 1),
        "b": weights(hidden, scale=1),
    }
    constants |= {
        "excite": weights(16, hidden, 1, 1),
        "pixels": [-1, 2],
        "mix": weights(16, 16),
        "ends": [2, 3],
    }
    return written(folder / "m.onnx", text, **constants), {"x": weights(2, 16, 12, 12, scale=1) + 1}


@pytest.mark.parametrize(
    ("changes", "pools", "hidden"),
    [
        ({}, 1, 8),
        ({"mean": "m = GlobalAveragePool(c)", "activation": "a = Relu(h)", "hidden": 10}, 1, 16),
        ({"mean": "f = ReduceMean<keepdims=0>(c, pixels)  p = MatMul(f, mix)  m = Unsqueeze(p, ends)"}, 1, 8),
        ({"side": "side"}, 0, 8),
        ({"activation": "a = Softmax<axis=1>(h)"}, 1, 6),
        ({"activation": "r = Relu(h)  n = Shape(r)  a = Reshape(r, n)"}, 1, 6),
    ],
    ids=str,
)
def test_squeeze_and_excite_pools_its_image_and_fills_up_its_channels(tmp_path, changes, pools, hidden):
    model = checked_form(*excited(tmp_path, **changes), usual={"x": (1000, 16, 12, 12)})
    assert (count(model, "AveragePool"), convolutions(model)[1].inputs[1].shape[0]) == (pools, hidden)


def test_the_mean_of_a_few_small_images_stays(tmp_path):
    assert not count(checked_form(*excited(tmp_path)), "AveragePool")


STEM, POOL = "strides=[2,2], pads=[3,3,3,3]", "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]"


def pooled(folder, stem=STEM, kernel=(7, 7), between="Relu", pool=POOL, image=(3, 18, 24), outputs=""):
    text = f"""{HEADER} g (float[batch,{",".join(map(str, image))}] x) => (float[batch,8,?,?] y {outputs}) {{
        c = Conv<{stem}>(x, w, b)  {f"r = {between}(c)" if between else ""}
        y = MaxPool<{pool}>({"r" if between else "c"})
    }}"""
    path = written(folder / "m.onnx", text, w=weights(8, image[0], *kernel), b=weights(8, scale=3))
    return path, {"x": weights(2, *image, scale=1)}


POOLED = {
    "resnet": {},
    "negative values": {"between": None},
    "grey": {"image": (1, 16, 16)},
    "four channels": {"image": (4, 16, 16)},
    "small kernel": {"stem": "strides=[2,2], pads=[0,0,1,1]", "kernel": (3, 3)},
    "unlike sides": {"stem": "strides=[2,2], pads=[2,1,2,1]", "kernel": (6, 3)},
    "small window": {"pool": "kernel_shape=[2,2], strides=[2,2]"},
    "no pads": {"pool": "kernel_shape=[3,3], strides=[2,2]"},
    "pads behind": {"pool": "kernel_shape=[3,3], strides=[2,2], pads=[0,0,1,1]", "between": None},
    "wide pads": {"pool": "kernel_shape=[3,3], strides=[2,2], pads=[2,2,2,2]", "between": None},
    "unlike window": {"pool": "kernel_shape=[1,3], strides=[2,2], pads=[0,1,0,2]", "between": None},
}


@pytest.mark.parametrize("case", POOLED)
def test_a_pooled_stem_computes_two_columns_at_a_time(tmp_path, case):
    model = checked_form(*pooled(tmp_path, **POOLED[case]))
    assert (count(model, "MaxPool"), convolutions(model)[0].inputs[1].shape[:2]) == (0, (16, 32))


@pytest.mark.parametrize(
    "changes",
    [
        {"between": "Abs"},
        {"image": (3, 16, 18)},
        {"image": (3, 16, 4), "pool": "kernel_shape=[3,3], strides=[2,2]"},
        {"image": (3, 4, 16), "pool": "kernel_shape=[3,3], strides=[2,2]"},
        {"stem": "strides=[2,2], pads=[2,2,2,2]"},
        {"pool": "kernel_shape=[3,3], strides=[1,1]"},
        {"pool": "kernel_shape=[3,3], strides=[2,2], ceil_mode=1"},
        {"pool": "kernel_shape=[3,3], strides=[2,2], dilations=[2,2]"},
        {"pool": 'kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER"'},
        {"outputs": ", float[batch,8,?,?] r"},
    ],
    ids=str,
)
def test_any_other_pooling_stays(tmp_path, changes):
    assert count(checked_form(*pooled(tmp_path, **changes)), "MaxPool") == 1


def shortcut(folder, strides="2,2", sides=(7, 6), results=64, main=(4, 3), extra="", outputs=""):
    text = f"""{HEADER} g (float[batch,16,{main[0]},{main[1]}] a, float[batch,32,{sides[0]},{sides[1]}] x)
        => (float[batch,{results},?,?] y {outputs}) {{
        p = Conv(a, wa, b)  q = Conv<strides=[{strides}] {extra}>(x, wx)  s = Add(p, q)  y = Relu(s)
    }}"""
    constants = {"wa": weights(results, 16, 1, 1), "wx": weights(results, 32, 1, 1), "b": weights(results)}
    inputs = {"a": weights(2, 16, *main, scale=1), "x": weights(2, 32, *sides, scale=1)}
    return written(folder / "m.onnx", text, **constants), inputs


@pytest.mark.parametrize(
    ("changes", "left"),
    [
        ({}, 1),
        ({"strides": "1,1", "sides": (4, 3)}, 1),
        ({"strides": "1,3", "sides": (4, 7)}, 1),
        ({"results": 40}, 2),
        ({"main": (1, 1)}, 2),
        ({"sides": (5, 4), "extra": ", pads=[1,1,1,1]"}, 2),
        ({"outputs": ", float[batch,64,?,?] q"}, 2),
    ],
    ids=str,
)
def test_a_shortcut_joins_the_convolution_that_it_is_added_to(tmp_path, changes, left):
    assert count(checked_form(*shortcut(tmp_path, **changes)), "Conv") == left


def deep(
    folder,
    batch="batch",
    channels=512,
    kernel=3,
    side=7,
    results=32,
    settings="pads=[1,1,1,1]",
    last="Conv(r, w2)",
):
    text = f"""{HEADER} g (float[{batch},{channels},{side},{side}] x) => (float[{batch},{results},?,?] y) {{
        c = Conv<{settings}>(x, w, b)  r = Relu(c)  y = {last}
    }}"""
    path = written(
        folder / "m.onnx",
        text,
        w=weights(results, channels, kernel, kernel, scale=0.02),
        w2=weights(results, results, 1, 1),
        b=weights(results),
    )
    return path, {"x": weights(2 if batch == "batch" else batch, channels, side, side, scale=1)}


@pytest.mark.parametrize(
    ("changes", "groups", "dilation"),
    [
        ({}, 4, 1),
        ({"batch": 8, "side": 14, "settings": "strides=[2,2], pads=[0,1,1,0]"}, 4, 1),
        ({"channels": 2048, "kernel": 1, "settings": "group=1"}, 4, 2),
        ({"batch": 90}, 1, 1),
        ({"last": "GlobalAveragePool(r)"}, 1, 1),
        ({"side": 46}, 1, 1),
        ({"channels": 256}, 4, 1),
        ({"channels": 256, "side": 20}, 1, 1),
        ({"channels": 520}, 1, 1),
        ({"settings": "dilations=[3,3]", "side": 9}, 1, 3),
        ({"kernel": 1}, 1, 2),
        ({"kernel": 1, "channels": 128}, 1, 1),
        ({"kernel": 1, "settings": 'auto_pad="SAME_UPPER"'}, 1, 1),
        ({"channels": 2048, "kernel": 1, "side": 1, "settings": "group=1"}, 1, 1),
    ],
    ids=str,
)
def test_long_sums_on_small_images_are_split_and_wide_pixels_dilated(tmp_path, changes, groups, dilation):
    settings = convolutions(checked_form(*deep(tmp_path, **changes)))[0].attributes
    assert (settings.get_int("group", 1), settings.get_ints("dilations", [1])[0]) == (groups, dilation)


def test_a_convolution_of_bfloat16_is_not_split(tmp_path):
    model = load_model(deep(tmp_path)[0])
    rewrite(model, dtype="bfloat16")
    reform(model, "default")
    assert count(model, "Slice") == 0


def windowed(folder, there=1, back=3, order="0,1,3,2,4,5", axis=-1, batch="2", outputs=""):
    """An image of 4 x 4 is rolled, cut into windows of 2 x 2, mixed within them, and put back."""

    def rolled(source, name, by):
        return f"""{name}0 = Slice({source}, n0, n{by}, n1)  {name}1 = Slice({source}, n{by}, n4, n1)
            {name} = Concat<axis=1>({name}1, {name}0)"""

    windows = {"2": 8, "batch": '"4*batch"', "images": "windows"}[batch]
    text = f"""{HEADER} g (float[{batch},4,4,64] x) => (float[{batch},4,4,64] y {outputs})
        <float[{batch},2,2,2,2,64] cut, float[{windows},4,64] w, float[{batch},2,2,2,2,64] b0, float[{batch},4,4,64] b2> {{
        e = MatMul(x, wq)  n = LayerNormalization<axis={axis}>(e, gain, shift)  {rolled("n", "r", there)}
        cut = Reshape(r, grid)  t = Transpose<perm=[0,1,3,2,4,5]>(cut)  w = Reshape(t, rows)
        p = MatMul(w, wq)  m = Softmax<axis=1>(p)
        b0 = Reshape(m, grid)  b1 = Transpose<perm=[{order}]>(b0)  b2 = Reshape(b1, image)  {rolled("b2", "u", back)}
        y = Add(e, u)
    }}"""
    shapes = {"grid": [-1, 2, 2, 2, 2, 64], "rows": [-1, 4, 64], "image": [-1, 4, 4, 64]}
    shapes |= {f"n{number}": [number] for number in range(5)}
    affine = AFFINE if axis == -1 else {name: np.tile(one, (4, 1)) for name, one in AFFINE.items()}
    path = written(folder / "m.onnx", text, wq=weights(64, 64), **affine, **shapes)
    return path, {"x": weights(2, 4, 4, 64, scale=0.3)}


@pytest.mark.parametrize(
    ("changes", "moved"),
    [
        ({}, True),
        ({"batch": "batch"}, True),
        ({"outputs": ", float[2,4,4,64] n, float[8,4,64] w"}, True),
        ({"batch": "images"}, False),
        ({"back": 1}, False),
        ({"order": "0,2,3,1,4,5"}, False),
        ({"axis": 2}, False),
    ],
    ids=str,
)
def test_rows_are_normalised_in_their_windows_if_they_come_back_to_their_places(tmp_path, changes, moved):
    _, product = (
        node for node in checked_form(*windowed(tmp_path, **changes)).graph if node.op_type == "MatMul"
    )
    assert (product.inputs[0].producer().op_type == "LayerNormalization") == moved


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (pooled, POOLED["resnet"]),
        (pooled, POOLED["wide pads"]),
        (shortcut, {}),
        (deep, {"channels": 2048, "kernel": 1, "settings": "group=1"}),
        (deep, {"kernel": 1}),
        (windowed, {"batch": "batch"}),
        (video, {}),
        (excited, {}),
    ],
    ids=["pooled", "padded", "shortcut", "split", "dilated", "windows", "video", "excited"],
)
def test_each_runs_with_a_batch_that_varies(tmp_path, make, changes, dtype):
    assert_runs_alike(*make(tmp_path, **changes), dtype, {"batch": (1, 2, 4)})
