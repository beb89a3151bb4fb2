"""Convert PyTorch checkpoints to safetensors, without torch and without running anything that they name."""

from tensoracle.convert.checkpoints.conversion import (
    Contents,
    Conversion,
    TensorInfo,
    inspect_checkpoint,
    pth_to_safetensors,
)
from tensoracle.convert.checkpoints.errors import CheckpointError
from tensoracle.convert.checkpoints.flatten import LeftOut

__all__ = [
    "CheckpointError",
    "Contents",
    "Conversion",
    "LeftOut",
    "TensorInfo",
    "inspect_checkpoint",
    "pth_to_safetensors",
]
