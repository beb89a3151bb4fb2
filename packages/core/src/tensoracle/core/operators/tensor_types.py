"""The type of an operator's input or output, such as `fp16[*rows, columns]`."""

import re
from dataclasses import dataclass

from tensoracle.core.errors import ArgumentError
from tensoracle.core.operators.formulas import Formula, parse_formula

# A kernel's names for the types that TensorRT has, and NumPy's.
ELEMENT_TYPES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "i64": "int64",
    "i32": "int32",
    "i8": "int8",
    "u8": "uint8",
    "bool": "bool",
    "fp8e4m3": "float8_e4m3fn",
}
MOST_AXES = 8
_TYPE = re.compile(r"\s*(\w+)\s*\[(.*)\]\s*", re.S)
_STAR = re.compile(r"\*\s*([A-Za-z_]\w*)")


@dataclass(frozen=True)
class TensorType:
    dtype: str
    """NumPy's name."""
    axes: tuple[Formula | str, ...]
    """A string is the name of any number of axes, which is written `*name`."""
    text: str


def _split(axes: str) -> list[str]:
    commas = [
        at
        for at, letter in enumerate(axes)
        if letter == "," and axes.count("(", 0, at) == axes.count(")", 0, at)
    ]
    parts = [
        axes[start + 1 : end].strip() for start, end in zip([-1, *commas], [*commas, len(axes)], strict=True)
    ]
    return parts if parts[-1] else parts[:-1]


def parse_tensor_type(text: object, what: str) -> TensorType:
    """Raises ArgumentError, which calls it `what`."""
    match = _TYPE.fullmatch(text) if isinstance(text, str) else None
    if match is None:
        raise ArgumentError(
            f'{what} is {text!r}; expected a type and its axes, such as "fp32[rows, columns]"'
        )
    dtype = ELEMENT_TYPES.get(match[1], match[1])
    if dtype not in ELEMENT_TYPES.values():
        raise ArgumentError(f"{what} has the type {match[1]!r}; use one of {', '.join(ELEMENT_TYPES)}")
    axes = tuple(
        star[1] if (star := _STAR.fullmatch(axis)) else parse_formula(axis, f"an axis of {what}")
        for axis in _split(match[2])
    )
    if len(axes) > MOST_AXES or sum(isinstance(axis, str) for axis in axes) > 1:
        raise ArgumentError(
            f"{what} is {text!r}; it may have {MOST_AXES} axes, of which one may start with *"
        )
    return TensorType(dtype, axes, match[0].strip())
