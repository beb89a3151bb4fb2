"""Every translation that replaces one of torch.onnx's or adds to them, and every stand-in."""

# Importing a file registers what it has.
from tensoracle.convert.onnx.export import (  # noqa: F401
    bags,
    functions,
    geometry,
    indexing,
    memory_formats,
    orders,
    pooling,
    ramps,
    recurrent,
    resizing,
    scans,
)
from tensoracle.convert.onnx.export.translating import TRANSLATIONS

__all__ = ["TRANSLATIONS"]
