"""Every translation that replaces one of torch.onnx's or adds to them, and every stand-in."""

# Importing a file registers what it has.
from tensoracle.convert.onnx.export import functions, indexing, pooling, ramps, recurrent, resizing  # noqa: F401
from tensoracle.convert.onnx.export.translating import TRANSLATIONS

__all__ = ["TRANSLATIONS"]
