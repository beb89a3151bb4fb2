"""An engine's inputs, from .npz, .safetensors and .npy files."""

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import ArgumentError
from tensoracle.core.paths import user_path
from tensoracle.core.tensor_files import SavedTensor, list_tensors
from tensoracle.runtime.arrays.lossless import convert
from tensoracle.runtime.declaring.options import TensorSpec

_log = logging.getLogger("tensoracle")
INPUTS_HELP = "an .npz or .safetensors file of inputs by name, or NAME=FILE for a file of one array"


def list_inputs(arguments: Iterable[str], stack: ExitStack) -> dict[str, SavedTensor]:
    """The tensors by name, readable until `stack` closes. A .npy file's array is named after the file."""
    listed: dict[str, SavedTensor] = {}
    for argument in arguments:
        named = "=" in argument and not os.path.exists(user_path(argument))
        given, _, file = argument.partition("=") if named else ("", "", argument)
        if os.path.isdir(user_path(file)):
            raise ArgumentError(f"{file!r} is a folder; name the files in it")
        tensors = list_tensors(user_path(file), stack)
        if named and len(tensors) != 1:
            raise ArgumentError(f"{file!r} holds {len(tensors)} arrays, so it cannot be the input {given!r}")
        for tensor in tensors:
            name = given or tensor.key or tensor.path.stem
            if name in listed:
                raise ArgumentError(f"{str(listed[name].path)!r} and {file!r} both give the input {name!r}")
            listed[name] = tensor
    return listed


def _read_as(tensor: SavedTensor, dtype: np.dtype[Any], cast: bool) -> NDArray[Any]:
    array = tensor.read()
    # NumPy saves bfloat16 and float8 as bytes of no type.
    untyped = array.dtype.type is np.void and not array.dtype.names
    if untyped and dtype.isbuiltin != 1 and array.itemsize == dtype.itemsize:
        return array.view(dtype)
    if array.dtype.name == dtype.name:
        return array.astype(dtype, copy=False)
    numeric = array.dtype.kind in "biuf" or "float" in array.dtype.name
    if not (cast and numeric):
        advice = "; pass --cast to convert it" if numeric else ""
        raise ArgumentError(
            f"{tensor.label} is {array.dtype.name}, and the engine takes {dtype.name}{advice}"
        )
    return convert(array, dtype, tensor.label)


def read_inputs(
    listed: Mapping[str, SavedTensor], specs: Mapping[str, TensorSpec], *, cast: bool, partial: bool = False
) -> dict[str, NDArray[Any]]:
    """The arrays for `specs`, each in its type. With `partial`, some may be absent. Raises ArgumentError."""
    if len(listed) == len(specs) == 1 and next(iter(listed.values())).key in (None, "arr_0"):
        # Neither numpy.save nor a positional numpy.savez names its array.
        listed = dict(zip(specs, listed.values(), strict=True))
    missing = [name for name in specs if name not in listed]
    unused = ", ".join(repr(name) for name in listed if name not in specs)
    # Where the rest would be made up, a misspelt name must not pass for an absent one.
    if missing and (unused or not partial):
        raise ArgumentError(
            f"the engine needs {', '.join(map(repr, missing))} too; "
            f"the input files hold {', '.join(map(repr, listed)) or 'nothing'}"
        )
    if unused:
        _log.warning("the engine has no input %s; ignored", unused)
    return {
        name: _read_as(listed[name], np.dtype(spec.dtype), cast)
        for name, spec in specs.items()
        if name in listed
    }
