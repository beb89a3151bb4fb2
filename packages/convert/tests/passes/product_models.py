"""Small models of linear layers, convolutions and norms, each with the operators that it should come to call."""

from dataclasses import dataclass, field

import numpy as np
from formed_models import HEADER
from onnx_models import weights, written

NUMBERS = {
    name: np.float32(number)
    for name, number in {
        "half": 0.5,
        "one": 1,
        "two": 2,
        "three": 3,
        "six": 6,
        "root": 2**0.5,
        "cubic": 0.044715,
        "steep": 0.7978846,
        "quick": 1.702,
        "epsilon": 0.1,
    }.items()
}
INDICES = {"n0": [0], "n40": [40], "n80": [80], "last": [-1], "twice": np.float32([1, 1, 2, 2])}


@dataclass
class Case:
    nodes: str
    launches: str
    """Without their tilings."""
    x: tuple = ("batch", "length", 72)
    constants: dict = field(default_factory=dict)
    outputs: str = ""

    def write(self, folder):
        shape = ",".join(map(str, self.x))
        # Before release 1.24, onnx infers no shape for it.
        known = f"<float[{shape}] n>" if "n = GroupNormalization" in self.nodes else ""
        text = f"{HEADER} g (float[{shape}] x) => (float[{','.join('?' * len(self.x))}] y {self.outputs}) {known} {{ {self.nodes} }}"
        made = {
            name: weights(*own, scale=min(0.3, 4 / np.sqrt(np.prod(own) / max(own))), seed=seed)
            if isinstance(own, tuple)
            else own
            for seed, (name, own) in enumerate(self.constants.items())
        }
        return written(folder / "m.onnx", text, **NUMBERS | INDICES | made)

    def inputs(self, **sizes):
        sizes = {"batch": 3, "length": 50, "side": 9} | sizes
        return {"x": weights(*(sizes.get(own, own) for own in self.x), scale=1)}


def tokens(nodes, launches, outputs="", **constants):
    usual = {"w": (72, 72), "u": (72, 72), "b": (72,), "g": (72,), "wide": (72, 80), "wb": (80,)}
    return Case(
        f"p = MatMul(x, w)  a = Add(p, b)  {nodes}", launches, constants=usual | constants, outputs=outputs
    )


def images(nodes, launches, x=("batch", 24, "side", 14), **constants):
    usual = {"w": (24, 24, 3, 3), "u": (24, 24, 1, 1), "b": (24,), "g": (24,)}
    return Case(nodes, launches, x, usual | constants)


FIXED = ("batch", 24, 9, 14)
SAME = "c = Conv<pads=[1,1,1,1]>(x, w, b)"
NEAREST = """h = Conv(x, u)
    r = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="{}">(h, , twice)"""
RMS = "s = Pow(a, two)  m = ReduceMean(s, last)  e = Add(m, epsilon)  r = Sqrt(e)"
HALVES = "q = MatMul(x, wide)  h = Add(q, wb)"
CASES = {
    "a bias": tokens("y = Neg(a)", "linear"),
    "a scale and a residual": tokens("s = Mul(a, g)  y = Add(x, s)", "linear_residual"),
    "a scale that 16 bits lose": tokens(
        "s = Mul(a, tiny)  y = Add(x, s)",
        "linear",
        tiny=np.full(72, 1e-4, np.float32),
        w=weights(72, 72, scale=0.01),
    ),
    "an addend that is broadcast": tokens("m = ReduceMax(x, n0)  y = Add(a, m)", "linear"),
    "twice itself": tokens("y = Add(a, a)", "linear"),
    "relu": tokens("s = Add(a, x)  y = Relu(s)", "linear_residual_relu"),
    "gelu": tokens("y = Gelu(a)", "linear_smooth"),
    "gelu by erf": tokens(
        "d = Div(a, root)  e = Erf(d)  s = Add(e, one)  m = Mul(a, s)  y = Mul(m, half)", "linear_smooth"
    ),
    "gelu by tanh": tokens(
        """h = Mul(a, half)  c = Pow(a, three)  m = Mul(c, cubic)  s = Add(a, m)  i = Mul(s, steep)  t = Tanh(i)
        o = Add(t, one)  y = Mul(h, o)""",
        "linear_smooth",
    ),
    "quick gelu": tokens("m = Mul(a, quick)  s = Sigmoid(m)  y = Mul(a, s)", "linear_smooth"),
    "a curve that misses zero": tokens("e = Gelu(a)  y = Add(e, tiny)", "linear", tiny=np.float32(1e-4)),
    "another curve": tokens("t = Tanh(a)  y = Mul(a, t)", "linear"),
    "an activation whose input is read": tokens("e = Gelu(a)  y = Max(e, a)", "linear"),
    "an activation whose step is an output": tokens(
        "s = Sigmoid(a)  y = Mul(a, s)", "linear", outputs=", float[?,?,?] s"
    ),
    "two gated layers": tokens(
        "v = MatMul(x, u)  s = Sigmoid(v)  m = Mul(v, s)  y = Mul(a, m)", "linear_smooth_gated"
    ),
    "gated halves": tokens(
        f"{HALVES}  l, r = Split<axis=-1, num_outputs=2>(h)  e = Gelu(r)  y = Mul(l, e)",
        "linear_smooth_gated",
    ),
    "gated slices": tokens(
        f"{HALVES}  l = Slice(h, n0, n40, last)  r = Slice(h, n40, n80, last)  e = Gelu(l)  y = Mul(e, r)",
        "linear_smooth_gated",
    ),
    "a gate of itself": tokens(
        f"{HALVES}  l, r = Split<axis=-1, num_outputs=2>(h)  e = Gelu(r)  y = Mul(r, e)", "linear"
    ),
    "shared weights": tokens("y = MatMul(a, w)", ""),
    "an odd width": tokens("y = MatMul(a, odd)", "linear", odd=(72, 12)),
    "a layer norm": tokens(
        "n = LayerNormalization<epsilon=0.5>(a, g, b)  y = MatMul(n, u)", "linear layer_norm linear"
    ),
    "an RMS norm": tokens(
        f"{RMS}  i = Reciprocal(r)  n = Mul(a, i)  k = Mul(g, n)  y = MatMul(k, u)", "linear rms_norm linear"
    ),
    "an RMS norm that divides": tokens(f"{RMS}  n = Div(a, r)  y = MatMul(n, u)", "linear rms_norm linear"),
    "another's root": tokens(f"{RMS}  n = Div(x, r)  y = MatMul(n, u)", "linear linear"),
    "a convolution": images(f"{SAME}  s = Add(c, x)  y = Relu(s)", "conv2d_residual_relu", FIXED),
    "strides and unlike pads": images(
        "y = Conv<strides=[2,3], pads=[0,2,1,0]>(x, tall)", "conv2d", tall=(40, 24, 2, 5)
    ),
    "two convolutions' sum": images(
        f"{SAME}  d = Conv(x, u)  y = Add(d, c)", "conv2d conv2d_residual", FIXED
    ),
    "a shift for each image": images(
        f"{SAME}  m = ReduceMax(x, pixels)  y = Add(c, m)", "conv2d_shift", pixels=[2, 3]
    ),
    "a constant for each column": images(f"{SAME}  y = Add(c, columns)", "conv2d", columns=(14,)),
    "joined images": images(
        f"{SAME}  e = Conv(c, u)  j = Concat<axis=1>(e, c)  y = Conv(j, joined)",
        "conv2d conv2d conv2d",
        joined=(8, 48, 1, 1),
    ),
    "a padded and cut image": images(
        f"{SAME}  p = Pad(c, pads, two)  s = Slice(p, starts, ends, axes)  m = Add(s, s)  y = Conv(m, u)",
        "conv2d conv2d",
        pads=[0, 1, 2, 0, 0, 2, 0, 3],
        starts=[1, 2],
        ends=[-1, 26],
        axes=[-1, 1],
    ),
    "upsampling": images(f"{NEAREST.format('floor')}  y = Conv<pads=[1,1,1,1]>(r, w, b)", "conv2d upconv2d"),
    "another upsampling": images(
        f"{NEAREST.format('ceil')}  y = Conv<pads=[1,1,1,1]>(r, w, b)", "conv2d conv2d"
    ),
    "upsampling from the centres": images(
        f"{NEAREST.format('round_prefer_ceil').replace('asymmetric', 'half_pixel')}  y = Conv<pads=[1,1,1,1]>(r, w)",
        "conv2d upconv2d",
    ),
    "a dilation": images("y = Conv<dilations=[1,2]>(x, w)", ""),
    "a video": images(
        "c = Conv<pads=[1,0,1,1,0,0], strides=[1,2,1]>(x, cube)  y = Relu(c)",
        "conv3d_relu",
        ("batch", 8, 5, "side", 6),
        cube=(16, 8, 3, 2, 3),
    ),
    "a group norm": images(
        """f = Add(x, six)  h = Conv(f, u)  n = GroupNormalization<num_groups=4>(h, g, b)  s = Sigmoid(n)
        m = Mul(n, s)  y = Conv<pads=[1,1,1,1]>(m, w)""",
        "conv2d group_sums group_norm conv2d",
    ),
    "a group norm by instances": images(
        """h = Conv(x, u)  r = Reshape(h, grouped)  i = InstanceNormalization<epsilon=0.5>(r, gs, gs)
        whole = Shape(h)  k = Reshape(i, whole)  m = Mul(k, gain)  y = Add(m, gain)""",
        "conv2d group_sums group_norm",
        grouped=[0, 8, -1],
        gs=(8,),
        gain=(24, 1, 1),
    ),
    "an instance norm": images(
        "h = Conv(x, u)  y = InstanceNormalization(h, g, b)", "conv2d group_sums group_norm"
    ),
    "a fixed reshape": Case(
        "p = MatMul(x, w)  r = Reshape(p, split)  y = MatMul(r, u)",
        "linear linear",
        (3, 50, 72),
        {"w": (72, 48), "u": (24, 16), "split": [3, 100, 24]},
    ),
}
