"""Calling an operator from a graph function."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensoracle.core import ArgumentError, BuildError
from tensoracle.runtime.backend.constants import constant, tensorrt_dtype
from tensoracle.runtime.backend.library import trt
from tensoracle.runtime.backend.programs.calls import (
    OperatorCall,
    bind_call,
    named_identities,
    required_calls,
)

if TYPE_CHECKING:
    from tensoracle.core.operators import Result, Size

_ELEMENTWISE = {"+": "SUM", "-": "SUB", "*": "PROD", "//": "FLOOR_DIV", "min": "MIN", "max": "MAX"}


class _StandIns:
    def __init__(self, network: Any, operands: Sequence[Any]) -> None:
        self._network, self._operands = network, operands

    def _tensor(self, value: Any) -> Any:
        return constant(self._network, [value], np.int64) if isinstance(value, int) else value

    def _size(self, size: "Size") -> Any:
        shape = self._network.add_shape(self._operands[size.operand]).get_output(0)
        return self._network.add_slice(shape, (size.axis,), (1,), (1,)).get_output(0)

    def _combine(self, sign: str, left: Any, right: Any) -> Any:
        combine = self._combine
        if sign == "%":
            return combine("-", left, combine("*", combine("//", left, right), right))
        if sign == "cdiv":
            return combine("-", 0, combine("//", combine("-", 0, left), right))
        operation = getattr(trt.ElementWiseOperation, _ELEMENTWISE[sign])
        return self._network.add_elementwise(self._tensor(left), self._tensor(right), operation).get_output(0)

    def make(self, result: "Result") -> Any:
        from tensoracle.core.operators import evaluate

        network, rank = self._network, len(result.shape)
        zeros = constant(network, np.zeros((1,) * rank, np.float32))
        if rank:
            sizes = [self._tensor(evaluate(size, self._size, self._combine)) for size in result.shape]
            spread = network.add_slice(zeros, (0,) * rank, (1,) * rank, (0,) * rank)
            spread.set_input(2, network.add_concatenation(sizes).get_output(0))
            zeros = spread.get_output(0)
        return network.add_cast(zeros, tensorrt_dtype(result.dtype)).get_output(0)


def _as_tensor(network: Any, value: Any, what: str) -> Any:
    if isinstance(value, trt.ITensor):
        return value
    if isinstance(value, np.ndarray):
        return constant(network, value)
    hint = "call its get_output(0)" if isinstance(value, trt.ILayer) else "give a tensor or a NumPy array"
    raise ArgumentError(f"{what} is a {type(value).__name__}; {hint}")


def add_operator(network: Any, name: str, /, *inputs: Any, **named: Any) -> Any:
    """Calls an operator of one of the bundles in `kernels=`, and returns its output, or a tuple of several.

    Inputs are tensors of `network`, or NumPy arrays, which become constants. Give them in their declared order or by
    name. The other keywords are the operator's attributes. The engine is then a program: it launches the kernel
    between two TensorRT plans.

    Raises BuildError for an unknown operator, a wrong type or shape, and a missing or unknown attribute.
    """
    calls = required_calls(network)
    if not isinstance(name, str) or not (overloads := calls.kernels.find(name)):
        raise calls.kernels.missing(str(name))
    label, declared = f"operator {name!r}", list(overloads[0].spec.inputs)
    given = dict(zip(declared, inputs, strict=False))
    if len(inputs) > len(declared) or given.keys() & named.keys():
        raise BuildError(f"{label}: give each of its inputs once: {', '.join(declared)}", kind="operator")
    given |= {key: named.pop(key) for key in declared if key in named}
    if missing := [key for key in declared if key not in given]:
        raise BuildError(f"{label}: it needs the input {missing[0]!r}, which is not given", kind="operator")

    tensors = [_as_tensor(network, given[key], f"the input {key!r} of {label}") for key in declared]
    attributes = {
        key: value.item() if isinstance(value, np.generic) else value for key, value in named.items()
    }
    overload, bound = bind_call(calls.kernels, name, tensors, attributes, label)
    title, stand_ins = calls.title(name), _StandIns(network, tensors)
    # The debugger takes the layers' order for one in which they can run.
    operands = named_identities(network, title, dict(zip(bound.spec.inputs, tensors, strict=True)))
    results = named_identities(
        network, title, {key: stand_ins.make(bound.results[key]) for key in bound.spec.outputs}
    )
    calls.made.append(OperatorCall(title, overload, bound, operands, results))
    return results[0] if len(results) == 1 else tuple(results)
