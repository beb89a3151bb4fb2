"""ONNX files with the habits of other exporters and optimisers. The right answers are onnxruntime's, at each size."""

import re
from dataclasses import dataclass, field

import numpy as np
import pytest
from onnx_models import weights, written

onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
DIMS = {"b": (1, 2, 4), "t": (2, 8, 16), "u": (2, 8, 40), "p": (1, 4, 8), "n": (2, 100, 5000)}
SIZES = [{"b": 1, "t": 5, "u": 37, "p": 3, "n": 7}, {"b": 3, "t": 16, "u": 3, "p": 8, "n": 4999}]
_TYPES = {"float": "f4", "float16": "f2", "int32": "i4", "int64": "i8", "uint8": "u1"}


@dataclass
class File:
    inputs: str
    nodes: str
    constants: dict = field(default_factory=dict)
    outputs: str = "float y"
    opset: int = 19
    make: dict = field(default_factory=dict)
    """For an input that cannot be noise, a function of its shape and all the sizes."""
    answer: object = None
    """For an operator that onnxruntime lacks on a CPU, a function of the inputs and the constants."""
    tolerance: float = 1e-4

    @property
    def dims(self):
        return {name: DIMS[name] for name in re.findall(r"[\[,]([a-z])(?=[,\]])", self.inputs)}

    def write(self, folder):
        header = f'<ir_version: 10, opset_import: ["" : {self.opset}, "com.microsoft" : 1]>'
        outputs = ", ".join(own.replace(" ", "[] ") for own in self.outputs.split(", "))
        nodes = self.nodes.replace("ms.", "com.microsoft.")
        return written(
            folder / "m.onnx", f"{header} g ({self.inputs}) => ({outputs}) {{ {nodes} }}", **self.constants
        )

    def calls(self, path):
        """Pairs of inputs and the right outputs."""
        random = np.random.default_rng(0)
        for sizes in SIZES:
            inputs = {}
            for kind, axes, name in re.findall(r"(\w+)\[([^]]*)\] (\w+)", self.inputs):
                shape = [sizes.get(axis) or int(axis) for axis in axes.split(",")]
                usual = (
                    random.standard_normal(shape)
                    if "float" in kind
                    else random.integers(0, 256 if kind == "uint8" else 4, shape)
                )
                inputs[name] = np.array(
                    self.make[name](shape, sizes) if name in self.make else usual, _TYPES[kind]
                )
            if self.answer:
                yield inputs, [self.answer(**inputs, **self.constants)]
            else:
                options = onnxruntime.SessionOptions()
                options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
                yield inputs, onnxruntime.InferenceSession(path, options).run(None, inputs)


def assert_right(found, expected, tolerance):
    for one, other in zip(found.values(), expected, strict=True):
        assert one.shape == other.shape
        if other.dtype.kind == "f":
            np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * max(np.abs(other).max(), 1))
        else:
            np.testing.assert_array_equal(one, other)


def noise(*shape, seed=0):
    return weights(*shape, scale=0.3, seed=seed)


def padding(shape, sizes):
    return np.arange(shape[-1]) < shape[-1] - np.arange(shape[0])[:, None] % 2


def resize(settings, operands='"", "", s', inputs="float[b,2,t,u] x", s=(6, 9), opset=19):
    given = {"s": np.float32(s) if operands == '"", s' else list(s)}
    return File(inputs, f"y = Resize<{settings}>(x, {operands})", given, opset=opset)


def dft(inputs, settings="", n=None, opset=19, answer=None):
    operands = ", n" if n else ""
    return File(
        inputs, f"y = DFT{settings}(x{operands})", {"n": np.int64(n)} if n else {}, opset=opset, answer=answer
    )


def by_numpy(transform):
    def answer(x, **_):
        result = transform(x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0])
        return np.stack([result.real, result.imag] if np.iscomplexobj(result) else [result], -1).astype("f4")

    return answer


def scatter(operator, reduction, inputs, **more):
    outputs = inputs.partition("[")[0] + " y"
    return File(
        inputs,
        f'y = {operator}<reduction="{reduction}"{more.pop("axis", "")}>(x, i, v)',
        outputs=outputs,
        **more,
    )


def in_blocks(bits, *, zeros=None, kind="float", depth=80):
    random, blocks = np.random.default_rng(bits), -(-depth // 32)
    constants = {
        "w": random.integers(0, 256, (64, blocks, 4 * bits), np.uint8),
        "s": (noise(64 * blocks) / 2**bits).astype(_TYPES[kind]),
    }
    if zeros:
        constants["z"] = random.integers(0, 256, 64 * -(-blocks * bits // 8), np.uint8)
    nodes = (
        f"y = ms.MatMulNBits<K={depth}, N=64, bits={bits}, block_size=32>(x, w, s{', z' if zeros else ''})"
    )
    return File(
        f"{kind}[b,t,{depth}] x",
        nodes,
        constants,
        f"{kind} y",
        21,
        tolerance=1e-4 if kind == "float" else 5e-3,
    )


def grouped(
    settings,
    operands="q, k, v",
    inputs="float[b,t,64] q, float[b,t,32] k, float[b,t,32] v",
    past=True,
    more="",
):
    """One token after a cache whose rows differ in length; or a prompt."""
    total = "p + 1" if past else "t"
    inputs = inputs.replace(",t,", ",1,") if past else inputs
    nodes = f"""shape = Shape(mask)  size = Gather(shape, one)  total = Cast<to=6>(size)
        counts = ReduceSum<keepdims=0>(mask, last)  less = Sub(counts, one)  ends = Cast<to=6>(less)
        y, keys, values = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2{settings}>(
            {operands}, {"pk, pv" if past else '"", ""'}, ends, total{more})"""
    if past:
        nodes = "mask = Concat<axis=1>(first, seen)" + nodes
        inputs += ", float[b,2,p,16] pk, float[b,2,p,16] pv, int64[b,1] first, int64[b,p] seen"
    else:
        inputs += f", int64[b,{total}] mask"
    constants = {"one": 1, "last": [1], "cos": noise(32, 8), "sin": noise(32, 8, seed=1), "sink": noise(4)}
    make = {
        "first": lambda shape, _: np.ones(shape),
        "mask": lambda shape, _: np.ones(shape),
        "seen": padding,
    }
    return File(inputs, nodes, constants, "float y, float keys, float values", make=make)


def group_norm(x, g, c):
    groups = x.reshape(len(x), -1, 2, 4)
    normal = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    result = normal.reshape(x.shape) * g + c
    return result / (1 + np.exp(-result))


ROWS, NORM = "float[b,t,32] x", {"g": noise(32) + 1, "c": noise(32, seed=1)}
PROJECTIONS = {"w": noise(32, 96), "c": noise(96)}
TABLES = {"cos": noise(32, 8), "sin": noise(32, 8, seed=1)}
BERT = File(
    "int32[b,t] ids, int32[b,t] mask",
    """e, ends = ms.EmbedLayerNormalization(ids, "", words, places, "", g, c, mask)
    a = ms.Attention<num_heads=2>(e, w, wc, ends)  n, "", "", s = ms.SkipLayerNormalization(a, e, g, c, c)
    f = ms.BiasGelu(n, c)  h = ms.FastGelu(s, c)  y = Add(f, h)""",
    {"words": noise(30, 32), "places": noise(16, 32), "w": noise(32, 96), "wc": noise(96), **NORM},
    make={"mask": padding},
    opset=17,
)
FILES = {
    "fused layers": File(
        "float[b,3,8,8] x",
        """h = ms.FusedConv<activation="Clip", activation_params=[0.0, 0.5]>(x, k)  f = Flatten(h)
        g = ms.FusedGemm<activation="LeakyRelu", activation_alpha=0.2, transB=1>(f, w)
        m = ms.FusedMatMul<alpha=0.5, transB=1>(g, g)  y = ms.QuickGelu(m)""",
        {"k": noise(4, 3, 3, 3), "w": noise(8, 144)},
    ),
    "a fused BERT": BERT,
    "a fused BERT of operator set 11": File(**vars(BERT) | {"opset": 11}),
    "RMS norms": File(
        ROWS,
        """n = SimplifiedLayerNormalization<epsilon=1e-6>(x, g)
        y, "", "", s = ms.SkipSimplifiedLayerNormalization<epsilon=1e-6>(n, x, g)""",
        NORM,
        "float y, float s",
    ),
    "a group norm": File(
        "float[b,t,3,8] x",
        "y = ms.GroupNorm<groups=2, activation=1>(x, g, c)",
        {"g": noise(8), "c": noise(8, seed=1)},
        answer=group_norm,
    ),
    "causal attention with a cache": File(
        f"{ROWS}, float[2,b,2,p,16] past",
        'y, present = ms.Attention<num_heads=2, unidirectional=1>(x, w, c, "", past)',
        PROJECTIONS,
        "float y, float present",
    ),
    "attention with a mask": File(
        f"{ROWS}, int32[b,t] mask",
        "y = ms.Attention<num_heads=2, scale=0.1, qkv_hidden_sizes=[24, 24, 48]>(x, w, c, mask)",
        PROJECTIONS,
        make={"mask": padding},
    ),
    "cross-attention": File(
        f"{ROWS}, float[b,u,32] k, int32[b,u] mask, float[1,2,t,u] bias",
        "y = ms.MultiHeadAttention<num_heads=2>(x, k, k, c, mask, bias)",
        {"c": noise(96)},
        make={"mask": padding},
    ),
    "multi-head attention with a cache": File(
        f"{ROWS}, float[b,2,p,16] past",
        'y, k, v = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, "", "", "", past, past)',
        outputs="float y, float k, float v",
    ),
    "rotary positions": File(
        f"{ROWS}, int64[b,t] places, int64[1] start",
        """r = ms.RotaryEmbedding(x, places, cos, sin)  y = ms.RotaryEmbedding<interleaved=1>(r, start, cos, sin)
        z = ms.RotaryEmbedding<num_heads=1, rotary_embedding_dim=16>(x, places, cos, sin)""",
        TABLES,
        "float y, float z",
    ),
    "grouped queries of a prompt": grouped(", local_window_size=3, softcap=2.0", past=False),
    "grouped queries with a cache": grouped(", do_rotary=1", more=", cos, sin"),
    "packed grouped queries": grouped("", 'q, "", ""', "float[b,t,128] q", more=', "", "", "", "", sink'),
    "4-bit weights": in_blocks(4, depth=64),
    "4-bit weights in fp16": in_blocks(4, kind="float16", depth=128),
    "asymmetric 4-bit weights": in_blocks(4, zeros=True),
    "8-bit weights": in_blocks(8, zeros=True),
    "a 4-bit table": File(
        "int64[b,t] x",
        "y = ms.GatherBlockQuantized<block_size=16>(w, x, s)",
        {"w": np.random.default_rng(0).integers(0, 256, (4, 16), np.uint8), "s": noise(4, 2)},
    ),
    "int8 weights with their own scales": File(
        ROWS,
        "f = Cast<to=1>(w)  p = MatMul(x, f)  y = Mul(p, s)",
        {"w": (noise(32, 16) * 99).astype(np.int8), "s": np.abs(noise(16)) / 99},
    ),
    "int8 weights in groups": File(
        f"{ROWS}, int64[b,t] ids",
        """g = Reshape(w, groups)  f = Cast<to=1>(g)  h = Mul(f, s)  m = Reshape(h, whole)  y = MatMul(x, m)
        rows = Gather(w, ids)  z = Cast<to=1>(rows)""",
        {
            "w": (noise(32, 16) * 99).astype(np.int8),
            "s": noise(4, 1, 16) / 99,
            "groups": [4, 8, 16],
            "whole": [32, 16],
        },
        "float y, float z",
    ),
    "a squeeze of all axes": File(
        "float[t,6,4,u] x", "p = GlobalAveragePool(x)  s = Squeeze(p)  y = Gemm(s, w)", {"w": noise(6, 2)}
    ),
    "a squeeze behind a test of its axis": File(
        "float[t,4] x",
        """m = MatMul(x, w)  s = Shape(m)  n = Gather(s, one)  is = Equal(n, one)
        y = If<then_branch=a () => (float[] q) { q = Squeeze(m, one) },
            else_branch=b () => (float[] i) { i = Identity(m) }>(is)""",
        {"w": noise(4, 1), "one": [1]},
    ),
    "bits": File(
        "int32[b,9] x, uint8[b,9] v",
        """n = BitwiseNot(x)  h = Mul(n, big)  a = BitwiseAnd(h, n)  o = BitwiseOr(h, x)  y = BitwiseXor(a, o)
        s = BitShift<direction="LEFT">(v, three)  z = BitwiseNot(s)  g = Less(x, n)  never = And(g, no)""",
        {"big": np.int32(123456789), "three": np.uint8(3), "no": False},
        "int32 y, uint8 z, bool never",
    ),
    "TensorFlow's nearest pixel": resize(
        'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor"', "r, s", opset=11
    ),
    "an antialiased resize": resize('antialias=1, mode="linear", axes=[2, 3]'),
    "an antialiased cubic resize": resize(
        'antialias=1, mode="cubic", axes=[2, 3], exclude_outside=1, cubic_coeff_a=-0.5'
    ),
    "an antialiased scaling": resize('antialias=1, mode="linear"', '"", s', s=(1, 1, 0.6, 0.45)),
    "a resize that keeps its ratio": resize(
        'antialias=1, mode="linear", axes=[2, 3], keep_aspect_ratio_policy="not_smaller"'
    ),
    "a symmetric resize": resize(
        'mode="linear", coordinate_transformation_mode="half_pixel_symmetric"', '"", s', s=(1, 1, 1.7, 0.7)
    ),
    "a sequence of parts": File(
        "float[b,t,8] x",
        """halves = SplitToSequence<axis=2>(x, four)  rows = SplitToSequence<axis=1, keepdims=0>(x)
        uneven = SplitToSequence<axis=-1>(x, widths)  last = SequenceAt(rows, end)  z = SequenceAt(uneven, one)
        more = SequenceErase(halves, one)  a = SequenceAt(halves, end)  twice = SequenceInsert(more, a, zero)
        y = ConcatFromSequence<axis=0, new_axis=1>(twice)""",
        {"four": 4, "one": 1, "zero": 0, "end": -1, "widths": [1, 5, 2]},
        "float y, float z, float last",
    ),
    "a camera's bytes": File(
        "uint8[b,4,6,3] x",
        """t = Transpose<perm=[0,3,1,2]>(x)  m = MaxPool<kernel_shape=[2,2]>(t)  f = Cast<to=1>(m)  h = Mul(f, half)
        c = Cast<to=2>(h)  s = Sub(c, m)  d = Mul(s, three)  y = Transpose<perm=[0,2,3,1]>(d)  z = Greater(y, three)""",
        {"half": np.float32(0.5), "three": np.uint8(3)},
        "uint8 y, bool z",
    ),
    "a real transform": dft("float[b,12,3,1] x", "<onesided=1>"),
    "a padded inverse transform": dft("float[b,3,10,2] x", "<inverse=1>", n=16, opset=20),
    "a long transform": dft("float[b,1200,2] x", answer=by_numpy(np.fft.fft)),
    "a transform of a prime length": dft("float[b,1031,1] x", "<onesided=1>", answer=by_numpy(np.fft.rfft)),
    "a transform of a varying length": dft("float[b,n,2] x", answer=by_numpy(np.fft.fft)),
    "an inverse real transform": dft(
        "float[b,u,2] x", "<inverse=1, onesided=1>", answer=by_numpy(np.fft.irfft)
    ),
    "a short-time transform": File(
        "float[b,20,1] x, float[6] w", "y = STFT<onesided=0>(x, step, w)", {"step": 3}
    ),
    "sums with an ellipsis": File(
        "float[b,2,t,6] x, float[1,2,6,4] v",
        'y = Einsum<equation="...si, ...iD -> ...sD">(x, v)  z = Einsum<equation="...ca,...ba">(x, x)',
        outputs="float y, float z",
    ),
    "overlapping blocks": File(
        "float[b,12,20] x",
        "y = Col2Im<strides=[2,1], dilations=[1,2], pads=[1,0,1,1]>(x, image, block)",
        {"image": [8, 6], "block": [3, 2]},
    ),
    "a small scatter that adds": scatter("ScatterND", "add", "float[4,4,3] x, int64[20,2] i, float[20,3] v"),
    "a small scatter of maxima": scatter(
        "ScatterElements",
        "max",
        "int32[3,4] x, int64[2,9] i, int32[2,9] v",
        axis=", axis=1",
        make={"i": lambda shape, _: np.arange(18).reshape(shape) % 7 - 4},
    ),
    "a long sort": File(
        "float[n,6] x",
        """best, experts = TopK(x, two)  flat = Reshape(experts, all)  count = Shape(flat)
        y, order = TopK<largest=0>(flat, count)""",
        {"two": [2], "all": [-1]},
        "int64 y, int64 order",
    ),
}
# These call a kernel, and so run on a GPU only.
SCATTERS = {
    f"{operator} {reduction} {kind}": scatter(operator, reduction, inputs.replace("T", kind))
    for operator, inputs in {
        "ScatterND": "T[4,4,b] x, int64[n,2] i, T[n,b] v",
        "ScatterElements": "T[4,t] x, int64[u,t] i, T[u,t] v",
    }.items()
    for reduction, kind in [
        ("add", "float"),
        ("add", "int64"),
        ("max", "float"),
        ("min", "int32"),
        ("mul", "int64"),
    ]
}
SCATTERS["two in a row"] = File(
    "float[4,t] x, int64[u,t] i, float[u,t] v",
    """s = Shape(v)  low = Expand(least, s)  m = ScatterElements<reduction="min">(x, i, low)
    y = ScatterElements<reduction="max">(m, i, v)""",
    {"least": np.float32(-9)},
)
FILES["TensorFlow's nearest pixel"].constants = {"r": np.float32([]), "s": np.float32([1, 1, 2, 1.5])}
