"""A layer's attributes, as the core takes them. detail/layer_record.hpp gives the same names and texts."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tensoracle.runtime.arrays.dtypes import dtype_name
from tensoracle.runtime.backend.library import trt
from tensoracle.runtime.backend.log import Errors
from tensoracle.runtime.backend.plugin_record import record_plugin
from tensoracle.runtime.backend.unbound import weights_address

Fields = dict[str, Any]
_RECORDED_ELSEWHERE = {"type", "num_inputs", "num_outputs"}


@functools.cache
def _layer_classes() -> dict[int, Any]:
    """By trt.LayerType. A kind of layer that the bindings have no class for is left out."""
    classes = {name.upper().replace("IFCOND", "COND"): name for name in dir(trt) if name.endswith("Layer")}
    kinds = {f"I{name.replace('_', '')}LAYER": int(kind) for name, kind in trt.LayerType.__members__.items()}
    return {kind: getattr(trt, classes[name]) for name, kind in kinds.items() if name in classes}


@functools.cache
def _getters(kind: type) -> list[tuple[str, Callable[[Any], Any]]]:
    found = ((name, getattr(kind, name)) for name in dir(kind) if name not in _RECORDED_ELSEWHERE)
    return [(name, one.fget) for name, one in found if isinstance(one, property) and one.fget]


@functools.cache
def _enum_text(kind: Any, number: int) -> str:
    """The bindings search all members for each name."""
    return str(kind(number))


def _member_name(member: Any) -> str:
    return _enum_text(member.__class__, int(member)).partition(".")[2]


def array_constant(array: np.ndarray[Any, Any]) -> Fields:
    return {"dtype": dtype_name(array.dtype), "count": array.size, "address": array.ctypes.data}


class Numbering:
    """Numbers the objects of the bindings as they are first seen. Holding one makes them hand out the same again."""

    def __init__(self) -> None:
        self.seen: list[Any] = []
        self._numbers: dict[int, int] = {}

    def __call__(self, item: Any) -> int | None:
        if item is None:
            return None
        number = self._numbers.setdefault(id(item), len(self.seen))
        if number == len(self.seen):
            self.seen.append(item)
        return number


class LayerRecorder:
    """Records the layers of one network. `errors` must be collecting TensorRT's."""

    def __init__(self, errors: Errors) -> None:
        self.tensors = Numbering()
        self._errors = errors
        self._classes, self._type_of = _layer_classes(), trt.ILayer.type.fget
        self._plain = {bool, int, float, str, list, type(None), trt.Dims, trt.Permutation}
        self._groups = {trt.ILoop: Numbering(), trt.IIfConditional: Numbering()}

    def record(self, layer: Any) -> Fields:
        number = self.tensors
        fields: Fields = {
            "inputs": [number(layer.get_input(index)) for index in range(layer.num_inputs)],
            "outputs": [
                found
                for index in range(layer.num_outputs)
                if (found := number(layer.get_output(index))) is not None
            ],
        }
        kind = self._classes.get(int(self._type_of(layer)))
        if kind is None:
            fields["unreadable"] = "the attributes"
        else:
            # The bindings hand out every layer as the base class.
            layer.__class__ = kind
        # For an activation or a pooling, this is its function.
        fields["layer_type"] = _member_name(layer.type)
        self._add_properties(fields, layer, "")
        if fields["layer_type"] == "FILL":
            self._add_other_beta(fields, layer)
        return fields

    def _add_properties(self, fields: Fields, owner: Any, prefix: str) -> None:
        for name, getter in _getters(owner.__class__):
            try:
                value = getter(owner)
            except (ValueError, RuntimeError):
                continue  # It has not been set, or does not apply to the layer in its present form.
            except TypeError:
                fields["unreadable"] = f"the {name}"
                continue
            if type(value) in self._plain:
                if name != "metadata" or value:
                    fields[prefix + name] = str(value)
            else:
                self._add_object(fields, prefix + name, value)

    def _add_object(self, fields: Fields, name: str, value: Any) -> None:
        kind = value.__class__
        if kind is np.ndarray:
            fields[name] = array_constant(value)
        elif hasattr(kind, "__members__"):
            fields[name] = _enum_text(kind, int(value))
        elif kind is trt.ITensor:
            fields[name] = [self.tensors(value)]
        elif kind is trt.Weights and (address := weights_address(value)) is not None:
            fields[name] = {"dtype": dtype_name(value.dtype), "count": value.size, "address": address}
            fields.setdefault("earlier", {})[name] = f"{value.size} of {value.dtype.name}"
        elif kind in self._groups:
            fields |= {name: str(self._groups[kind](value)), f"{name}.name": value.name}
        elif kind is trt.IAttention:
            self._add_properties(fields, value, f"{name}.")
        elif name == "plugin":
            fields |= record_plugin(value)
        elif isinstance(value, trt.Dims):
            fields[name] = str(value)
        else:
            fields["unreadable"] = f"the {name}"

    def _add_other_beta(self, fields: Fields, layer: Any) -> None:
        """A fill's beta is read as the type of its alpha, so one of the other type needs alpha changed meanwhile."""
        self._errors.messages.clear()
        _ = layer.beta
        if not self._errors.messages:
            return
        alpha, given = layer.alpha, layer.get_input(1) if layer.num_inputs > 1 else None
        layer.alpha = 0.0 if isinstance(alpha, int) else 0
        fields["other_beta"] = str(layer.beta)
        layer.alpha = alpha
        if given is not None:
            layer.set_input(1, given)
