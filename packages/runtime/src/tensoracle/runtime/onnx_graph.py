"""An ONNX model as a graph function."""

import resource
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from tensoracle.core import ArgumentError
from tensoracle.core.weights import PathLike, path_list
from tensoracle.runtime.backend.onnx_parser import parse_model
from tensoracle.runtime.onnx_files import OnnxError, map_model, model_files

_SPARE_DESCRIPTORS = 512


@dataclass(frozen=True)
class OnnxGraph:
    """A graph function, from `from_onnx`. Every open takes the present content of `graph_files` into the identity."""

    graph_files: tuple[Path, ...]
    """The model, then its external data."""
    # Change it if the same files could come to give another network.
    graph_version: ClassVar[str] = "onnx-1"
    takes_weights: ClassVar[bool] = False

    @property
    def path(self) -> Path:
        return self.graph_files[0]

    def __call__(self, network: Any, weights: object = None) -> Any:
        """Adds the model to `network`, and returns the parser, which owns the weights.

        The network of `open_engine` keeps the parser alive. With one of your own, keep it until the build ends.
        """
        # Otherwise the engine would hold data that is not in its identity.
        if model_files(self.path) != self.graph_files:
            raise OnnxError(
                f"{str(self.path)!r} now names other external data than when from_onnx read it; call from_onnx again",
                kind="changed",
            )
        with map_model(self.path) as data:
            return parse_model(network, data, self.path)


def _allow_open_files(count: int) -> None:
    """TensorRT's parser holds all of a model's files, and one for each tensor can pass the usual limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * count + _SPARE_DESCRIPTORS
    if count > soft // 4 and 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def from_onnx(path: PathLike) -> OnnxGraph:
    """The graph function of an ONNX file, for `open_engine` and `build_engine`. It reads no weights.

    The file and all its external data enter the identity by content, whatever `graph_version` is given.

    Raises MissingFileError, or OnnxError for a file that is no whole model or whose external data is outside its
    folder. A node that TensorRT cannot import raises BuildError when the engine is built.
    """
    (name,) = path_list([path], "path")
    if not name or "\0" in name:
        raise ArgumentError(f"path is {name!r}; name an ONNX file")
    # Links stay as they are: external data is beside the link, as in the Hugging Face cache.
    files = model_files(Path(name).absolute())
    _allow_open_files(len(files))
    return OnnxGraph(files)
