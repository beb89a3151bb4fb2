"""The native core: weights, digests, errors, and the C and C++ SDK's files."""

from tensoracle.core import _native
from tensoracle.core._native import digest_file
from tensoracle.core.errors import (
    ArgumentError,
    BackendError,
    BuildError,
    BundleError,
    CacheMissError,
    CorruptCubinError,
    CorruptEngineError,
    CubinArchitectureError,
    CudaError,
    ExecutionError,
    FileError,
    IncompatibleEngineError,
    LoadError,
    LockTimeoutError,
    MissingCubinError,
    MissingFileError,
    MissingTensorError,
    NoGpuError,
    PluginBundleMismatchError,
    PluginError,
    SampleCheckError,
    SignatureError,
    StaleGraphError,
    StateError,
    TensoracleError,
    WeightsError,
)
from tensoracle.core.gpu import describe_gpu
from tensoracle.core.weights import Weights

__version__: str = _native.version()

__all__ = [
    "ArgumentError",
    "BackendError",
    "BuildError",
    "BundleError",
    "CacheMissError",
    "CorruptCubinError",
    "CorruptEngineError",
    "CubinArchitectureError",
    "CudaError",
    "ExecutionError",
    "FileError",
    "IncompatibleEngineError",
    "LoadError",
    "LockTimeoutError",
    "MissingCubinError",
    "MissingFileError",
    "MissingTensorError",
    "NoGpuError",
    "PluginBundleMismatchError",
    "PluginError",
    "SampleCheckError",
    "SignatureError",
    "StaleGraphError",
    "StateError",
    "TensoracleError",
    "Weights",
    "WeightsError",
    "describe_gpu",
    "digest_file",
]
