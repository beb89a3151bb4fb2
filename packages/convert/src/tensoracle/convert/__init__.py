"""Convert PyTorch checkpoints to safetensors, without torch and without running anything that they name."""

from tensoracle.convert.conversion import (
    Contents,
    Conversion,
    TensorInfo,
    inspect_checkpoint,
    pth_to_safetensors,
)
from tensoracle.convert.errors import CheckpointError
from tensoracle.convert.flatten import LeftOut

__all__ = [
    "CheckpointError",
    "Contents",
    "Conversion",
    "LeftOut",
    "TensorInfo",
    "inspect_checkpoint",
    "pth_to_safetensors",
]
