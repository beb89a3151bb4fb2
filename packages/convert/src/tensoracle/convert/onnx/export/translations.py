"""Every translation that replaces one of torch.onnx's, or adds to them."""

# Importing a file registers its translations.
from tensoracle.convert.onnx.export import functions, indexing  # noqa: F401
from tensoracle.convert.onnx.export.translating import TRANSLATIONS

__all__ = ["TRANSLATIONS"]
