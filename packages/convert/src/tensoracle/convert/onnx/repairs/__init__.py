"""Passes that make a model build, or answer rightly. They run for every dtype.

A change to what one of them does needs a new version in tensoracle.runtime.graphs.onnx.rewrites, or old engines stay
hits.
"""

from collections.abc import Mapping
from functools import partial

import onnx_ir as ir

from tensoracle.convert.onnx.graph.files import lacks_data_lengths
from tensoracle.convert.onnx.graph.passes import Pass, run_passes
from tensoracle.convert.onnx.repairs.attention import repair_attention, write_out_fp32_attention
from tensoracle.convert.onnx.repairs.batch_first import put_steps_first
from tensoracle.convert.onnx.repairs.bitwise import write_out_bitwise_operators
from tensoracle.convert.onnx.repairs.ceil_pooling import trim_ceil_poolings
from tensoracle.convert.onnx.repairs.doubles import remove_doubles
from tensoracle.convert.onnx.repairs.einsums import spell_out_einsums
from tensoracle.convert.onnx.repairs.folds import write_out_folds
from tensoracle.convert.onnx.repairs.fourier import write_out_fourier_transforms
from tensoracle.convert.onnx.repairs.function_bodies import write_out_lacking_operators
from tensoracle.convert.onnx.repairs.gru import write_out_grus
from tensoracle.convert.onnx.repairs.indices import guard_indices
from tensoracle.convert.onnx.repairs.long_sorts import count_long_sorts
from tensoracle.convert.onnx.repairs.norm_statistics import separate_norm_statistics
from tensoracle.convert.onnx.repairs.onnxruntime import (
    write_out_onnxruntime_operators,
)
from tensoracle.convert.onnx.repairs.quantised_constants import widen_quantised_constants
from tensoracle.convert.onnx.repairs.random_draws import refuse_random_draws
from tensoracle.convert.onnx.repairs.resizes import write_out_resizes
from tensoracle.convert.onnx.repairs.sequences import resolve_sequences
from tensoracle.convert.onnx.repairs.small_integers import widen_small_integers
from tensoracle.convert.onnx.repairs.small_scatters import write_out_small_scatters
from tensoracle.convert.onnx.repairs.squeezes import name_squeezed_axes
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
        partial(write_out_onnxruntime_operators, origins=origins),
        widen_quantised_constants,
        resolve_sequences,
        name_squeezed_axes,
        partial(write_out_lacking_operators, origins=origins),
        write_out_resizes,
        write_out_folds,
        write_out_bitwise_operators,
        write_out_fourier_transforms,
        separate_norm_statistics,
        put_steps_first,
        # A body may hold a lookup. Rows are easier to follow through an Attention or a GRU that is still one node.
        partial(guard_indices, origins=origins),
        # These come after the guards, which follow their indices through the original nodes.
        count_long_sorts,
        write_out_small_scatters,
        widen_small_integers,
        partial(repair_attention, origins=origins),
        partial(write_out_grus, origins=origins),
        trim_ceil_poolings,
        name_triangles,
        spell_out_einsums,
    ]
    return run_passes(model, passes) + ["measure_external_data"] * lacks_data_lengths(model)


def repair_at_precision(model: ir.Model) -> list[str]:
    """The repairs that depend on the type that each node ends up in. Returns those that changed the model."""
    return run_passes(model, [write_out_fp32_attention, stabilise_functions])
