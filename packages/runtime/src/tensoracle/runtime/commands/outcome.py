"""The parts that the outcomes of several commands share."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from tensoracle.core.frame import UsageError as UsageError
from tensoracle.core.text_table import table
from tensoracle.runtime.running.entry import Entry


def entry_document(entry: Entry) -> dict[str, Any]:
    return {"name": entry.name, "key": entry.key, "path": entry.path and str(entry.path)}


def arrays_document(arrays: Mapping[str, NDArray[Any]]) -> dict[str, dict[str, Any]]:
    return {name: {"dtype": array.dtype.name, "shape": list(array.shape)} for name, array in arrays.items()}


def array_lines(arrays: Mapping[str, NDArray[Any]]) -> list[str]:
    rows = ((name, f"{array.dtype.name} {array.shape}") for name, array in arrays.items())
    return [f"  {line}" for line in table("<<", rows)]
