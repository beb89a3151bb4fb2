"""A scatter that combines its updates calls a kernel, which does that with atomics.

    before:  ScatterND<reduction="add">(data [R, ...], indices [N, 1], updates [N, ...])
    after:   Reshape(tensoracle::scatter_rows(data as [R, C], indices as [N], updates as [N, C]))

16-bit floats are combined in fp32.
"""

import logging
from collections.abc import Mapping

import onnx_ir as ir

from tensoracle.convert.onnx.graph.dataflow import results_of
from tensoracle.convert.onnx.graph.dependence import Dataflow
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.matching import all_nodes_of, operands
from tensoracle.convert.onnx.graph.origins import describe_node
from tensoracle.convert.onnx.graph.replacing import Replacement, replace_each
from tensoracle.convert.onnx.graph.scatters import by_rows, combining_type, reducing_scatters
from tensoracle.convert.onnx.graph.terms import Term
from tensoracle.convert.onnx.programs.nodes import call_own_operator

_log = logging.getLogger("tensoracle")
# In the order of the kernel's list.
_REDUCTIONS = ("add", "mul", "max", "min")


def _by_kernel(new: Replacement) -> Term | None:
    if (scatter := by_rows(new)) is None:
        return None
    data, dtype = new[0], combining_type(new[0].dtype)
    operands = [scatter.table.cast(dtype).value, scatter.rows.value, scatter.updates.cast(dtype).value]
    reduction = _REDUCTIONS.index(new.attribute("reduction"))
    (result,) = call_own_operator(
        Inserter(new.editor, new.old), "scatter_rows", operands, [dtype], reduction=reduction
    )
    return data.like(result).cast(data.dtype).apply("Reshape", data.shape())


def warn_of_looped_experts(model: ir.Model, origins: Mapping[str, str]) -> None:
    """They pick their rows with a NonZero, compute a product of them, and add the results up with a scatter."""
    scatters, flow = reducing_scatters(model), Dataflow(model)
    picked = flow.after(results_of(model, "NonZero")) if scatters else set()
    between = picked & flow.before(operands(node)[2] for node in scatters if operands(node)[1] in picked)
    for layer in [one for one in all_nodes_of(model, "MatMul", "Gemm") if one.outputs[0] in between][:1]:
        _log.warning(
            "%s has room for every row that it could be given, and the engine computes them all. In a mixture of "
            "experts, that is every expert for every token.",
            describe_node(layer, origins),
        )


def scatter_with_kernels(model: ir.Model) -> bool:
    return replace_each(model, reducing_scatters(model), _by_kernel)
