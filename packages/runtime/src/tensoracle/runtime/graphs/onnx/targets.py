"""What the converter is told of the backend and the GPU, so that it can choose a model's default form.

None of it enters the key: an entry that was built with no GPU is a hit on one. The entry's notes have it.
"""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Self

from tensoracle.core import NoGpuError, describe_gpu
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.declaring.options import EngineOptions, Profile

if TYPE_CHECKING:
    from tensoracle.convert.onnx import Target

# With one of these, the caller needs the entry to be one plan.
_NEED_ONE_PLAN = ("version_compatible", "exclude_lean_runtime")
# The producer compiles with CUDA 13, whose cubins an older driver does not load.
_LEAST_DRIVER = 13000


def _gpu(options: EngineOptions) -> Mapping[str, Any] | None:
    try:
        return describe_gpu(options.get("device"))
    except NoGpuError:
        return None


@dataclass(frozen=True)
class Machine:
    """By default, what suits any machine."""

    capability: int | None = None
    may_launch: bool = False

    @classmethod
    def at_hand(cls, options: EngineOptions, *, has_live_weights: bool) -> Self:
        # A refit needs the same network on every machine.
        if options.get("refittable"):
            return cls()
        if listed := options.get("compute_capabilities"):
            return cls(min(listed))
        if (gpu := _gpu(options)) is None:
            return cls()
        needs_one_plan = has_live_weights or any(map(options.get, _NEED_ONE_PLAN))
        has_kernels = (
            gpu["driver"] >= _LEAST_DRIVER and importlib.util.find_spec("tensoracle.producer") is not None
        )
        return cls(gpu["kind"]["compute_capability"], has_kernels and not needs_one_plan)

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any]) -> Self:
        return cls(**notes.get("machine", {}))

    def notes(self) -> dict[str, object]:
        return {"machine": asdict(self)}


def target_of(machine: Machine | None = None, profiles: Sequence[Profile] = ()) -> "Target":
    """For the active backend."""
    from tensoracle.convert.onnx import Target

    backend, machine = active_backend(), machine or Machine()
    shapes = [{name: bounds.opt for name, bounds in profile.items()} for profile in profiles]
    shapes.sort(key=lambda own: sum(map(math.prod, own.values())))
    return Target(
        backend.is_rtx,
        tuple(map(int, backend.version.split(".")[:2])),
        machine.capability,
        machine.may_launch,
        usual=shapes[-1] if shapes else {},
        least=shapes[0] if shapes else {},
    )
