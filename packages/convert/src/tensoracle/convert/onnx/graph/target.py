"""The TensorRT and the GPU that a model is being rewritten for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# The passes have been timed with TensorRT-RTX on this compute capability: an H100 and an H200.
_MEASURED_CAPABILITY = 90


@dataclass(frozen=True)
class Target:
    """It decides only how fast an engine is. Whatever it holds, the engine runs on every GPU that its key allows."""

    is_rtx: bool = True
    version: tuple[int, ...] = ()
    capability: int | None = None
    """That of the GPU that the engine is built for, such as 90. None if it may be any."""
    may_launch: bool = False
    """Whether the engine may be a program, with tensoracle's own kernels between its plans."""
    usual: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The `opt` shape of each input that varies. Of several profiles, it is the largest's."""
    least: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Likewise the smallest's. All profiles share one graph, so a pass must not slow that one down."""

    @property
    def is_measured(self) -> bool:
        return self.is_rtx and self.capability == _MEASURED_CAPABILITY


RTX = Target()
