"""Passes that make a model build, or answer rightly. They run for every dtype.

A change to what one of them does needs a new version in tensoracle.runtime.graphs.onnx.rewrites, or old engines stay
hits.
"""

from collections.abc import Mapping
from functools import partial

import onnx_ir as ir

from tensoracle.convert.onnx.graph.passes import Pass, run_passes
from tensoracle.convert.onnx.repairs.attention import repair_attention, write_out_fp32_attention
from tensoracle.convert.onnx.repairs.batch_first import put_steps_first
from tensoracle.convert.onnx.repairs.ceil_pooling import trim_ceil_poolings
from tensoracle.convert.onnx.repairs.doubles import remove_doubles
from tensoracle.convert.onnx.repairs.function_bodies import write_out_lacking_operators
from tensoracle.convert.onnx.repairs.gru import write_out_grus
from tensoracle.convert.onnx.repairs.indices import guard_indices
from tensoracle.convert.onnx.repairs.norm_statistics import separate_norm_statistics
from tensoracle.convert.onnx.repairs.random_draws import refuse_random_draws
from tensoracle.convert.onnx.repairs.stable_functions import stabilise_functions
from tensoracle.convert.onnx.repairs.triangles import name_triangles


def repair(model: ir.Model, origins: Mapping[str, str], *, may_round_doubles: bool) -> list[str]:
    """The repairs that come before the change of precision. Returns those that changed the model.

    The model must have its types, and no dead nodes. Raises BuildError for what cannot be made right, with the node's
    place from `origins`.
    """
    passes: list[Pass] = [
        # Refusals come first, while the nodes are those that the caller knows.
        partial(refuse_random_draws, origins=origins),
        partial(remove_doubles, origins=origins, may_round=may_round_doubles),
        partial(write_out_lacking_operators, origins=origins),
        separate_norm_statistics,
        put_steps_first,
        # A body may hold a lookup. Rows are easier to follow through an Attention or a GRU that is still one node.
        partial(guard_indices, origins=origins),
        partial(repair_attention, origins=origins),
        partial(write_out_grus, origins=origins),
        trim_ceil_poolings,
        name_triangles,
    ]
    return run_passes(model, passes)


def repair_at_precision(model: ir.Model) -> list[str]:
    """The repairs that depend on the type that each node ends up in. Returns those that changed the model."""
    return run_passes(model, [write_out_fp32_attention, stabilise_functions])
