"""An engine's outputs as one .safetensors or .npz file."""

import logging
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tensoracle.core.atomic_file import atomic_write
from tensoracle.core.safetensors_writer import write_safetensors

_log = logging.getLogger("tensoracle")
Arrays = Mapping[str, NDArray[Any]]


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


WRITERS = {".safetensors": write_safetensors, ".npz": _write_npz}


def write_outputs(path: Path, arrays: Arrays) -> None:
    """In the format of the path's suffix, which is one of WRITERS. The file appears whole or not at all."""
    with atomic_write(path, follow_link=True) as file:
        WRITERS[path.suffix.lower()](file, arrays)
