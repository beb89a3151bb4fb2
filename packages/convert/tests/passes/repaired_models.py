"""Models that need a repair, each with inputs and the right answer from outside tensoracle. CPU and GPU tests share them."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from onnx_models import onnx, weights, written

from tensoracle.convert.onnx import load_model, reference_session, reform, rewrite
from tensoracle.runtime import build_engine, from_onnx

onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
ReferenceEvaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator

NAN, LEAST = np.nan, np.iinfo(np.int64).min
BATCH = {"b": (1, 3, 4)}


def repairs_among(passes):
    return [name for name in passes if name not in ("protect_attention", "change_precision")]


@dataclass
class Case:
    text: str
    inputs: dict
    constants: dict = field(default_factory=dict)
    expected: list | None = None
    """By default, onnxruntime's answer."""
    dims: dict | None = None
    opset: int = 19

    def write(self, folder):
        header = f'<ir_version: 10, opset_import: ["" : {self.opset}]>'
        return written(folder / "m.onnx", header + self.text, **self.constants)

    def assert_right(self, folder, found, tolerance):
        expected = self.expected or onnxruntime.InferenceSession(self.write(folder)).run(None, self.inputs)
        for one, other in zip(found.values(), map(np.asarray, expected), strict=True):
            assert one.shape == other.shape
            if other.dtype.kind == "f":
                np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)
            else:
                np.testing.assert_array_equal(one, other)

    def rewritten_answer(self, folder, dtype=None):
        """That of the graph that TensorRT is given."""
        model = load_model(self.write(folder))
        assert repairs_among(rewrite(model, dtype=dtype))
        reform(model, "default")
        # A clone refuses a value that is out of scope.
        with reference_session(model.clone()) as run:
            return run(self.inputs)

    def assert_right_without_a_gpu(self, folder, dtype=None):
        """Runs the graph that TensorRT is given, and builds it."""
        self.assert_right(folder, self.rewritten_answer(folder, dtype), 1e-2 if dtype else 1e-5)
        build_engine(from_onnx(self.write(folder), dtype=dtype), name="m", dims=self.dims, verify=False)


def noise(*shape, seed=0):
    return weights(*shape, scale=1, seed=seed)


def by_evaluator(case):
    """For what onnxruntime lacks."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {case.opset}]>' + case.text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in case.constants.items()
    )
    case.expected = ReferenceEvaluator(model).run(None, case.inputs)
    return case


def attention(operands="", attributes="", declared="", opset=23, **inputs):
    text = f"""g (float[b,2,4,16] q, float[b,2,6,16] k, float[b,2,6,16] v{declared}) => (float[b,2,4,16] y) {{
        y = Attention{attributes}(q, k, v{operands}) }}"""
    given = {"q": noise(3, 2, 4, 16), "k": noise(3, 2, 6, 16, seed=1), "v": noise(3, 2, 6, 16, seed=2)}
    return by_evaluator(Case(text, given | inputs, dims=BATCH, opset=opset))


def gru(steps, attributes="", rest="", opset=19, batch=3, **inputs):
    """`steps` is a number, or None for a length that varies."""
    count = 2 if "bidirectional" in attributes else 1
    declared = ", int32[b] lengths" * ("lengths" in inputs) + f", float[{count},b,5] first" * (
        "first" in inputs
    )
    text = f"""g (float[{steps or "t"},b,4] x{declared}) => (float[?,{count},b,5] y, float[{count},b,5] h) {{
        y, h = GRU<hidden_size=5{attributes}>(x, w, r, bias{rest}) }}"""
    constants = {
        "w": noise(count, 15, 4) / 2,
        "r": noise(count, 15, 5, seed=1) / 2,
        "bias": noise(count, 30, seed=2),
    }
    dims = BATCH | ({} if steps else {"t": (1, 8, 16)})
    return Case(text, {"x": noise(steps or 11, batch, 4), **inputs}, constants, dims=dims, opset=opset)


def batch_first(operator, gates):
    text = f"""g (float[b,4,2] x, float[b,1,5] first) => (float[b,4,1,5] y, float[b,1,5] h) {{
        y, h = {operator}<hidden_size=5, layout=1>(x, w, r, "", "", first) }}"""
    case = Case(
        text,
        {"x": noise(3, 4, 2), "first": noise(3, 1, 5)},
        {"w": noise(1, 5 * gates, 2), "r": noise(1, 5 * gates, 5) / 2},
        dims=BATCH,
    )
    # onnxruntime has only the other layout.
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 19]>
        g (float[4,3,2] x, float[1,3,5] first, float[1,?,2] w, float[1,?,5] r) => (float[?,?,?,?] y, float[?,?,?] h) {{
        y, h = {operator}<hidden_size=5>(x, w, r, "", "", first) }}""")
    swapped = {name: array.swapaxes(0, 1) for name, array in case.inputs.items()}
    y, h = onnxruntime.InferenceSession(model.SerializeToString()).run(None, swapped | case.constants)
    case.expected = [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1)]
    return case


def pooling(node, height, width):
    text = f"g (float[1,2,h,w] x) => (float[1,2,?,?] y) {{ y = {node}(x) }}"
    return Case(text, {"x": noise(1, 2, height, width)}, dims={"h": (2, 6, 9), "w": (2, 6, 9)}, opset=22)


SEES = np.random.default_rng(0).random((3, 1, 4, 6)) < 0.6
SEES[1, :, 2] = SEES[0, :, 0, 0] = False
LENGTHS = np.array([11, 1, 6], np.int32)
SQUARE = np.arange(1, 21).reshape(4, 5)

# In eighths, so that the mean is exact.
FAR_FROM_ZERO = np.round(8 * noise(3, 8)) / 8 + np.float32(3000)

OPERATORS = {
    "a layer norm's statistics, far from zero": Case(
        "g (float[3,8] x) => (float[3,8] y, float[3,1] mean, float[3,1] inverse) { y, mean, inverse = LayerNormalization(x, scale) }",
        {"x": FAR_FROM_ZERO},
        {"scale": np.ones(8, np.float32)},
    ),
    "an upper triangle": Case(
        "g (int64[4,5] x, int64 k) => (int64[4,5] y) { y = Trilu(x, k) }",
        {"x": SQUARE, "k": np.array(2)},
        expected=[np.triu(SQUARE, 2)],
    ),
    "a query that sees no key": attention(", m", declared=", bool[b,1,4,6] m", m=SEES),
    "an infinite mask": attention(
        ", m", declared=", float[b,1,4,6] m", m=np.where(SEES, noise(3, 1, 4, 6), -np.inf).astype("f4")
    ),
    "a causal flag and a mask": attention(", m", "<is_causal=1>", ", bool[b,1,4,6] m", m=SEES),
    "a short mask": attention(", m", declared=", bool[b,1,4,5] m", opset=24, m=SEES[..., :5]),
    "padded keys": attention(', "", "", "", n', "<is_causal=1>", ", int64[b] n", 24, n=np.array([6, 2, 5])),
    "a batch-first LSTM": batch_first("LSTM", 4),
    "a batch-first RNN": batch_first("RNN", 1),
    "a maximum in ceil mode": pooling(
        "MaxPool<ceil_mode=1, kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1]>", 5, 6
    ),
    "an average in ceil mode": pooling(
        "AveragePool<ceil_mode=1, count_include_pad=1, kernel_shape=[3,3], strides=[3,3], pads=[1,1,1,1]>",
        5,
        6,
    ),
}
if "left_window_size" in onnx.defs.get_schema("Attention").attributes:
    OPERATORS["a window of no width"] = attention(
        attributes="<left_window_size=0, right_window_size=1>", opset=25
    )
if "mode" in onnx.defs.get_schema("SpaceToDepth").attributes:
    OPERATORS["space to depth by channel"] = by_evaluator(
        Case(
            'g (float[b,2,4,6] x) => (float[b,8,2,3] y) { y = SpaceToDepth<blocksize=2, mode="CRD">(x) }',
            {"x": noise(3, 2, 4, 6)},
            dims=BATCH,
            opset=onnx.defs.get_schema("SpaceToDepth").since_version,
        )
    )

GRUS = {
    "short, both ways": gru(3, ', direction="bidirectional"', batch=1),
    "batch first": batch_first("GRU", 3),
    "as PyTorch's": gru(None, ", linear_before_reset=1", ', "", first', first=noise(1, 3, 5)),
    "one row, backwards": gru(12, ', direction="reverse"', batch=1),
    "rows of several lengths": gru(None, ', direction="bidirectional"', ", lengths", lengths=LENGTHS),
}

TABLE = noise(10, 4)
# The second row has an index that is valid in 32 bits.
IDS = np.array([[1, -10], [2, 2**32 + 1], [9, -1]])
# ONNX does not say which of two writes to one place stays.
DISTINCT_IDS = np.array([[1, -10], [2, 2**32 + 1], [8, -1]])
ROWS = np.where(np.abs(IDS)[..., None] <= 10, TABLE[IDS % 10], NAN)
X = noise(3, 10)


def with_bad_rows(array, mark=NAN, rows=1):
    array = np.array(array)
    array[rows] = mark
    return array


def after_lookup(result, nodes, expected, **constants):
    text = f"g (int64[b,2] ids) => ({result} y) {{ e = Gather(table, ids)  {nodes} }}"
    return Case(text, {"ids": IDS}, {"table": TABLE, **constants}, [expected], BATCH)


def indexing(nodes, expected, indices=IDS, result="float[b,?]", **constants):
    text = f"g (float[b,10] x, int64[b,{indices.shape[1]}] i) => ({result} y) {{ {nodes} }}"
    return Case(text, {"x": X, "i": indices}, constants, [expected], BATCH)


def scattered():
    result = X.copy()
    np.put_along_axis(result, DISTINCT_IDS % 10, -X[:, :2], 1)
    return with_bad_rows(result)


def looping(ids, expected):
    text = """g (int64[3] ids) => (float[4] y) {
        y = Loop(three, yes, zeros) <body = body (int64 turn, bool go, float[4] total) => (bool on, float[4] more) {
            on = Identity(go)  id = Gather(ids, turn)  row = Gather(table, id)  more = Add(total, row) }> }"""
    return Case(
        text,
        {"ids": np.array(ids)},
        {"table": TABLE, "three": np.array(3), "yes": True, "zeros": np.zeros(4, "f4")},
        [expected],
    )


def positions(length, expected):
    text = """g (float[n,4] x) => (float[n,4] y) {
        shape = Shape(x)  n = Gather(shape, zero)  places = Range(zero, n, one)  p = Gather(table, places)  y = Add(x, p) }"""
    constants = {"table": TABLE, "zero": np.array(0), "one": np.array(1)}
    return Case(text, {"x": np.zeros((length, 4), "f4")}, constants, [expected], {"n": (1, 8, 16)})


BAD_INDICES = {
    "an embedding": after_lookup("float[b,2,4]", "y = MatMul(e, w)", ROWS @ noise(4, 4), w=noise(4, 4)),
    "behind a maximum": after_lookup(
        "float[b,2,4]", "y = Max(e, zero)", with_bad_rows(ROWS.clip(0)), zero=np.float32(0)
    ),
    "behind a pick": after_lookup(
        "float[b,4]", "y = Gather<axis=1>(e, first)", with_bad_rows(ROWS[:, 0]), first=np.array(0)
    ),
    "behind a pooler": after_lookup(
        "float[b,4]",
        "p = Gather<axis=1>(e, first)  g = Gemm(p, w, bias)  y = Tanh(g)",
        with_bad_rows(np.tanh(ROWS[:, 0] @ noise(4, 4) + noise(4))),
        first=np.array(0),
        w=noise(4, 4),
        bias=noise(4),
    ),
    "behind an argmax": after_lookup(
        "int64[b,2]", "y = ArgMax<axis=2, keepdims=0>(e)", with_bad_rows(ROWS.argmax(2), LEAST)
    ),
    "behind steps that come first": after_lookup(
        "float[b,4]",
        "t = Transpose<perm=[1,0,2]>(e)  y = ReduceMax<keepdims=0>(t, steps)",
        with_bad_rows(ROWS.max(1)),
        steps=np.array([0]),
    ),
    "rows that are mixed": after_lookup(
        "float[b,2,4]", "r = Relu(e)  y = Softmax<axis=0>(r)", np.full((3, 2, 4), NAN)
    ),
    "a table of integers": Case(
        "g (int32[b] i) => (int32[b] y) { y = Gather(table, i) }",
        {"i": np.int32([2, 3, -4])},
        {"table": np.int32([5, 6, 7])},
        [np.int32([7, -(2**31), -(2**31)])],
        BATCH,
    ),
    "elements": indexing(
        "y = GatherElements<axis=1>(x, i)", with_bad_rows(np.take_along_axis(X, IDS % 10, 1), rows=(1, 1))
    ),
    "tuples": indexing(
        "y = GatherND(x, i)", [X[0, 9], NAN, X[2, 0]], np.array([[0, 9], [3, 0], [-1, 0]]), "float[b]"
    ),
    "a scatter": indexing(
        "n = Neg(x)  u = Slice(n, start, end, axes)  y = ScatterElements<axis=1>(x, i, u)",
        scattered(),
        DISTINCT_IDS,
        start=np.array([0]),
        end=np.array([2]),
        axes=np.array([1]),
    ),
    "a scatter of rows": indexing(
        "n = Neg(x)  y = ScatterND(x, i, n)", np.full((3, 10), NAN), np.array([[0], [1 << 20], [1]])
    ),
    "positions past the table": positions(12, np.concatenate([TABLE, np.full((2, 4), NAN)])),
    "in a loop": looping([1, 10, 2], np.full(4, NAN)),
}
GOOD_INDICES = {
    "in a loop": looping([1, -1, 2], TABLE[[1, -1, 2]].sum(0)),
    "positions": positions(10, TABLE),
    "a scatter of rows": indexing(
        "n = Neg(x)  y = ScatterND(x, i, n)", -X[[0, 2, 1]], np.array([[0], [-1], [1]])
    ),
}

STAMPS = 1_790_000_000 + np.arange(4.0)
DOUBLES = {
    "constant work": Case(
        "g (float[4] x) => (float[4] y) { d = Sub(now, then)  f = Cast<to=1>(d)  y = Add(x, f) }",
        {"x": noise(4)},
        {"now": STAMPS + 30, "then": STAMPS},
        [noise(4) + 30],
    ),
    "work on a fixed size": Case(
        """g (float[b,4] x) => (float[b,4] y) { s = Shape(x)  n = Gather(s, one)  d = Cast<to=11>(n)
            late = Add(now, d)  gap = Sub(late, now)  f = Cast<to=1>(gap)  y = Mul(x, f) }""",
        {"x": noise(3, 4)},
        {"now": STAMPS, "one": np.array(1)},
        [noise(3, 4) * 4],
        BATCH,
    ),
    "up and back": Case(
        """g (float[b,4] x) => (float[4,b] y, double[b,4] wide) {
            wide = Cast<to=11>(x)  t = Transpose(wide)  y = Cast<to=1>(t) }""",
        {"x": noise(3, 4)},
        expected=[noise(3, 4).T, noise(3, 4)],
        dims=BATCH,
    ),
}
