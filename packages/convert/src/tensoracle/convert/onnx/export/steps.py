"""What is done to a decoder's exported step, after the rewrites that every model gets."""

from collections.abc import Sequence

import onnx_ir as ir

from tensoracle.convert.onnx.export.kv_cache import read_caches_as_they_are, update_cache_in_place
from tensoracle.convert.onnx.export.one_row_products import double_rows_over_caches
from tensoracle.convert.onnx.export.split_attention import write_split_attention
from tensoracle.convert.onnx.export.step_products import share_weights_among_profiles
from tensoracle.convert.onnx.forms import reform
from tensoracle.convert.onnx.graph.element_types import FLOATS
from tensoracle.convert.onnx.graph.target import RTX, Target


def finish_step(
    model: ir.Model, dtype: str, updated: Sequence[str], kept: Sequence[str], target: Target = RTX
) -> list[str]:
    """`updated` has the NAME of each input `past.NAME`, `kept` the caches that are only read, and `dtype` their type.

    Returns the passes that changed the model. A change here needs a new version in
    tensoracle.runtime.pytorch.generation.graphs.
    """
    passes = reform(model, "joined", target=target)
    caches = [*(f"past.{name}" for name in updated), *kept]
    if target.is_rtx:
        double_rows_over_caches(model, caches)
    write_split_attention(model, FLOATS[dtype])
    read_caches_as_they_are(model, caches)
    share_weights_among_profiles(model, target)
    # A step waits for memory, so sums in fp32 cost it nothing.
    passes += reform(model, "as_written", accumulate="float32", target=target)
    update_cache_in_place(model, updated)
    return passes
