"""The network that a graph function sees."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# Calls that change nothing, or whose effect can be read back from the network.
_READABLE = ("_", "add_", "get_", "is_", "are_", "has_")
_READABLE_MARKS = {"mark_output", "unmark_output", "mark_debug", "unmark_debug", "remove_tensor"}
_UNREADABLE_LAYERS = {"add_dist_collective"}


@dataclass(frozen=True)
class Call:
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    layers_before: int


class RetainingNetwork:
    """A trt.INetworkDefinition that keeps the Python object of every layer that it hands out.

    After `layer.bias = array` the bindings keep the array alive only as long as that object, which for a local
    variable is long before the build. TensorRT would then read freed memory, and build a wrong engine silently.

    It also notes, in `_calls`, each call whose effect TensorRT has no getter for.
    """

    def __init__(self, network: Any) -> None:
        vars(self).update(_network=network, _retained=[], _calls=[])

    def __getattr__(self, name: str) -> Any:
        # This also forwards pybind11's conduit, by which functions such as trt.OnnxParser accept this object.
        attribute = getattr(self._network, name)
        if not callable(attribute):
            return attribute
        if name in _UNREADABLE_LAYERS or not (name.startswith(_READABLE) or name in _READABLE_MARKS):
            attribute = functools.partial(_noting, self._calls, self._network, name)
        if name.startswith(("add_", "get_layer")):
            # Kept, so that the next use does not come here.
            attribute = vars(self)[name] = functools.partial(_retaining, self._retained, attribute)
        return attribute

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._network, name, value)

    def __dir__(self) -> list[str]:
        return dir(self._network)

    def __len__(self) -> int:
        return len(self._network)

    def __getitem__(self, index: int) -> Any:
        return self.get_layer(range(len(self))[index])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that isinstance(network, trt.INetworkDefinition) holds."""
        return type(self._network)


def _retaining(retained: list[Any], method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    retained.append(method(*arguments, **keywords))
    return retained[-1]


def _noting(calls: list[Call], network: Any, method: str, /, *arguments: Any, **keywords: Any) -> Any:
    def frozen(value: Any) -> Any:
        return tuple(value) if isinstance(value, list) else value

    call = Call(
        method,
        tuple(map(frozen, arguments)),
        {name: frozen(value) for name, value in keywords.items()},
        network.num_layers,
    )
    result = getattr(network, method)(*arguments, **keywords)
    calls.append(call)
    return result
