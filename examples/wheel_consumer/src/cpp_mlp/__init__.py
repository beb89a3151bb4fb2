"""A multilayer perceptron that is defined and run in C++."""

# The core comes first: it loads libtensoracle, wherever that is installed.
import tensoracle.core  # noqa: F401

# isort: split
from cpp_mlp._native import Entry, Model, build

__all__ = ["Entry", "Model", "build"]
