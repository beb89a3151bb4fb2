"""The inputs that `verify=` gives, for an ONNX model or a module."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import ArgumentError
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.runtime.arrays.lossless import convert
from tensoracle.runtime.declaring.dims import format_axes
from tensoracle.runtime.declaring.options import Profile
from tensoracle.runtime.declaring.ports import Port
from tensoracle.runtime.graphs.references import Arrays
from tensoracle.runtime.graphs.varying import holds


def _array(given: Any, port: Port, label: str) -> NDArray[Any]:
    if hasattr(given, "detach"):
        from tensoracle.runtime.arrays.torch_tensors import to_array

        given = to_array(given)
    try:
        array = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{label} is no array on the host: {error}") from None
    fits = len(port.axes) == array.ndim and all(
        isinstance(axis, str) or axis == size for axis, size in zip(port.axes, array.shape, strict=True)
    )
    if not fits:
        raise ArgumentError(f"{label} has the shape {array.shape}; the model takes {format_axes(port.axes)}")
    return convert(array, numpy_dtype(port.dtype), label)


def parse_verify(verify: object, ports: Sequence[Port], profiles: Sequence[Profile]) -> list[Arrays]:
    """Empty for True and None. Raises ArgumentError for inputs that the model or the profiles do not take."""
    listed = [] if verify is None or verify is True else [verify] if isinstance(verify, Mapping) else verify
    if not isinstance(listed, list | tuple) or not all(isinstance(inputs, Mapping) for inputs in listed):
        raise ArgumentError(
            f"verify is a {type(verify).__name__}; give True, or a list of inputs by name, as in [{{'x': x}}]"
        )
    names = [port.name for port in ports]
    parsed: list[Arrays] = []
    for index, inputs in enumerate(listed):
        if set(inputs) != set(names):
            raise ArgumentError(f"verify[{index}] has {list(inputs)}, but the model's inputs are {names}")
        arrays = {
            port.name: _array(inputs[port.name], port, f"verify[{index}][{port.name!r}]") for port in ports
        }
        shapes = {name: array.shape for name, array in arrays.items()}
        if not any(holds(profile, shapes) for profile in profiles):
            raise ArgumentError(f"verify[{index}] has the shapes {shapes}, which are outside dims and inputs")
        parsed.append(arrays)
    return parsed
