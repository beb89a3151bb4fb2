"""Asks TensorRT what it makes of a model, without building it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensoracle.core import BackendError
from tensoracle.core.input_names import name_in_network
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.backend.log import COMPLAINTS, Errors
from tensoracle.runtime.backend.programs.calls import allow_operators
from tensoracle.runtime.backend.retaining_network import RetainingNetwork
from tensoracle.runtime.declaring.kernels import Kernels


def empty_network() -> tuple[Any, Any]:
    """With its builder, which must outlive it."""
    backend = active_backend()
    with Errors() as errors:
        try:
            builder = backend.module.Builder(backend.logger)
        except (TypeError, AttributeError):
            raise BackendError(errors.explain(f"{backend.name} could not create a builder")) from None
    return builder, builder.create_network(
        1 << int(backend.module.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    )


class ShapeProbe:
    def __init__(self, define: Callable[[Any], object]) -> None:
        """`define(network)` returns what must stay alive. Raises what it raises."""
        self._builder, network = empty_network()
        self._network: Any = RetainingNetwork(network)
        allow_operators(self._network, Kernels())
        self._parser = define(self._network)
        inputs = map(self._network.get_input, range(self._network.num_inputs))
        self._inputs = {tensor.name: tensor for tensor in inputs}
        self.shape_inputs = {
            name: math.prod(tensor.shape) for name, tensor in self._inputs.items() if tensor.is_shape_tensor
        }
        """The number of elements of each input whose values are sizes."""

    def fits(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        """Whether every layer can work out its shape from inputs of these."""
        with Errors(quiet=COMPLAINTS) as errors:
            try:
                outputs = list(map(self._network.get_output, range(self._network.num_outputs)))
                for name, shape in shapes.items():
                    self._inputs[name_in_network(name, (tensor.name for tensor in outputs))].shape = shape
                return all(0 not in tuple(tensor.shape) for tensor in outputs) and not errors.messages
            except (RuntimeError, ValueError):
                return False
