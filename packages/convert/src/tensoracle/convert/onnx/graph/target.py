"""The TensorRT that a model is being rewritten for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    is_rtx: bool = True
    version: tuple[int, ...] = ()


RTX = Target()
