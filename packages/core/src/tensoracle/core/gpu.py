"""The GPUs of this machine."""

import json
from typing import Any

from tensoracle.core import _native


def describe_gpu(device: int | None = None) -> dict[str, Any]:
    """The `device` ordinal, GPU `count`, CUDA `driver` version and `kind` of a GPU; by default the current one.

    Raises NoGpuError where there is no driver or no GPU.
    """
    description: dict[str, Any] = json.loads(_native.gpu_describe(-1 if device is None else device))
    return description


class DeviceScope:
    """Keeps a device's primary context current on this thread, and then restores the one before it."""

    def __init__(self, device: int) -> None:
        self._device = device

    def __enter__(self) -> None:
        _native.gpu_push(self._device)

    def __exit__(self, *exception: object) -> None:
        _native.gpu_pop()
