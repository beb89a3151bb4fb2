"""What the kernels that are declared in Python have in common."""

from collections.abc import Sequence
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
