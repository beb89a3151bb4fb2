"""What lies inside the containers of a checkpoint: mappings, sequences and pickled modules. No I/O."""

from collections.abc import Mapping, Sequence

from tensoracle.convert.checkpoints.tree import Object, Tensor, Unconvertible

Pairs = list[tuple[object, object]]

_USER_DICTS = ("collections.UserDict", "UserDict.IterableUserDict", "UserDict.UserDict")
_SETS = ("set", "builtins.set", "__builtin__.set")
_COMPILED = "torch._dynamo.eval_frame.OptimizedModule"
_SAVE_STATE_DICT = "where its code is installed, save its weights with `torch.save(model.state_dict(), path)`"
_OPAQUE = Unconvertible("whole_model", f"is in a module that only its own code can read; {_SAVE_STATE_DICT}")
_PACKED = Unconvertible(
    "quantized", "is in a quantized module; save the model's weights from before quantization"
)
# Their weights are in none of the three tables, and would go missing.
_QUANTIZED_MODULES = tuple(
    f"torch.{ao}nn.{kind}quantized." for ao in ("", "ao.") for kind in ("", "intrinsic.", "sparse.")
)


def mapping_pairs(value: object) -> Pairs | None:
    """The entries of a mapping of any class, else None."""
    if not isinstance(value, Object):
        return None
    if value.type_name in _USER_DICTS and isinstance(value.state, Object):
        data = next((item for key, item in (value.state.pairs or [])[:8] if key == "data"), None)
        return data.pairs if isinstance(data, Object) else None
    return value.pairs


def sequence_items(value: object) -> Sequence[object] | None:
    """The items of a list or a tuple, else None."""
    if isinstance(value, list | tuple):
        return value
    return value.items if isinstance(value, Object) and value.items and value.type_name not in _SETS else None


def by_text_key(value: object) -> dict[str, object]:
    return {key: item for key, item in mapping_pairs(value) or () if isinstance(key, str)}


def _set_members(value: object) -> Sequence[object]:
    if not isinstance(value, Object):
        return ()
    # Before protocol 4, a set is a call with a list.
    called = isinstance(value.arguments, tuple) and value.arguments
    return (sequence_items(called[0]) or ()) if called else value.items


class Modules:
    """Reads torch.nn.Module's own tables from a module's stand-in, as `state_dict()` does from the module."""

    def __init__(self) -> None:
        # By id: a few bytes can give one large state to any number of objects.
        self._attributes: dict[int, dict[str, object]] = {}

    def attributes(self, value: object) -> Mapping[str, object] | None:
        """None if it is not a module."""
        if not isinstance(value, Object):
            return None
        if value.type_name == _COMPILED and isinstance(value.arguments, tuple) and value.arguments:
            # torch.compile's wrapper is saved as a call, with the module that it wraps.
            return {"_modules": Object("dict", pairs=[("_orig_mod", value.arguments[0])])}
        state = (
            value.arguments if value.type_name.startswith("torch.fx.graph_module.reduce_") else value.state
        )
        # A class with slots saves a pair, and a GraphModule its attributes and then its code.
        state = state[0] if isinstance(state, tuple) and state else state
        if id(state) not in self._attributes:
            self._attributes[id(state)] = by_text_key(state)
        attributes = self._attributes[id(state)]
        return attributes if "_modules" in attributes else None

    def members(self, module: Object) -> Pairs:
        """Its parameters, persistent buffers and submodules. What a state dict omits has the value None."""
        attributes = self.attributes(module) or {}
        if module.type_name.startswith(_QUANTIZED_MODULES) and "_packed_params" in attributes:
            return [("_packed_params", _PACKED)]
        parameters, buffers, children = (
            mapping_pairs(attributes.get(table)) or [] for table in ("_parameters", "_buffers", "_modules")
        )
        omitted = _set_members(attributes.get("_non_persistent_buffers_set"))
        transient = {name for name in omitted if isinstance(name, str)}
        kept = [(name, None if isinstance(name, str) and name in transient else one) for name, one in buffers]
        return [
            *((name, self._tensor(one)) for name, one in (*parameters, *kept)),
            *((name, self._child(one)) for name, one in children),
            # So that reading them counts towards the limit too.
            *((name, None) for name in omitted),
        ]

    def _tensor(self, value: object) -> object:
        return value if value is None or isinstance(value, Tensor | Unconvertible) else _OPAQUE

    def _child(self, value: object) -> object:
        if value is None or self.attributes(value) is not None:
            return value
        return (
            _PACKED
            if isinstance(value, Object) and value.type_name.startswith(_QUANTIZED_MODULES)
            else _OPAQUE
        )
