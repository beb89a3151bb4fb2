"""An engine's outputs as one .safetensors or .npz file."""

import json
import logging
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import ArgumentError, _native
from tensoracle.core.dtypes import dtype_code
from tensoracle.runtime.commands.whole_file import whole_file

_log = logging.getLogger("tensoracle")
Arrays = Mapping[str, NDArray[Any]]


def _write_safetensors(file: BinaryIO, arrays: Arrays) -> None:
    if "__metadata__" in arrays:
        raise ArgumentError("safetensors cannot hold a tensor named '__metadata__'; write an .npz file")
    # The format allows no gaps, so the widest types go first to keep every tensor aligned.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    header, offset = {}, 0
    for name, array in ordered:
        dtype = _native.dtype_safetensors_name(dtype_code(array.dtype))
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for _, array in ordered:
        file.write(array.reshape(-1).view(np.uint8).data)


def _write_npz(file: BinaryIO, arrays: Arrays) -> None:
    # Not numpy.savez, to which an output named "file" would be an argument.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if array.dtype.isbuiltin == 2:
                _log.info(
                    "%r is saved as float32, with the same values: .npz has no %s", name, array.dtype.name
                )
                array = array.astype(np.float32)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


WRITERS = {".safetensors": _write_safetensors, ".npz": _write_npz}


def write_outputs(path: Path, arrays: Arrays) -> None:
    """In the format of the path's suffix, which is one of WRITERS. The file appears whole or not at all."""
    with whole_file(path) as file:
        WRITERS[path.suffix.lower()](file, arrays)
