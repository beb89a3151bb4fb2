"""Operators whose plain formulas fail for some values, run carelessly and compared with NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest
from careless_evaluator import built_graph, convert, run_carelessly
from onnx_models import onnx, weights, written

from tensoracle.convert.onnx.repairs.stable_functions import stabilise_functions
from tensoracle.runtime import from_onnx

SIZES = [0, 1e-20, 1e-8, 3e-4, 0.05, 0.11, 0.5, 1, 1.0001, 3, 12, 40, 89, 120, 1e4, 1e25, np.inf, np.nan]
X = np.array([SIZES, np.negative(SIZES)], np.float32).T
ROWS = np.array([[0, 200], [-300, -301], [500, 500], [-np.inf, 2], [1e-3, 0]], np.float32)


def softplus(x):
    return np.logaddexp(x, 0)


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(x))


def log_sum_exp(x):
    return np.logaddexp.reduce(x, axis=1, keepdims=True)


def nan_first(x):
    return np.flip(np.sort(x.reshape(1, -1)), 1)[:, :5]


# The graph's body, the first operator set that takes it, its input and the oracle.
CASES = {
    "LogSoftmax": ("y = LogSoftmax<axis=1>(x)", 9, ROWS, lambda x: x - log_sum_exp(x)),
    "ReduceLogSumExp": ("y = ReduceLogSumExp(x, second)", 18, ROWS, log_sum_exp),
    "Softplus": ("y = Softplus(x)", 9, X, softplus),
    "Mish": ("y = Mish(x)", 18, X, lambda x: x * np.tanh(softplus(x))),
    "Elu": ("y = Elu<alpha=2.0>(x)", 9, X, lambda x: elu(x, 2)),
    "Selu": ("y = Selu<alpha=2.0, gamma=3.0>(x)", 9, X, lambda x: 3 * elu(x, 2)),
    "Celu": ("y = Celu<alpha=2.0>(x)", 12, X, lambda x: 2 * elu(x / 2, 1)),
    "Sinh": ("y = Sinh(x)", 9, X, np.sinh),
    "Cosh": ("y = Cosh(x)", 9, X, np.cosh),
    "Asinh": ("y = Asinh(x)", 9, X, np.arcsinh),
    "Acosh": ("y = Acosh(x)", 9, X, np.arccosh),
    "Atanh": ("y = Atanh(x)", 9, X, np.arctanh),
    "Tanh": ("y = Tanh(x)", 9, X, np.tanh),
    "Sin": ("y = Sin(x)", 9, X, np.sin),
    "Pow of 1": ("one = Constant<value=float one {1}>()  y = Pow(x, one)", 11, X, lambda x: x),
    "Pow": ("y = Pow(x, powers)", 11, X, lambda x: x ** np.array([0, -3])),
    "Mod": ("y = Mod<fmod=1>(x, tenth)", 11, X, lambda x: np.fmod(x, np.float32(0.1))),
    "Relu": ("y = Relu(x)", 9, X, lambda x: np.maximum(x, 0)),
    "Clip": ("y = Clip(x, tenth)", 11, X, lambda x: np.maximum(x, np.float32(0.1))),
    "Min": ("y = Min(tenth, x)", 9, X, lambda x: np.minimum(x, np.float32(0.1))),
    "ReduceMin": ("y = ReduceMin(x)", 9, X, lambda x: x.min(keepdims=True)),
    "TopK": ("f = Flatten<axis=0>(x)  y, i = TopK(f, five)", 11, X, nan_first),
}
CONSTANTS = {"second": [1], "five": [5], "powers": np.float32([0, -3]), "tenth": np.float32(0.1)}


def model_of(tmp_path, body, shape, opset, dtype="float", result="?,?"):
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    text = f"{header} g ({dtype}{list(shape)} x) => ({dtype}[{result}] y) {{ {body} }}"
    return written(
        tmp_path / "m.onnx", text, **{name: own for name, own in CONSTANTS.items() if name in body}
    )


def assert_right(path, x, oracle, relative=2e-5, absolute=1e-37):
    model = built_graph(from_onnx(path, dtype="float32" if x.dtype == np.float32 else x.dtype))[1]
    onnx.checker.check_model(model, full_check=True)
    (found,) = run_carelessly(model, {"x": x})
    with np.errstate(all="ignore"):
        expected = oracle(x.astype(np.float64)).astype(x.dtype)
    assert found.dtype == x.dtype
    np.testing.assert_allclose(found.astype(np.float64), expected.astype(np.float64), relative, absolute)


@pytest.mark.parametrize("newest", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_an_operator_is_right_for_every_size_of_value(tmp_path, name, newest):
    body, opset, x, oracle = CASES[name]
    assert_right(model_of(tmp_path, body, x.shape, 22 if newest else opset), x, oracle)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "name", ["LogSoftmax", "ReduceLogSumExp", "Softplus", "Elu", "Asinh", "Relu", "ReduceMin"]
)
def test_it_is_right_in_a_16_bit_model(tmp_path, name, dtype):
    body, _, x, oracle = CASES[name]
    path = model_of(tmp_path, body, x.shape, 22, np.dtype(dtype).name)
    with np.errstate(over="ignore"):
        assert_right(path, x.astype(dtype), oracle, relative=1e-2, absolute=1e-7)


def test_an_old_log_softmax_takes_the_later_axes_together(tmp_path):
    x = 100 * weights(2, 3, 4, scale=1)
    path = model_of(tmp_path, "y = LogSoftmax(x)", x.shape, 11, result="2,3,4")
    assert_right(path, x, lambda x: x - log_sum_exp(x.reshape(2, 12))[..., None], absolute=1e-6)


def test_an_old_reduction_keeps_its_attributes(tmp_path):
    path = model_of(tmp_path, "y = ReduceLogSumExp<axes=[1], keepdims=0>(x)", ROWS.shape, 11, result="?")
    assert_right(path, ROWS, lambda x: log_sum_exp(x)[:, 0])


def test_a_subgraph_is_covered(tmp_path):
    body = """m = ReduceMin<keepdims=0>(x)  c = Less(m, tenth)
    y = If(c) <then_branch = t () => (float[5,2] p) { p = LogSoftmax(x) }, else_branch = e () => (float[5,2] q) { q = Neg(x) }>"""
    assert_right(model_of(tmp_path, body, ROWS.shape, 18), ROWS, lambda x: x - log_sum_exp(x))


def test_a_remainder_is_exact_for_any_two_floats(tmp_path):
    bits = np.random.default_rng(0).integers(1 << 23, 255 << 23, (2, 4096), np.int32)
    x = bits.view(np.float32) * np.float32([[-1], [1]])
    path = model_of(tmp_path, "a, b = Split(x)  y = Mod<fmod=1>(a, b)", x.shape, 13)
    assert_right(path, x, lambda x: np.fmod(x[:1], x[1:]), relative=0)


def test_a_power_of_integers_keeps_every_digit(tmp_path):
    x = np.array([[3, -7, -1, 0, 2**31 + 1], [39, 21, 1001, 0, 2]])
    path = model_of(tmp_path, "a, b = Split(x)  y = Pow(a, b)", x.shape, 13, "int64")
    model = built_graph(from_onnx(path, dtype="float32"))[1]
    assert run_carelessly(model, {"x": x})[0].tolist() == [[int(a) ** int(b) for a, b in x.T]]


@pytest.mark.parametrize(
    "body",
    [
        "m = Gemm<transB=1>(x, x)  a = Add(m, tenth)  y = Relu(a)",
        "t = Tanh(x)  a = Add(t, tenth)  y = Mul(x, a)",
        "s = Sin(x)  c = Cos(x)  y = Mul(s, c)",
        "s = Shape(x)  f = Cast<to=1>(s)  m = Mod<fmod=1>(f, tenth)  y = Mul(x, m)",
    ],
)
def test_what_tensorrt_fuses_or_computes_on_the_host_is_left_alone(tmp_path, body):
    model = convert.load_model(model_of(tmp_path, body, X.shape, 18))
    convert.coarsest_type(model)
    assert not stabilise_functions(model)
