"""Verify cubin bundles, and load and launch their kernels. No compiler is involved."""

from tensoracle.bundle.bundle import Bundle, inspect_bundle, load_bundle
from tensoracle.bundle.wheel import inspect_wheel, load_wheel
from tensoracle.core import (
    BundleError,
    CorruptCubinError,
    CubinArchitectureError,
    MissingCubinError,
    PluginBundleMismatchError,
)
from tensoracle.core._native import Kernel

__all__ = [
    "Bundle",
    "BundleError",
    "CorruptCubinError",
    "CubinArchitectureError",
    "Kernel",
    "MissingCubinError",
    "PluginBundleMismatchError",
    "inspect_bundle",
    "inspect_wheel",
    "load_bundle",
    "load_wheel",
]
