"""Safetensors files as a mapping of names to NumPy arrays."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import _native
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.core.errors import ArgumentError, MissingTensorError
from tensoracle.core.paths import PathLike as PathLike
from tensoracle.core.paths import path_list as path_list


class Weights(Mapping[str, NDArray[Any]]):
    """The tensors of safetensors files, folders of them, or sharded `*.index.json` files.

    Of a folder it takes the files that transformers or diffusers would, with `variant` as theirs: "fp16" takes
    model.fp16.safetensors.

    An array is a read-only view of the mapped file, and keeps the mapping alive. Two kinds are copies: a tensor
    that is misaligned in its file, and a 4- or 6-bit one, which NumPy holds in a byte for each element.

    Raises WeightsError for a file that is not valid, and MissingFileError. Looking up a name that is not there
    raises MissingTensorError, a KeyError that suggests the nearest names.
    """

    def __init__(self, paths: PathLike | Iterable[PathLike], *, variant: str | None = None) -> None:
        if variant is not None and not (isinstance(variant, str) and variant.isprintable()):
            raise ArgumentError(f"variant is {variant!r}; it must be a word such as 'fp16'")
        self._native = _native.open_weights(path_list(paths, "weights"), variant or "")

    @classmethod
    def _adopt(cls, native: _native.Weights) -> Self:
        weights = cls.__new__(cls)
        weights._native = native
        return weights

    def __getitem__(self, name: str) -> NDArray[Any]:
        dtype, shape, content = self._get(name)
        bits = _native.dtype_bits(_native.dtype_from_name(dtype))
        if bits < 8:
            elements = np.unpackbits(content, bitorder="little").reshape(math.prod(shape), bits)
            content = np.packbits(elements, axis=1, bitorder="little")
            content.flags.writeable = False
        return content.view(numpy_dtype(dtype)).reshape(shape)

    def raw(self, name: str) -> NDArray[np.uint8]:
        """A tensor's bytes as they are in its file."""
        return self._get(name)[2]

    def _get(self, name: str) -> tuple[str, list[int], NDArray[np.uint8]]:
        if not isinstance(name, str) or "\0" in name:
            raise MissingTensorError(f"the weights have no tensor {name!r}")
        return cast("tuple[str, list[int], NDArray[np.uint8]]", self._native.get(name))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and "\0" not in name and self._native.contains(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._native.names())

    def __len__(self) -> int:
        return len(self._native.names())

    def __repr__(self) -> str:
        return f"<Weights: {len(self)} tensors in {len(self.files)} files>"

    @property
    def files(self) -> list[Path]:
        """The safetensors files, as absolute paths."""
        return [Path(path) for path in json.loads(self._native.describe())["files"]]

    @property
    def metadata(self) -> dict[str, str]:
        """The files' `__metadata__`. Where they disagree on a key, it has the value that sorts first."""
        return dict(json.loads(self._native.describe())["metadata"])
