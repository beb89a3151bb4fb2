"""A random draw that reaches an output is refused, and a Dropout that drops nothing loses its training mode.

    refused: y = x + RandomNormalLike(x)

    before:  Dropout(x, ratio=0, training_mode=true)
    after:   Dropout(x)

TensorRT fixes the seed when it builds, so an engine would draw the same noise on every call.
"""

from collections.abc import Mapping

import onnx_ir as ir

from tensoracle.convert.onnx.graph.dependence import Dataflow
from tensoracle.convert.onnx.graph.folding import RANDOM
from tensoracle.convert.onnx.graph.matching import all_nodes_of, operand, scalar
from tensoracle.convert.onnx.graph.origins import describe_node
from tensoracle.core import BuildError


def _may_train(dropout: ir.Node) -> bool:
    mode = operand(dropout, 2)
    return mode is not None and scalar(mode) != 0


def _may_drop(dropout: ir.Node) -> bool:
    ratio = operand(dropout, 1)
    return _may_train(dropout) and (ratio is None or scalar(ratio) != 0)


def refuse_random_draws(model: ir.Model, origins: Mapping[str, str]) -> bool:
    """Raises BuildError."""
    dropouts = all_nodes_of(model, "Dropout")
    draws = [*all_nodes_of(model, *RANDOM), *filter(_may_drop, dropouts)]
    needed = Dataflow(model).before(model.graph.outputs) if draws else set()
    for node in draws:
        if not needed.isdisjoint(node.outputs):
            way_out = (
                "Export the model in evaluation mode, where a Dropout does nothing."
                if node.op_type == "Dropout"
                else "Draw the noise outside, and give it to the model as an input."
            )
            raise BuildError(
                f"{describe_node(node, origins)} draws random numbers that reach an output, but an engine would "
                f"draw the same ones on every call. {way_out}",
                kind="random",
            )
    # The parser refuses the training mode even where it changes nothing.
    idle = list(filter(_may_train, dropouts))
    for node in idle:
        node.resize_inputs(1)
    return bool(idle)
