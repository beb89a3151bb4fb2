"""Operators: kernels that a graph can call. The producer, the converter and the runtime share these rules."""

from tensoracle.core.operators.binding import (
    Attributes,
    BoundOperator,
    Operand,
    Result,
    bind,
    choose_overload,
)
from tensoracle.core.operators.formulas import Formula, Size, evaluate
from tensoracle.core.operators.spec import OperatorSpec

OWN_DOMAIN = "tensoracle"
"""That of the operators which come with the producer."""

__all__ = [
    "OWN_DOMAIN",
    "Attributes",
    "BoundOperator",
    "Formula",
    "Operand",
    "OperatorSpec",
    "Result",
    "Size",
    "bind",
    "choose_overload",
    "evaluate",
]
