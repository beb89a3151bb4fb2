"""The operators of an ONNX model: the converter cuts their calls out, and here they join the parsed network."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tensoracle.runtime.backend.programs.calls import (
    OperatorCall,
    bind_call,
    calls_of,
    named_identities,
    required_calls,
)
from tensoracle.runtime.declaring.kernels import Kernels

if TYPE_CHECKING:
    from tensoracle.convert.onnx import Lowered


def kernels_of(network: Any) -> Kernels:
    calls = calls_of(network)
    return Kernels() if calls is None else calls.kernels


def add_calls(network: Any, lowered: "Lowered") -> None:
    """Call it once the lowered model is parsed. Raises BuildError, or ArgumentError for a network of the caller's."""
    if not lowered.calls:
        return
    calls = required_calls(network)
    outputs: Mapping[str, Any] = {
        tensor.name: tensor for tensor in map(network.get_output, range(network.num_outputs))
    }
    for cut in lowered.calls:
        operands, results = ([outputs[name] for name in names] for names in (cut.operands, cut.results))
        for tensor in (*operands, *results):
            network.unmark_output(tensor)
        overload, bound = bind_call(calls.kernels, cut.operator, operands, cut.attributes, cut.label)
        title = calls.title(cut.node)
        operands = named_identities(network, title, dict(zip(bound.spec.inputs, operands, strict=True)))
        calls.made.append(OperatorCall(title, overload, bound, operands, results))
    calls.lengths.update(lowered.lengths)
