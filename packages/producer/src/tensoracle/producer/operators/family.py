"""What the kernels that are declared in Python have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensoracle.core.operators import OperatorSpec
from tensoracle.producer.spec import KernelSpec

HALVES = ("fp16", "bf16")
# With sm90, every GPU that TensorRT-RTX builds for by default. The driver compiles the PTX for later ones.
PORTABLE = ("sm80", "sm120", "compute80")


@dataclass(frozen=True)
class Declared:
    """One overload of an operator."""

    operator: OperatorSpec
    variants: Sequence[KernelSpec]
    """Of its kernel."""


def heads_type(name: str, half: str) -> str:
    """For an operand of heads, as attention.py describes them. Its attributes are NAME_start, _step and _parts."""
    return f"{half}[batch, *{name}_rows, {name}_columns]"


def tokens_of(name: str) -> str:
    return f"({name}_rows // {name}_parts)"


def heads_signature(name: str, half: str) -> dict[str, str]:
    """The parameters of OPERAND in heads.cuh."""
    return {name: f"*{half}"} | {f"{name}_{own}": "i64" for own in ("start", "token", "head", "batch")}


def heads_arguments(*names: str) -> dict[str, str]:
    steps = {
        "token": "{0}_columns",
        "head": "{0}_step + min({0}_parts - 1, 1) * ({1} * {0}_columns - {0}_step)",
        "batch": "{0}_rows * {0}_columns",
    }
    return {
        f"{name}_{axis}": own.format(name, tokens_of(name)) for name in names for axis, own in steps.items()
    }


def in_pieces(signature: Mapping[str, str], *sizes: str) -> dict[str, int]:
    """The rules of a kernel that copies 16 bytes at a time: for its pointers, its operands' steps and `sizes`."""
    steps = [name for name in signature if name in sizes or name.endswith(("_start", "_token", "_head"))]
    return {name: 16 for name, kind in signature.items() if kind[1:] in HALVES} | dict.fromkeys(steps, 8)


def one_or(size: str, whole: str) -> list[str]:
    """The requirement for an axis that may be broadcast."""
    return [size, f"1 + min(max({size} - 1, 1 - {size}), 1) * ({whole} - 1)"]
