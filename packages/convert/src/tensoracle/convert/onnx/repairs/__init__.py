"""Passes that make a model build, or answer rightly. They run for every dtype.

Each returns whether it changed the model. A change to what one of them does needs a new version in
tensoracle.runtime.graphs.onnx.rewrites, or old engines stay hits.
"""

from collections.abc import Mapping

import onnx_ir as ir

from tensoracle.convert.onnx.repairs.attention_forms import repair_attention
from tensoracle.convert.onnx.repairs.batch_first import put_steps_first
from tensoracle.convert.onnx.repairs.ceil_pooling import trim_ceil_poolings
from tensoracle.convert.onnx.repairs.doubles import remove_doubles
from tensoracle.convert.onnx.repairs.function_bodies import write_out_lacking_operators
from tensoracle.convert.onnx.repairs.gru import write_out_grus
from tensoracle.convert.onnx.repairs.indices import guard_indices
from tensoracle.convert.onnx.repairs.norm_statistics import separate_norm_statistics
from tensoracle.convert.onnx.repairs.random_draws import refuse_random_draws
from tensoracle.convert.onnx.repairs.triangles import name_triangles


def repair(model: ir.Model, origins: Mapping[str, str], *, may_round_doubles: bool) -> bool:
    """Whether the model needed any repair. It must have its types, and no dead nodes.

    Raises BuildError for what cannot be made right, with the node's place from `origins`.
    """
    changes = [
        # Refusals come first, while the nodes are those that the caller knows.
        refuse_random_draws(model, origins),
        remove_doubles(model, origins, may_round=may_round_doubles),
        separate_norm_statistics(model),
        write_out_lacking_operators(model, origins),
        put_steps_first(model),
        # A body may hold a lookup. Rows are easier to follow through an Attention or a GRU that is still one node.
        guard_indices(model, origins),
        repair_attention(model, origins),
        write_out_grus(model, origins),
        trim_ceil_poolings(model),
        name_triangles(model),
    ]
    return any(changes)
