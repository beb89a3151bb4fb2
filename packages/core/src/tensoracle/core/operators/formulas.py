"""Integer formulas, such as `cdiv(rows * columns, 256)`, in the postfix order that an engine's program stores."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from tensoracle.core.errors import ArgumentError

_Value = TypeVar("_Value")


class Size(NamedTuple):
    """One axis of one of an operator's inputs, whose size is known only when the engine runs."""

    operand: int
    axis: int


Formula = tuple[int | str | Size, ...]
"""A string is an operation on the two values before it, or else a name."""

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "cdiv": lambda left, right: -(-left // right),
    "min": min,
    "max": max,
}
_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%"}
_MOST_TERMS = 64
_GRAMMAR = "a formula has integers, names, + - * // %, brackets, cdiv(a, b), min(a, b) and max(a, b)"


def _terms(node: ast.expr) -> Formula:
    match node:
        case ast.Constant(value=int(number)) if not isinstance(number, bool) and number < 1 << 63:
            return (number,)
        case ast.Name(id=name) if name not in _OPERATIONS:
            return (name,)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return (0, *_terms(operand), "-")
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _SIGNS:
            return (*_terms(left), *_terms(right), _SIGNS[type(sign)])
        case ast.Call(func=ast.Name(id=name), args=[left, right], keywords=[]) if name in _OPERATIONS:
            return (*_terms(left), *_terms(right), name)
        case ast.BinOp(op=ast.Div()):
            raise ArgumentError("it has /; write a // b to round down, or cdiv(a, b) to round up")
    raise ArgumentError(f"it has {ast.unparse(node)!r}; {_GRAMMAR}")


def parse_formula(text: object, what: str) -> Formula:
    """`text` may be an integer too. Raises ArgumentError, which calls it `what`."""
    try:
        if not isinstance(text, str | int):
            raise ArgumentError("expected an integer, or a formula in a string")
        terms = _terms(ast.parse(str(text).strip(), mode="eval").body)
        if len(terms) > _MOST_TERMS:
            raise ArgumentError(f"it has more than {_MOST_TERMS} terms")
    except ArgumentError as error:
        raise ArgumentError(f"{what} is {text!r}: {error}") from None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ArgumentError(f"{what} is {text!r}, which is no formula; {_GRAMMAR}") from None
    return terms


def names_in(formula: Formula) -> list[str]:
    return [term for term in formula if isinstance(term, str) and term not in _OPERATIONS]


def evaluate(
    formula: Formula,
    leaf: Callable[[Size], int | _Value],
    combine: Callable[[str, int | _Value, int | _Value], _Value],
) -> int | _Value:
    """Of a formula with no names. `combine` is called unless both sides are integers. Raises ZeroDivisionError."""
    stack: list[int | _Value] = []
    for term in formula:
        if not isinstance(term, str):
            stack.append(leaf(term) if isinstance(term, Size) else term)
            continue
        right, left = stack.pop(), stack.pop()
        if isinstance(left, int) and isinstance(right, int):
            stack.append(_OPERATIONS[term](left, right))
        else:
            stack.append(combine(term, left, right))
    return stack[0]


def substitute(formula: Formula, known: Mapping[str, Formula]) -> Formula:
    """With its names replaced, and what is then constant worked out. Raises ZeroDivisionError."""

    def terms(value: int | Formula) -> Formula:
        return (value,) if isinstance(value, int) else value

    def leaf(size: Size) -> Formula:
        return (size,)

    names = names_in(formula)
    replaced = tuple(one for term in formula for one in (known[str(term)] if term in names else (term,)))
    return terms(evaluate(replaced, leaf, lambda sign, left, right: (*terms(left), *terms(right), sign)))


def fixed(formula: Formula) -> int | None:
    """Its value, if that depends on no size."""
    return formula[0] if len(formula) == 1 and isinstance(formula[0], int) else None
