"""The forms of rotary positions, picked tokens and padding masks, compared with onnxruntime's fp32 answers."""

import numpy as np
import pytest
from formed_models import HEADER, assert_runs_alike, checked_form, count
from kernel_models import TAKEN
from onnx_models import weights, written

pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")

X = weights(3, 5, 64, scale=1)
NUMBERS = {f"n{number}": [number] for number in (0, 1, 2, 3, 4, 8, 16)} | {"last": [-1]}


def rotary(
    folder,
    *,
    shared=2,
    cut=8,
    halves="m{p}, l{p}",
    tables="cos, sin",
    biased="",
    outputs="",
    table_heads=1,
    computed=None,
):
    """Four heads of queries, and `shared` of keys and of values. `tables` are the keys'."""
    layers = "".join(
        f"""p{p} = MatMul(x, w{p})  {f"a{p} = Add(p{p}, b{p})" if p in biased else ""}
        r{p} = Reshape({"a" if p in biased else "p"}{p}, heads)  {p} = Transpose<perm=[0,2,1,3]>(r{p})"""
        + "\n"
        for p in "vqk"
    )
    if computed:
        layers += f"""length = Shape<start={computed[0]}, end={computed[0] + 1}>({computed[1]})
            angles = Slice(turns, n0, length, n1)  cosines = Cos(angles)  sines = Sin(angles)
            cos = Unsqueeze(cosines, n1)  sin = Unsqueeze(sines, n1)\n"""
    for p, (cosines, sines) in {"q": ("cos", "sin"), "k": tables.split(",")}.items():
        layers += f"""l{p} = Slice({p}, n0, n{cut}, n3)  h{p} = Slice({p}, n{cut}, n16, last, n1)  m{p} = Neg(h{p})
            t{p} = Concat<axis=-1>({halves.format(p=p)})
            c{p} = Mul({p}, {cosines})  s{p} = Mul(t{p}, {sines})  o{p} = Add(c{p}, s{p})\n"""
    text = f"""{HEADER} g (float[batch,5,64] x) => (float[batch,4,5,16] y {outputs})
        <float[1,{table_heads},5,16] cos, float[1,{table_heads},5,16] sin> {{
        {layers}  y = Attention<is_causal=1>(oq, ok, v)
    }}"""
    widths, angles = {"q": 64, "k": 16 * shared, "v": 16 * shared}, weights(1, table_heads, 5, 16, scale=2)
    constants = {f"w{p}": weights(64, width, seed=ord(p)) for p, width in widths.items()}
    constants |= {f"b{p}": weights(width, scale=0.5, seed=ord(p)) for p, width in widths.items()}
    constants |= {"turns": angles[0]} if computed else {"cos": np.cos(angles), "sin": np.sin(angles)}
    return written(folder / "m.onnx", text, **constants, **NUMBERS, heads=[0, 0, -1, 16]), {"x": X}


def layers_of(model):
    return [node for node in model.graph if node.op_type == "MatMul" and node.inputs[1].is_initializer()]


@pytest.mark.parametrize(
    ("changes", "products"),
    [
        ({}, 1),
        ({"shared": 4}, 1),
        ({"shared": 1, "biased": "qkv"}, 1),
        ({"biased": "qv"}, 1),
        ({"outputs": ", float[batch,2,5,16] ok, float[batch,2,5,16] v"}, 1),
        ({"cut": 4}, 3),
        ({"halves": "l{p}, m{p}"}, 3),
        ({"halves": "m{p}, h{p}"}, 3),
        ({"tables": "sin, cos"}, 3),
        ({"shared": 4, "table_heads": 4}, 3),
    ],
    ids=str,
)
def test_rotated_queries_and_keys_share_a_product_with_the_values(tmp_path, changes, products):
    assert len(layers_of(checked_form(*rotary(tmp_path, **changes)))) == products


@pytest.mark.parametrize(("length", "products"), [((1, "x"), 1), ((2, "v"), 3)], ids=["input", "values"])
def test_computed_tables_pass_through_one_product(tmp_path, length, products):
    layers = layers_of(checked_form(*rotary(tmp_path, computed=length)))
    identities = [node for node in layers if np.array_equal(node.inputs[1].const_value.numpy(), np.eye(32))]
    assert (len(identities), len(layers)) == (1, 1 + products)


@pytest.mark.parametrize(
    ("kind", "fused"), [("pairs", True), ("a part", True), ("a class token", True), ("a norm", False)]
)
def test_other_ways_to_rotate_come_to_share_a_product_too(tmp_path, kind, fused):
    model = checked_form(*TAKEN[f"rotary: {kind}"][0](tmp_path))
    # It chooses between the rotated heads and the values'.
    assert count(model, "Where") == fused


def test_rotated_keys_that_are_an_output_keep_their_order(tmp_path):
    pairs = rotary(tmp_path, halves="l{p}, m{p}", outputs=", float[batch,2,5,16] ok")
    assert len(layers_of(checked_form(*pairs))) == 3


def classifier(folder, *, index=0, axis=1, last="Relu(e)", outputs="", length="length"):
    text = f"""{HEADER} g (float[batch,{length},64] x, float[batch,1,64] extra) => (float[?,?] y {outputs}) {{
        s = Softmax<axis=1>(x)  a = Add(s, x)  n = LayerNormalization(a, gain, shift)
        p = MatMul(n, w)  q = Mul(extra, p)  e = Add(q, a)  f = {last}  y = Gather<axis={axis}>(f, index)
    }}"""
    constants = {
        "w": weights(64, 64),
        "gain": 1 + weights(64),
        "shift": weights(64),
        "places": weights(5, 64),
    }
    path = written(folder / "m.onnx", text, **constants, index=index)
    return path, {"x": X, "extra": weights(3, 1, 64, scale=1)}


@pytest.mark.parametrize(
    ("changes", "early"),
    [
        ({}, True),
        ({"index": -1, "axis": -2}, True),
        ({"index": 3, "length": 5}, True),
        ({"index": 2, "axis": 0, "last": "Transpose<perm=[1,0,2]>(e)"}, True),
        ({"index": 2, "axis": 0}, True),
        ({"axis": 2}, False),
        ({"last": "Transpose<perm=[0,2,1]>(e)"}, False),
        ({"last": "Softmax<axis=1>(e)"}, False),
        ({"last": "Add(e, places)", "length": 5}, False),
        ({"outputs": ", float[batch,length,64] f"}, False),
    ],
    ids=str,
)
def test_only_the_token_that_is_picked_goes_through_the_last_layers(tmp_path, changes, early):
    (product,) = layers_of(checked_form(*classifier(tmp_path, **changes)))
    assert (1 in product.inputs[0].shape) == early


PLACES = np.stack(np.indices((3, 1, 1, 5))[[0, 3]], axis=-1)
COUNTED = """batches = Shape<end=1>(x)  lengths = Shape<start=2, end=3>(x)  b = Squeeze(batches)  l = Squeeze(lengths)
    i0 = Range(zero, b, one)  j0 = Range(zero, l, one)  i = Unsqueeze(i0, after)  j = Unsqueeze(j0, before)
    both = Max(i, j)  shape = Shape(both)  i1 = Expand(i, shape)  j1 = Expand(j, shape)
    i2 = Unsqueeze(i1, last)  j2 = Unsqueeze(j1, last)  places = Concat<axis=-1>(i2, j2)
    queries = Unsqueeze(j0, around)  rows = GreaterOrEqual(queries, {least})"""


def masked(folder, *, counted=None, places=PLACES, rows=(True,) * 5, columns=5):
    """With `counted`, the places are computed, as for sizes that vary."""
    batch, length = ("batch", "length") if counted else (3, 5)
    known = (
        """<int64[batch,1,1,1] i, int64[1,1,1,length] j, bool[batch,1,1,length] keys>""" if counted else ""
    )
    text = f"""{HEADER} g (float[{batch},2,{length},32] x, bool[{batch},{"all" if counted else columns}] mask)
        => (float[{batch},2,{length},32] y) {known} {{
        {COUNTED.format(**counted) if counted else ""}
        keys = GatherND(mask, places)  sees = And(rows, keys)  k = Relu(x)  v = Neg(x)  y = Attention(x, k, v, sees)
    }}"""
    constants = {
        "zero": 0,
        "one": 1,
        "after": [1, 2, 3],
        "before": [0, 1, 2],
        "around": [0, 1, 3],
        "last": [-1],
    }
    constants |= {} if counted else {"places": places, "rows": np.reshape(rows, (1, 1, 5, 1))}
    mask = np.arange(columns) < np.array([[4], [0], [2]])
    return written(folder / "m.onnx", text, **constants), {"x": X.reshape(3, 2, 5, 32), "mask": mask}


IN_ORDER = {"least": "zero"}


@pytest.mark.parametrize(
    ("changes", "lookups", "repeated"),
    [
        ({}, 0, False),
        ({"columns": 8}, 0, False),
        ({"counted": IN_ORDER}, 0, False),
        ({"counted": IN_ORDER, "columns": 8}, 0, False),
        ({"places": PLACES[:, :, :, ::-1]}, 1, False),
        ({"places": PLACES[::-1]}, 1, False),
        ({"rows": (True, False, True, True, True)}, 0, True),
        ({"counted": IN_ORDER | {"least": "one"}}, 0, True),
    ],
    ids=range(8),
)
def test_a_padding_mask_is_read_as_it_is_given(tmp_path, changes, lookups, repeated):
    model = checked_form(*masked(tmp_path, **changes))
    levels = next(node for node in model.graph if node.op_type == "Where" and node.inputs[2].is_initializer())
    assert (count(model, "GatherND"), levels.inputs[0].producer().op_type == "And") == (lookups, repeated)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("make", "changes", "dims"),
    [
        (rotary, {"biased": "qv", "computed": (1, "x")}, {}),
        (classifier, {"index": -1}, {"length": (1, 4, 8)}),
        (masked, {"counted": IN_ORDER, "columns": 8}, {"length": (1, 4, 8), "all": (1, 4, 8)}),
    ],
    ids=["rotary", "picked", "masked"],
)
def test_each_runs_with_sizes_that_vary(tmp_path, make, changes, dims, dtype):
    assert_runs_alike(*make(tmp_path, **changes), dtype, {"batch": (1, 2, 4)} | dims)
