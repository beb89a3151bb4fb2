"""Equivalent forms of a 16-bit graph, for which TensorRT makes fewer or faster kernels.

A change to what one of them does needs a new version in tensoracle.runtime.graphs.onnx.forms, or old engines stay hits.
"""

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.forms.activations import part_activations
from tensoracle.convert.onnx.forms.angles import tabulate_angles
from tensoracle.convert.onnx.forms.attention import write_out_attention
from tensoracle.convert.onnx.forms.long_convolutions import split_long_convolutions
from tensoracle.convert.onnx.forms.long_sums import split_long_sums
from tensoracle.convert.onnx.forms.picks import pick_tokens_early
from tensoracle.convert.onnx.forms.pixel_rows import normalise_pixel_rows
from tensoracle.convert.onnx.forms.pointwise import join_shortcuts, keep_convolutions
from tensoracle.convert.onnx.forms.projections import project_in_place
from tensoracle.convert.onnx.forms.rotary import rotate_together
from tensoracle.convert.onnx.forms.stems import widen_stems
from tensoracle.convert.onnx.forms.windows import normalise_in_windows
from tensoracle.convert.onnx.graph.linear import drop_empty_pads, unflatten_products
from tensoracle.convert.onnx.graph.padding_masks import skip_lookups
from tensoracle.convert.onnx.precision.accumulation import accumulate_in_fp32

# Before it, several of the operators that these steps read and write had other operands.
_MIN_OPSET = 13
_JOINED = (
    drop_empty_pads,
    widen_stems,
    join_shortcuts,
    normalise_pixel_rows,
    unflatten_products,
    normalise_in_windows,
    skip_lookups,
    write_out_attention,
    rotate_together,
    tabulate_angles,
    project_in_place,
    pick_tokens_early,
)
_STEPS: dict[str, tuple[Callable[[ir.Model], None], ...]] = {
    "as_written": (),
    "default": (*_JOINED, part_activations, split_long_sums, split_long_convolutions, keep_convolutions),
    "joined": _JOINED,
    # The parts of a split sum would be rounded to fp16.
    "fp32_sums": (*_JOINED, part_activations, keep_convolutions),
}


def reform(model: ir.Model, form: str, *, accumulate: str | None = None) -> None:
    """Changes a model that `rewrite` has given its types. The names of its inner tensors do not last."""
    if accumulate and form == "default":
        form = "fp32_sums"
    for step in _STEPS[form] if model.opset_imports.get("", 0) >= _MIN_OPSET else ():
        step(model)
        common.RemoveUnusedNodesPass()(model)
    if accumulate or form == "fp32_sums":
        accumulate_in_fp32(model)
