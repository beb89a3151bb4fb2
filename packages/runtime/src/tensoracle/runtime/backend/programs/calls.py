"""The operators that a network calls.

TensorRT knows nothing of them. In the network, each result is a *stand-in*: zeros of the result's type and shape. So
every later layer has its true shape, and the build replaces each stand-in with an input that the kernel has written.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tensoracle.core import ArgumentError, BuildError
from tensoracle.runtime.arrays.dtypes import dtype_name
from tensoracle.runtime.backend.retaining_network import RetainingNetwork
from tensoracle.runtime.declaring.kernels import Kernels, Overload

if TYPE_CHECKING:
    from tensoracle.core.operators import BoundOperator


@dataclass(frozen=True)
class OperatorCall:
    name: str
    overload: Overload
    bound: "BoundOperator"
    operands: Sequence[Any]
    results: Sequence[Any]
    """The stand-ins."""


@dataclass
class Calls:
    kernels: Kernels
    made: list[OperatorCall] = field(default_factory=list)
    lengths: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    """For each output whose size depends on the data, those axes, each with the output that has its true size."""

    def title(self, name: str) -> str:
        """For the next call: `name`, with a number behind it if another call has that."""
        taken = {call.name for call in self.made}
        return next(
            own for own in (name, *(f"{name} {n}" for n in range(2, len(taken) + 2))) if own not in taken
        )

    def describe(self) -> str:
        """For the network's record."""
        return "; ".join(
            f"{call.name} {call.overload.digest} {call.bound.arguments} {call.bound.extents} "
            f"{[tensor.name for tensor in call.operands]}"
            for call in self.made
        )

    def as_given(self, tensors: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """The records of the inputs and outputs, with -1 for each size that depends on the data."""

        def marked(tensor: Mapping[str, Any], lengths: list[tuple[int, str]]) -> Mapping[str, Any]:
            shape = [-1 if axis in dict(lengths) else size for axis, size in enumerate(tensor["shape"])]
            return {**tensor, "shape": shape, "lengths": lengths}

        return [
            marked(tensor, self.lengths[tensor["name"]]) if tensor["name"] in self.lengths else tensor
            for tensor in tensors
        ]


def named_identities(network: Any, title: str, tensors: Mapping[str, Any]) -> list[Any]:
    """A layer for each of a call's tensors. So the call is in the network's record, and follows its later edits."""
    layers = list(map(network.add_identity, tensors.values()))
    for layer, name in zip(layers, tensors, strict=True):
        layer.name = layer.get_output(0).name = f"{title}: {name}"
    return [layer.get_output(0) for layer in layers]


def allow_operators(network: RetainingNetwork, kernels: Kernels) -> None:
    vars(network)["_operator_calls"] = Calls(kernels)


def calls_of(network: Any) -> Calls | None:
    """None for a network that the caller has made."""
    calls: Calls | None = vars(network).get("_operator_calls") if type(network) is RetainingNetwork else None
    return calls


def required_calls(network: Any) -> Calls:
    if (calls := calls_of(network)) is None:
        raise ArgumentError(
            "a kernel runs between TensorRT's plans, which a network of your own cannot hold; build this graph with "
            "open_engine or build_engine"
        )
    return calls


def bind_call(
    kernels: Kernels, name: str, operands: Sequence[Any], attributes: Mapping[str, object], label: str
) -> tuple[Overload, "BoundOperator"]:
    """Checks the tensors and the attributes against the operator's declaration. Raises BuildError."""
    from tensoracle.core.operators import Operand, bind, choose_overload

    try:
        given = [Operand(dtype_name(tensor.dtype), tuple(tensor.shape)) for tensor in operands]
    except (RuntimeError, ValueError):
        raise BuildError(
            f"{label}: TensorRT cannot work out the shapes of its inputs", kind="operator"
        ) from None
    overloads = kernels.find(name)
    spec = choose_overload([overload.spec for overload in overloads], [one.dtype for one in given], label)
    overload = next(overload for overload in overloads if overload.spec is spec)
    return overload, bind(spec, overload.signature, given, attributes, label)
