"""A model's inputs and outputs, and the names of their axes."""

from dataclasses import dataclass

# Exporters write these for "any size". They do not say that two axes are equal.
_PLACEHOLDERS = {"", "?", "none", "null", "unk", "unknown", "dynamic", "-1"}


def is_placeholder(name: str) -> bool:
    return name.strip().lower() in _PLACEHOLDERS


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    dtype: str
    axes: tuple[int | str, ...]
    """A size, or for an axis that varies its name, which may be empty."""
    has_shape: bool = True
    """False if the model does not say how many axes it has."""
