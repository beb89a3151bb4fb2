"""In a program, a group norm that tensoracle's kernel has not taken is written out, in fp32.

    before:  GroupNormalization(x [N, C, ...]),  or  InstanceNormalization(Reshape(x, [N, groups, -1]))
    after:   d = g - ReduceMean(g),  d / Sqrt(ReduceMean(d * d) + epsilon) * gain + shift         g is [N, groups, -1]

For a large group norm of a tensor that enters or leaves a plan, TensorRT-RTX chooses a kernel that it cannot compile
for compute capability 9.0. Any tensor may do so at a cut.
"""

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.matching import all_nodes_of, made_by, operands, rank
from tensoracle.convert.onnx.graph.replacing import Replacement, replace_each
from tensoracle.convert.onnx.graph.terms import Term
from tensoracle.core.operators import OWN_DOMAIN


def _written_out(new: Replacement) -> Term:
    x, groups = new[0], new.attribute("num_groups", 0)
    parted = x.cast(FLOAT).apply("Reshape", np.array([0, groups, -1]))
    centred = parted - parted.reduce("ReduceMean", [2])
    spread = ((centred * centred).reduce("ReduceMean", [2]) + new.attribute("epsilon", 1e-5)).apply("Sqrt")
    gain, shift = (new[index].cast(FLOAT).apply("Reshape", np.array([-1, 1])) for index in (1, 2))
    # The gains are for each channel, or in operator set 18 for each group.
    one = np.array([1])
    by_gain = x.shape().apply("Gather", one - 1).apply("Concat", new[1].shape(), -one, axis=0)
    scaled: Term = (centred / spread).apply("Reshape", by_gain) * gain + shift
    return scaled.apply("Reshape", x.shape()).cast(x.dtype)


def write_out_other_group_norms(model: ir.Model) -> bool:
    if not any(node.domain == OWN_DOMAIN for node in model.graph):
        return False
    of_groups = [
        node
        for node in all_nodes_of(model, "InstanceNormalization")
        if made_by(operands(node)[0], "Reshape", "Cast") and rank(operands(node)[0]) == 3
    ]
    return replace_each(model, [*all_nodes_of(model, "GroupNormalization"), *of_groups], _written_out)
