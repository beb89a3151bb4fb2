"""ONNX's reference evaluator, with the formulas of TensorRT's parser and the shortcuts that a GPU's compiler may take.

It computes in each tensor's own type, and so overflows where a 16-bit engine does.
"""

import functools
from unittest import mock

import numpy as np
import pytest
from onnx_models import onnx

from tensoracle.runtime import build_engine

convert = pytest.importorskip("tensoracle.convert.onnx", reason="tensoracle-convert[onnx] is not installed")
reference = pytest.importorskip("onnx.reference", reason="onnx is not installed")


def _coarse(values):
    """With an absolute error of 1e-7."""
    return np.round(values.astype(np.float64) * 2**22) / 2**22


def _log_softmax(x, axis=-1):
    shares = np.exp(x - x.max(axis, keepdims=True))
    return np.log(shares / shares.sum(axis, keepdims=True))


def _power(x, y):
    return x**y if y.size == 1 and y in (2, 3) else np.exp(y * np.log(x))


def _remainder(x, y, fmod):
    if x.dtype.kind == "f":
        return x - np.trunc(x / y) * y
    return np.fmod(x, y) if fmod else x % y


def _clip(x, low=None, high=None, **_):
    most = np.finfo(np.float32).max if x.dtype.kind == "f" else np.iinfo(x.dtype).max
    return np.fmin(np.fmax(x, -most if low is None else low), most if high is None else high)


def _reduction(function):
    def reduce(x, given=None, axes=None, keepdims=1, **_):
        axes = axes if given is None else given
        return function(x, axis=None if axes is None else tuple(axes), keepdims=bool(keepdims))

    return reduce


_FORMULAS = {
    "Log": lambda x: _coarse(np.log(x)),
    "Sin": lambda x: _coarse(np.sin(x)),
    "Tanh": lambda x: _coarse(np.tanh(x)),
    "Sinh": lambda x: (np.exp(x) - np.exp(-x)) / 2,
    "Asinh": lambda x: np.log(x + np.sqrt(x * x + 1)),
    "Acosh": lambda x: np.log(x + np.sqrt(x * x - 1)),
    "Atanh": lambda x: np.log((1 + x) / (1 - x)) / 2,
    "Softplus": lambda x: np.log(1 + np.exp(x)),
    "Mish": lambda x: x * np.tanh(np.log(1 + np.exp(x))),
    "Elu": lambda x, alpha: np.where(x > 0, x, alpha * (np.exp(x) - 1)),
    "LogSoftmax": _log_softmax,
    "ReduceLogSumExp": _reduction(lambda x, **settings: np.log(np.exp(x).sum(**settings))),
    "Pow": _power,
    "Mod": _remainder,
    "Relu": lambda x: np.fmax(x, 0),
    "Clip": _clip,
    "Max": lambda *operands: functools.reduce(np.fmax, operands),
    "Min": lambda *operands: functools.reduce(np.fmin, operands),
    "ReduceMax": _reduction(np.fmax.reduce),
    "ReduceMin": _reduction(np.fmin.reduce),
}


def _operator(name, formula):
    def run(self, *operands, **attributes):
        return (np.asarray(formula(*operands, **attributes)).astype(operands[0].dtype),)

    return type(name, (reference.op_run.OpRun,), {"op_domain": "", "_run": run})


def run_carelessly(model, inputs):
    evaluator = reference.ReferenceEvaluator(model, new_ops=[_operator(*own) for own in _FORMULAS.items()])
    with np.errstate(all="ignore"):
        return evaluator.run(None, inputs)


def built_graph(graph, **options):
    """The entry, and the ONNX model that TensorRT was given for it."""
    saved, save = [], convert.save_model

    def keeping(model, folder):
        saved.append(onnx.load(path := save(model, folder)))
        return path

    with mock.patch.object(convert, "save_model", keeping):
        return build_engine(graph, name="m", **options), saved[0]
