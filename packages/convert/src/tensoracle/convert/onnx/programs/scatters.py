"""A scatter that combines its updates calls a kernel, which does that with atomics.

    before:  ScatterND<reduction="add">(data [R, ...], indices [N, 1], updates [N, ...])
    after:   Reshape(tensoracle::scatter_rows(data as [R, C], indices as [N], updates as [N, C]))

16-bit floats are combined in fp32.
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.replacing import Replacement, replace_each
from tensoracle.convert.onnx.graph.scatters import by_rows, combining_type, reducing_scatters
from tensoracle.convert.onnx.graph.terms import Term
from tensoracle.convert.onnx.programs.nodes import call_own_operator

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


def scatter_with_kernels(model: ir.Model) -> bool:
    return replace_each(model, reducing_scatters(model), _by_kernel)
