"""The network that a graph function sees."""

from typing import Any


class RetainingNetwork:
    """A trt.INetworkDefinition that keeps the Python object of every layer that it hands out.

    After `layer.bias = array` the bindings keep the array alive only as long as that object, which for a local
    variable is long before the build. TensorRT would then read freed memory, and build a wrong engine silently.
    """

    def __init__(self, network: Any) -> None:
        vars(self).update(_network=network, _retained=[])

    def __getattr__(self, name: str) -> Any:
        # This also forwards pybind11's conduit, by which functions such as trt.OnnxParser accept this object.
        attribute = getattr(self._network, name)
        if not name.startswith(("add_", "get_layer")):
            return attribute

        def call(*arguments: Any, **keywords: Any) -> Any:
            layer = attribute(*arguments, **keywords)
            self._retained.append(layer)
            return layer

        return call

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
