"""Small models that our own kernels can take. Each function gives a model's path and inputs for it."""

import numpy as np
import test_attention_precision as masks
import test_forms as blocks
from formed_models import HEADER
from onnx_models import weights, written

_TURN = "t = Transpose<perm=[0,1,3,2]>(k)"


def _masked(body):
    def make(folder):
        path, others = masks.model_of(folder, body)
        return path, {"x": masks.X} | others

    return make


def _block(**parts):
    return lambda folder: (blocks.block(folder, **parts), {"x": blocks.X, "sees": blocks.SEES})


def _text(signature, nodes, inputs, **constants):
    text = f"{HEADER} g {signature} {{ {nodes} }}"
    return lambda folder: (written(folder / "m.onnx", text, **constants), inputs)


def _split(name, source="x", shape="heads"):
    return (
        f"{name}0 = MatMul({source}, w{name})  {name}1 = Reshape({name}0, {shape})  "
        f"{name} = Transpose<perm=[0,2,1,3]>({name}1)"
    )


_LAYER = {f"w{name}": weights(32, 32, seed=seed) for seed, name in enumerate("qkv")} | {
    "heads": [0, 0, 4, 8],
    "joined": [0, 0, 32],
}
_QKV = " ".join(map(_split, "qkv"))
_MERGE = "m = Transpose<perm=[0,2,1,3]>(a)  y = Reshape(m, joined)"
_X = {"x": weights(2, 15, 32, scale=1)}
_FIXED, _VARYING = "(float[2,15,32] x) => (float[2,15,32] y)", "(float[b,t,32] x) => (float[b,t,32] y)"

_GROUPED = _text(
    _FIXED,
    f"""{_split("q")}  {_split("k", shape="two")}  {_split("v", shape="two")}
    k2 = Unsqueeze(k, axis)  k3 = Expand(k2, twice)  k4 = Reshape(k3, four)
    v2 = Unsqueeze(v, axis)  v3 = Expand(v2, twice)  v4 = Reshape(v3, four)
    a = Attention<is_causal=1>(q, k4, v4)  {_MERGE}""",
    _X,
    **_LAYER | {"wk": weights(32, 16), "wv": weights(32, 16, seed=5)},
    two=[0, 0, 2, 8],
    axis=[2],
    twice=[1, 1, 2, 1, 1],
    four=[2, 4, 15, 8],
)
_CROSS = _text(
    "(float[b,t,32] x, float[b,s,32] other, float[b,1,1,s] bias) => (float[b,t,32] y)",
    f"""{_split("q")}  {_split("k", "other")}  {_split("v", "other")}
    {_TURN}  s0 = MatMul(q, t)  s1 = Add(s0, bias)  p = Softmax(s1)  a = MatMul(p, v)  {_MERGE}""",
    _X | {"other": weights(2, 11, 32, scale=1, seed=3), "bias": weights(2, 1, 1, 11, scale=2)},
    **_LAYER,
)
# As DeBERTa has it.
_FLAT = _text(
    "(float[2,15,32] x) => (float[2,15,32] y)",
    f"""{_QKV}  q2 = Reshape(q, flat)  k2 = Reshape(k, flat)  v2 = Reshape(v, flat)
    t = Transpose<perm=[0,2,1]>(k2)  u = Div(t, root)  s0 = MatMul(q2, u)  s1 = Add(s0, bias)  s2 = Reshape(s1, parted)
    s3 = Where(hidden, lowest, s2)  p = Softmax(s3)  p1 = Reshape(p, square)  a0 = MatMul(p1, v2)
    a = Reshape(a0, by_head)  {_MERGE}""",
    _X,
    **_LAYER,
    hidden=(weights(2, 1, 15, 15) > 0) | (np.arange(15) == 3)[:, None],
    flat=[-1, 15, 8],
    parted=[-1, 4, 15, 15],
    square=[-1, 15, 15],
    by_head=[-1, 4, 15, 8],
    root=np.float32(3),
    lowest=masks.LOWEST,
    bias=weights(8, 15, 15, scale=1),
)
# As TorchScript's exporter writes BERT.
_COMPUTED_SHAPES = _text(
    "(float16[b,t,32] x, int64[b,t] real) => (float16[b,t,32] y)",
    f"""both = Shape<end=2>(x)  heads = Concat<axis=0>(both, head)  joined = Concat<axis=0>(both, all)  {_QKV}
    r0 = Unsqueeze(real, axes)  r1 = Cast<to=10>(r0)  r2 = Sub(one, r1)  mask = Mul(r2, low)
    {_TURN}  s0 = MatMul(q, t)  s1 = Add(s0, mask)  p = Softmax(s1)  a = MatMul(p, v)  {_MERGE}""",
    {"x": _X["x"].astype(np.float16) / 2, "real": (np.arange(15) < [[15], [4]]).astype(np.int64)},
    **{name: own.astype(np.float16) for name, own in _LAYER.items() if name[0] == "w"},
    head=[4, 8],
    all=[32],
    axes=[1, 2],
    one=np.float16(1),
    low=np.float16(-10000),
)
_ONE_HEAD = _text(
    _VARYING,
    """q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  t = Transpose<perm=[0,2,1]>(k)
    s0 = MatMul(q, t)  s1 = Mul(s0, small)  p = Softmax(s1)  y = MatMul(p, v)""",
    _X,
    **{name: own for name, own in _LAYER.items() if name[0] == "w"},
    small=np.float32(0.2),
)


def _on_grid(factor):
    """As SAM has it. `factor` names what the tables are multiplied with."""
    return _text(
        _FIXED,
        f"""{_QKV}  g = Reshape({factor}, grid)
        r0 = Einsum<equation="bhwc,hkc->bhwk">(g, by_row)  r1 = Unsqueeze(r0, last)
        c0 = Einsum<equation="bhwc,wkc->bhwk">(g, by_column)  c1 = Unsqueeze(c0, before)
        b0 = Add(r1, c1)  b = Reshape(b0, square)  a = Attention(q, k, v, b)  {_MERGE}""",
        _X,
        **_LAYER,
        grid=[8, 3, 5, 8],
        by_row=weights(3, 3, 8, scale=0.5),
        by_column=weights(5, 5, 8, scale=0.5, seed=1),
        last=[4],
        before=[3],
        square=[2, 4, 15, 15],
    )


_ROTARY = {
    "halves": """{x}a, {x}b = Split<axis=3, num_outputs=2>({x})  {x}n = Neg({x}b)  {x}t = Concat<axis=-1>({x}n, {x}a)
        {x}c = Mul({x}, cosines)  {x}s = Mul(sines, {x}t)  {x}r = Add({x}c, {x}s)""",
    "pairs": """{x}e = Slice({x}, zero, far, last, two)  {x}o = Slice({x}, one, far, last, two)  {x}n = Neg({x}o)
        {x}u = Unsqueeze({x}n, fifth)  {x}w = Unsqueeze({x}e, fifth)  {x}j = Concat<axis=4>({x}u, {x}w)
        {x}t = Reshape({x}j, flat)  {x}c = Mul({x}, cosines)  {x}s = Mul({x}t, sines)  {x}r = Add({x}c, {x}s)""",
    "a part": """{x}a, {x}b, {x}p = Split<axis=3>({x}, parts)  {x}ac = Mul({x}a, near)  {x}as = Mul({x}a, other)
        {x}bc = Mul({x}b, near)  {x}bs = Mul({x}b, other)  {x}f = Sub({x}ac, {x}bs)  {x}g = Add({x}bc, {x}as)
        {x}r = Concat<axis=3>({x}f, {x}g, {x}p)""",
}
_RMS = """{x}_2 = Pow({x}, square)  {x}_m = ReduceMean({x}_2, last)  {x}_e = Add({x}_m, small)  {x}_s = Sqrt({x}_e)
    {x}_i = Reciprocal({x}_s)  {x}_n = Mul({x}, {x}_i)  {x}_g = Mul(gain_{x}, {x}_n)"""
_ROTARY["a norm"] = f"{_RMS}  {_ROTARY['halves'].replace('{x}', '{x}_g')}  {{x}}r = Identity({{x}}_gr)"
_ROTARY["a norm alone"] = "{x}r = RMSNormalization<epsilon=0.1>({x}, gain_{x})"
_ROTARY["a class token"] = f"""{{x}}_0 = Slice({{x}}, zero, one, two)  {{x}}_1 = Slice({{x}}, one, far, two)
    {_ROTARY["pairs"].replace("{x}", "{x}_1").replace("sines", "sines_1")}
    {{x}}r = Concat<axis=2>({{x}}_0, {{x}}_1r)"""


def _rotated(kind, *, given=False):
    """With `given`, the tables are inputs, and differ from row to row."""
    nodes = f"{_QKV}  {_ROTARY[kind].format(x='q')}  {_ROTARY[kind].format(x='k')}  a = Attention(qr, kr, v)  {_MERGE}"
    shapes = {"sines": (15, 8), "cosines": (1, 1, 15, 8), "sines_1": (14, 8), "cosines_1": (14, 8)}
    shapes |= {"near": (15, 2), "other": (15, 2), "gain_q": (8,), "gain_k": (8,)}
    constants = {
        name: weights(*shape, scale=1, seed=seed) for seed, (name, shape) in enumerate(shapes.items())
    }
    constants |= {
        "zero": [0],
        "one": [1],
        "two": [2],
        "last": [-1],
        "fifth": [4],
        "far": [2**40],
        "parts": [2, 2, 4],
    }
    constants |= {"flat": [0, 0, 0, 8], "square": np.float32(2), "small": np.float32(0.1)}
    if not given:
        return _text(_FIXED, nodes, _X, **_LAYER, **constants)
    tables = {
        name: weights(2, 1, 15, 8, scale=1, seed=len(constants.pop(name))) for name in ("sines", "cosines")
    }
    signature = _VARYING.replace(" x", " x, float[b,1,t,8] sines, float[b,1,t,8] cosines")
    return _text(signature, nodes, _X | tables, **_LAYER, **constants)


def _before_transposes():
    """As GPT-J has it."""
    nodes = " ".join(f"{x}0 = MatMul(x, w{x})  {x}1 = Reshape({x}0, heads)" for x in "qkv")
    nodes += " ".join(f" {_ROTARY['halves'].format(x=f'{x}1')} " for x in "qk")
    nodes += " ".join(f"{x[0]} = Transpose<perm=[0,2,1,3]>({x})" for x in ("q1r", "k1r", "v1"))
    tables = {name: weights(15, 1, 8, scale=1, seed=len(name)) for name in ("sines", "cosines")}
    return _text(_FIXED, f"{nodes}  a = Attention(q, k, v)  {_MERGE}", _X, **_LAYER, **tables)


# As Qwen3 has it. What follows the norm stays in fp32 up to the attention.
_NORMALISED_GROUPS = _text(
    _FIXED,
    f"""{_split("q")}  {_split("k", shape="two")}  {_split("v", shape="two")}
    {_ROTARY["a norm"].format(x="q")}  {_ROTARY["a norm"].format(x="k")}
    k2 = Unsqueeze(kr, axis)  k3 = Expand(k2, twice)  k4 = Reshape(k3, four)
    v2 = Unsqueeze(v, axis)  v3 = Expand(v2, twice)  v4 = Reshape(v3, four)
    a = Attention(qr, k4, v4)  {_MERGE}""",
    _X,
    **_LAYER | {"wk": weights(32, 16), "wv": weights(32, 16, seed=5)},
    **{name: weights(15, 8, scale=1, seed=len(name)) for name in ("sines", "cosines")},
    **{f"gain_{name}": weights(8, scale=1, seed=ord(name)) for name in "qk"},
    two=[0, 0, 2, 8],
    axis=[2],
    twice=[1, 1, 2, 1, 1],
    four=[2, 4, 15, 8],
    last=[-1],
    square=np.float32(2),
    small=np.float32(0.1),
)
_DISTANCES = np.arange(15)[:, None] - np.arange(15)
_DISENTANGLED = _text(
    _FIXED,
    f"""{_QKV}  q2 = Reshape(q, flat)  k2 = Reshape(k, flat)  v2 = Reshape(v, flat)
    t = Transpose<perm=[0,2,1]>(k2)  s0 = MatMul(q2, t)
    {_split("r", "embedded")}  r2 = Squeeze(r, zero)  r3 = Tile(r2, twice)  r4 = Transpose<perm=[0,2,1]>(r3)
    o3 = Tile(other, twice)  o4 = Transpose<perm=[0,2,1]>(o3)
    c0 = MatMul(q2, r4)  ci = Expand(ahead, square)  c1 = GatherElements<axis=2>(c0, ci)  c2 = Div(c1, root)
    p0 = MatMul(k2, o4)  pi = Expand(behind, square)  p1 = GatherElements<axis=2>(p0, pi)
    p2 = Transpose<perm=[0,2,1]>(p1)  b = Add(c2, p2)  s1 = Add(s0, b)  s2 = Reshape(s1, parted)
    p = Softmax(s2)  p3 = Reshape(p, square)  a0 = MatMul(p3, v2)  a = Reshape(a0, by_head)  {_MERGE}""".replace(
        "wr", "wk"
    ),
    _X,
    **_LAYER,
    embedded=weights(1, 12, 32, scale=1),
    other=weights(4, 12, 8),
    ahead=np.clip(_DISTANCES + 6, 0, 11)[None],
    behind=np.clip(5 - _DISTANCES, 0, 11)[None],
    flat=[-1, 15, 8],
    zero=[0],
    twice=[2, 1, 1],
    square=[8, 15, 15],
    parted=[2, 4, 15, 15],
    by_head=[2, 4, 15, 8],
    root=np.float32(3),
)


def _beside_group_norm(nodes):
    """Its gains are no constants, so no kernel of ours takes it. At this size TensorRT-RTX's own would fail."""
    return _text(
        "(float16[2,320,64,64] x, float16[320] gain, float16[32] ones) => (float16[2,320,64,64] y)",
        f"{nodes}  a = Attention(n, values, values)  y = Add(a, n)",
        {"x": weights(2, 320, 64, 64, scale=1).astype(np.float16) + 1}
        | {"gain": weights(320, scale=1).astype(np.float16), "ones": np.ones(32, np.float16)},
        values=weights(2, 1, 8, 64, scale=1).astype(np.float16),
        groups=[2, 32, -1],
        images=[2, 320, 64, 64],
    )


def _convolutions(ending):
    """Two of ConvNeXt's blocks."""
    block = """c{n} = Conv<group=24, pads=[3,3,3,3]>(x{n}, taps, bias)  l{n} = Transpose<perm=[0,2,3,1]>(c{n})
        {ending}  p{n} = MatMul(n{n}, w)  f{n} = Transpose<perm=[0,3,1,2]>(p{n})
        g{n} = Mul(f{n}, gamma)  {result} = Add(g{n}, x{n})"""
    nodes = [
        block.format(n=n, result=result, ending=ending.format(n=n)) for n, result in enumerate(["x1", "y"])
    ]
    return _text(
        "(float[b,24,h,w] x0) => (float[b,24,h,w] y)",
        " ".join(nodes),
        {"x0": weights(2, 24, 9, 10, scale=1)},
        taps=weights(24, 1, 7, 7),
        bias=weights(24),
        gain=1 + weights(24, seed=1),
        w=weights(24, 24),
        gamma=weights(24, 1, 1, scale=1),
    )


_T5 = "both = And(real, causal)  m = Where(both, learned, lowest)"
_NESTED = "c = Where(causal, zero, lowest)  m = Where(real, c, lowest)"
_NO_NAN = """both = And(real, causal)  m = Where(both, zero, infinite)  s = Add(scores, m)  w = Softmax(s)
    n = IsNaN(w)  p = Where(n, zero, w)  y = MatMul(p, v)"""
_EINSUM = 's0 = Einsum<equation="n h a d, n h c d -> n h a c">(q, k)  s1 = Softmax(s0)  a = MatMul(s1, v)'
_MASKS = {
    f"{group}: {name}": _masked(body)
    for group, cases in {"masked": masks.MASKED, "hidden": masks.HIDDEN, "biased": masks.BIASED}.items()
    for name, body in cases.items()
}
DECLINED = {
    name: _MASKS.pop(name)
    for name in (
        "masked: subtracted",
        "masked: in two steps",
        "biased: before a mask",
        "biased: within a mask",
    )
} | {
    "weights that are an output": _block(
        attention=blocks.WRITTEN, outputs=", float[batch,2,length,length] s2"
    ),
    "another Einsum": _block(attention=_EINSUM.replace("-> n h a c", "-> n h c a")),
    "a soft cap": _block(attention=blocks.WRITTEN.replace("Div(s0, root)", "Tanh(s0)")),
    "a softmax of the queries": _block(attention=blocks.WRITTEN.replace("axis=-1", "axis=-2")),
}
# With the endings of the operators' names.
TAKEN = {name: (make, None) for name, make in _MASKS.items()} | {
    "T5's bias within a mask": (_masked(f"{_T5}  y = Attention(q, k, v, m)"), ["mask", "bias_mask"]),
    "the same, written out": (_masked(f"{_T5}  s = Add(scores, m)  {masks.SOFTMAX}"), ["mask", "bias_mask"]),
    "a mask within a mask": (
        _masked(f"{_NESTED}  s = Add(scores, m)  {masks.SOFTMAX}"),
        ["mask", "bias_mask"],
    ),
    "the same for the operator": (_masked(f"{_NESTED}  y = Attention(q, k, v, m)"), ["mask", "bias_mask"]),
    "zeros for NaN": (_masked(_NO_NAN), ["mask", "x16_mask"]),
    "scores by Einsum": (_block(attention=_EINSUM), ["x32"]),
    "separate layers": (_block(), ["mask", "x32_mask"]),
    "one layer": (_block(projections=blocks.PACKED, attention=blocks.PLAIN), ["x32"]),
    "interleaved heads": (_block(projections=blocks.INTERLEAVED, attention=blocks.WRITTEN), ["x32"]),
    "grouped queries": (_GROUPED, ["mask", "x16_mask"]),
    "other keys": (_CROSS, None),
    "three axes": (_FLAT, ["mask", "x16_bias_mask"]),
    "computed shapes": (_COMPUTED_SHAPES, ["mask", "bias_mask"]),
    "one head": (_ONE_HEAD, ["x32"]),
    "a grid's bias": (_on_grid("q"), ["grid_bias_32", "x16_extra16"]),
    "a grid's bias from the keys": (_on_grid("k"), ["x16_extra16"]),
    "DeBERTa's bias": (_DISENTANGLED, ["relative_bias_32", "x16_bias"]),
    **{
        f"rotary: {kind}": (_rotated(kind), ["norm" if "norm" in kind else "heads_8", "x16"])
        for kind in _ROTARY
    },
    "rotary before the transpose": (_before_transposes(), ["heads_8", "x16"]),
    "rotary, a norm and grouped queries": (_NORMALISED_GROUPS, ["norm", "x16"]),
    "rotary tables that vary": (_rotated("halves", given=True), ["heads_8", "x16"]),
    "a group norm": (
        _beside_group_norm("g = GroupNormalization<num_groups=32>(x, gain, gain)  n = Reshape(g, images)"),
        ["x64"],
    ),
    "one by instances": (
        _beside_group_norm(
            "g = Reshape(x, groups)  i = InstanceNormalization(g, ones, ones)  n = Reshape(i, images)"
        ),
        ["x64"],
    ),
    "depthwise": (_convolutions("n{n} = Relu(l{n})"), ["rows4"] * 2),
    "depthwise and norm": (_convolutions("n{n} = LayerNormalization(l{n}, gain)"), ["rows4_norm"] * 2),
}
