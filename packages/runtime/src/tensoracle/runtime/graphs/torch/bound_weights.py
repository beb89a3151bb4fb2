"""Where an engine reads its live weights."""

from collections.abc import Mapping

import torch

from tensoracle.core import ArgumentError
from tensoracle.runtime.backend.live_inputs import LIVE_PREFIX, LiveInputs
from tensoracle.runtime.graphs.torch.adapters import SCALE

_ALIGNMENT = 256


def _is_scale(name: str) -> bool:
    return name.rpartition(".")[2] == SCALE


def _is_read_in_place(name: str, tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.data_ptr() % _ALIGNMENT and not _is_scale(name)


def engine_device(index: int | None) -> torch.device:
    return torch.device("cuda", index)


def can_be_live(device: torch.device) -> bool:
    return bool(device == engine_device(device.index))


def misplaced(live: Mapping[str, torch.Tensor], device: torch.device) -> str | None:
    """Why an engine on `device` cannot read these, if it cannot."""
    for name, tensor in live.items():
        if tensor.device != device:
            return f"its live weight {name!r} is on {tensor.device}, and the engine on {device}"
    return None


class BoundWeights:
    """TensorRT reads dense, aligned memory. Any other weight, such as one in channels_last, is copied for each call."""

    def __init__(self, live: Mapping[str, torch.Tensor], gpu: int) -> None:
        """Raises ArgumentError."""
        device = engine_device(gpu)
        if why := misplaced(live, device):
            raise ArgumentError(
                f"live_weights needs the module on the engine's GPU, but {why}", kind="not_on_gpu"
            )
        self.device = device
        with torch.inference_mode(False):
            self.tensors = {
                name: tensor.detach()
                if _is_read_in_place(name, tensor)
                else torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                for name, tensor in live.items()
            }
        """What the engine reads. They keep the memory alive, even if the module lets go of it."""
        self._copied = [name for name, tensor in live.items() if not _is_read_in_place(name, tensor)]
        self.follow(live)
        addresses = {LIVE_PREFIX + name: tensor.data_ptr() for name, tensor in self.tensors.items()}
        self.inputs = LiveInputs(addresses, self.tensors)

    def follow(self, live: Mapping[str, torch.Tensor]) -> bool:
        """Takes the module's tensors as they are now. False if they have moved, which needs another load."""
        copied = set(self._copied)
        for name, own in self.tensors.items():
            if name not in copied and (
                live[name].data_ptr() != own.data_ptr() or not live[name].is_contiguous()
            ):
                return False
        self.source = live
        self._copy(self._copied)
        self._changing = [name for name in self._copied if not _is_scale(name)]
        if self.device.type == "cuda":
            # The checks run on streams of their own.
            torch.cuda.current_stream(self.device).synchronize()
        return True

    def refresh(self) -> None:
        """Call it before each run, on the run's stream."""
        self._copy(self._changing)

    def _copy(self, names: list[str]) -> None:
        if names:
            with torch.no_grad():
                torch._foreach_copy_(
                    [self.tensors[name] for name in names], [self.source[name] for name in names]
                )
