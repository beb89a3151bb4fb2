"""ONNX models in which a size depends on the data. Each takes x [N, 4] and s [N], and keeps the rows where s > 0."""

import numpy as np
from program_graphs import model_of

_CONSTANTS = """float zero = {0}, float half = {0.5}, int64 i0 = {0}, int64 i1 = {1}, int64 i2 = {2}, int64[1] a0 = {0},
    int64[1] a1 = {1}, int64[1] a2 = {2}, int64[1] a3 = {3}, int64[1] a4 = {4}, int64[1] last = {-1},
    int64[1] back = {-2}, int64[1] far = {9223372036854775807}, int64[1] near = {-9223372036854775807},
    int64[2] both = {0, 1}, float[1] overlap = {0.3}, float[4, 2] w = {1, 2, 3, 4, 5, 6, 7, 8},
    float[1, 4] row = {9, 8, 7, 6}"""
_SELECTION = (
    "mask = Greater(s, zero) at2 = NonZero(mask) at = Squeeze(at2, a0) k = Gather(x, at) t = Gather(s, at)"
)
_OTHERS = "less = Less(s, zero) others = Compress<axis = 0>(x, less)"
_COUNT = "shape = Shape(k) n = Gather(shape, i0) n1 = Unsqueeze(n, a0)"
_NMS = """boxes = Unsqueeze(k, a0) scores = Unsqueeze(t, both) chosen = NonMaxSuppression(boxes, scores, far, overlap)
    which = Gather<axis = 1>(chosen, i2)"""

# Each has its output's type, and its nodes.
CASES = {
    "rows": ("float[n, 4]", "y = Identity(k)"),
    "coordinates": ("int64[2, n]", "m = Greater(x, half) y = NonZero(m)"),
    "numbers_not_zero": ("int64[2, n]", "r = Relu(k) y = NonZero(r)"),
    "transposed": ("float[4, n]", "y = Transpose(k)"),
    "elementwise": ("float[n, 4]", "c = Unsqueeze(t, a1) p = Mul(k, c) y = Add(p, row)"),
    "sum": ("float[4]", "y = ReduceSum<keepdims = 0>(k, a0)"),
    "sum_and_product": (
        "float",
        "e = Sigmoid(t) a = ReduceProd<keepdims = 0>(e) b = ReduceL1<keepdims = 0>(k) y = Add(a, b)",
    ),
    "mean_of_more": ("float[1, 4]", "c = Concat<axis = 0>(k, row) y = ReduceMean(c, a0)"),
    "largest_of_more": (
        "int64[4]",
        "g = Neg(k) c = Concat<axis = 0>(row, g) y = ArgMin<axis = 0, keepdims = 0>(c)",
    ),
    "softmax": ("float[n, 4]", "y = Softmax<axis = 0>(k)"),
    "running_sum_backwards": ("float[n]", "y = CumSum<reverse = 1>(t, i0)"),
    "count": ("float", f"{_COUNT} f = Cast<to = 1>(n) y = Sqrt(f)"),
    "count_as_output": ("int64[2]", "y = Shape(k)"),
    "range": ("int64[n]", f"{_COUNT} r = Range(i0, n, i1) y = Add(r, at)"),
    "ones": (
        "float[n, 5]",
        f"{_COUNT} to = Concat<axis = 0>(n1, a1) o = Expand(half, to) y = Concat<axis = 1>(k, o)",
    ),
    "zeros_like": ("float[n, 4]", "shape = Shape(k) y = ConstantOfShape(shape)"),
    "flat": ("float[m]", "y = Reshape(k, last)"),
    "flat_columns": ("float[m]", "c = Transpose(k) y = Reshape(c, last)"),
    "pairs": ("float[n, 2, 2]", f"{_COUNT} to = Concat<axis = 0>(n1, a2, a2) y = Reshape(k, to)"),
    "refolded": (
        "float[2, m]",
        "to = Concat<axis = 0>(a2, last) r = Reshape(k, to) y = Softmax<axis = 1>(r)",
    ),
    "first_three": ("float[m, 4]", "y = Slice(k, a0, a3, a0)"),
    "every_other": ("float[m, 4]", "y = Slice(k, a1, last, a0, a2)"),
    "last_two": ("float[m, 4]", "y = Slice(k, back, far, a0)"),
    "as_many_of_all": ("float[n, 4]", f"{_COUNT} y = Slice(x, a0, n1, a0)"),
    "last_of_more": ("float[1, 4]", "c = Concat<axis = 0>(row, k) y = Gather(c, last)"),
    "repeated": ("float[m, 8]", "r = Concat<axis = 0>(a3, a2) y = Tile(k, r)"),
    "padded_to_four": (
        "float[m, 4]",
        f"{_COUNT} rest = Sub(a4, n1) p = Concat<axis = 0>(a1, a0, rest, a0) y = Pad(k, p, half)",
    ),
    "the_others_as_zeros": (
        "float[m]",
        f"{_COUNT} all = Shape(s) rest = Sub(all, n1) z = ConstantOfShape(rest) y = Concat<axis = 0>(t, z)",
    ),
    "joined": ("float[m, 4]", f"{_OTHERS} y = Concat<axis = 0>(others, row, k)"),
    "all_pairs": ("float[n, m]", f"{_OTHERS} o = Transpose(others) y = MatMul(k, o)"),
    "product": ("float[n, 2]", "y = Gemm(k, w)"),
    "summed_product": ("float[4, 4]", "c = Transpose(k) y = MatMul(c, k)"),
    "same_mask_twice": ("float[n]", "g = Neg(s) m = Less(g, zero) u = Compress(s, m) y = Sub(u, t)"),
    "sorted": ("float[n]", f"{_COUNT} y, order = TopK(t, n1)"),
    "written_back": ("float[N, 4]", "i = Transpose(at2) d = Exp(k) y = ScatterND(x, i, d)"),
    "written_elements": ("float[N]", "d = Neg(t) y = ScatterElements(s, at, d)"),
    "nms_unless_empty": (
        "int64[m]",
        f"""{_COUNT} none = Equal(n, i0) y = If(none) <
            then_branch = empty () => (int64[0] e) {{ e = Slice(a0, a0, a0) }},
            else_branch = some () => (int64[m] which) {{ {_NMS} }}>""",
    ),
    "expanded_as_of_old": (
        "float[n, 4]",
        """shape = Shape(k) axes = Shape(shape) ones = ConstantOfShape<value = int64[1] {1}>(axes)
        minus = Mul(ones, last) same = Equal(shape, minus) to = Where(same, ones, shape) y = Expand(row, to)""",
    ),
    "nms": ("float[m, 4]", f"{_NMS} y = Gather(k, which)"),
    "nms_best_two": ("int64[m]", f"{_NMS} y = Slice(which, a0, a2)"),
}


def bounded_model(name):
    output, nodes = CASES[name]
    return model_of(
        f"g (float[N, 4] x, float[N] s) => ({output} y) <{_CONSTANTS}> {{ {_SELECTION} {nodes} }}"
    )


def bounded_inputs():
    """With some rows kept, one, all and none."""
    random = np.random.default_rng(0)
    for size, kept in ((9, 4), (7, 1), (5, 5), (6, 0), (1, 1), (12, 7)):
        signs = random.permutation(np.arange(size) < kept) * 2 - 1
        corners = random.random((size, 4), np.float32)
        yield {"x": corners, "s": (signs * (random.random(size) + 0.1)).astype(np.float32)}
