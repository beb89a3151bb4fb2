"""ONNX's parser renames an input that is an output too. Callers see only the model's own name."""

from collections.abc import Iterable

from tensoracle.core import _native


def name_in_network(name: str, outputs: Iterable[str]) -> str:
    return _native.input_names(name, list(outputs))[0]


def name_in_model(name: str, outputs: Iterable[str]) -> str:
    return _native.input_names(name, list(outputs))[1]
