"""Every error that tensoracle raises. One whose argument is at fault is also a ValueError."""

import contextlib
import os
from collections.abc import Iterator


class TensoracleError(Exception):
    """The base of all of them. `kind` is a stable word for the cause, such as "truncated", or ""."""

    def __init__(self, message: str, *, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


class ArgumentError(TensoracleError, ValueError):
    """An argument has the wrong type, shape or value."""


class FileError(TensoracleError, OSError):
    """A file could not be read or written."""


class MissingFileError(FileError, FileNotFoundError, ValueError):
    """A path names nothing."""


class WeightsError(TensoracleError, ValueError):
    """A weights file is not valid safetensors, or it changed during a build."""


class MissingTensorError(WeightsError, KeyError):
    """The weights have no tensor of that name."""

    def __str__(self) -> str:
        # KeyError would print the message's repr.
        return str(self.args[0])


class CorruptEngineError(TensoracleError, ValueError):
    """An engine file is damaged, or is not an engine file."""


class IncompatibleEngineError(TensoracleError):
    """An engine is for another GPU, platform, TensorRT version or file format."""


class SignatureError(TensoracleError, ValueError):
    """An engine's inputs and outputs are not the declared ones, or are of a kind that cannot be run."""


class BuildError(TensoracleError):
    """TensorRT could not build the network."""


class RefitError(TensoracleError):
    """An engine cannot be given these weights, and needs a build."""


class LoadError(TensoracleError):
    """TensorRT refused an intact engine."""


class ExecutionError(TensoracleError):
    """TensorRT could not run an engine."""


class BackendError(TensoracleError):
    """No TensorRT is installed, or the one in use cannot do what was asked."""


class CacheMissError(TensoracleError):
    """The cache has no such entry, and building one is not allowed or not possible."""


class LockTimeoutError(TensoracleError, TimeoutError):
    """Another process was still building the engine when the time ran out."""


class StaleGraphError(TensoracleError):
    """The graph function no longer defines the network that its cached engine was built from."""


class SampleCheckError(TensoracleError):
    """An engine gave wrong answers for the samples stored with it."""


class CudaError(TensoracleError):
    """A call to the CUDA driver failed."""


class NoGpuError(CudaError):
    """There is no NVIDIA driver, or it sees no GPU."""


class StateError(TensoracleError, RuntimeError):
    """An object was used after it was closed, after a fork, or out of order."""


class PluginError(TensoracleError):
    """A plugin library cannot be used."""


class BundleError(TensoracleError, ValueError):
    """A cubin bundle is not what its manifest says."""


class MissingCubinError(BundleError):
    """A cubin that the manifest lists is not there."""


class CorruptCubinError(BundleError):
    """A cubin's bytes are not the ones that the manifest lists."""


class CubinArchitectureError(BundleError):
    """A cubin is for another GPU architecture."""


class PluginBundleMismatchError(BundleError):
    """A plugin library does not embed exactly the bundle's cubins."""


# The statuses of tensoracle/c/base.h.
_BY_STATUS: dict[int, type[TensoracleError]] = {
    1: ArgumentError,
    2: MissingFileError,
    3: FileError,
    7: WeightsError,
    8: MissingTensorError,
    9: CorruptEngineError,
    10: IncompatibleEngineError,
    11: BuildError,
    12: CacheMissError,
    13: LockTimeoutError,
    14: StaleGraphError,
    15: CudaError,
    16: NoGpuError,
    17: StateError,
    18: PluginError,
    19: SampleCheckError,
    20: BundleError,
    21: MissingCubinError,
    22: CorruptCubinError,
    23: CubinArchitectureError,
    24: PluginBundleMismatchError,
    25: ExecutionError,
    26: BackendError,
    27: SignatureError,
    28: LoadError,
}
_OUT_OF_MEMORY = 4


def from_status(status: int, message: str, kind: str) -> Exception:
    """The exception for a failure of the C library."""
    if status == _OUT_OF_MEMORY:
        return MemoryError(message)
    return _BY_STATUS.get(status, TensoracleError)(message, kind=kind)


@contextlib.contextmanager
def file_errors(operation: str, path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns the system's errors into a FileError that names the operation, the path and the cause."""
    try:
        yield
    except TensoracleError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"cannot {operation} {os.fspath(path)!r}: {error.strerror or error}") from error
