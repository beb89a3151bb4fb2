"""Equivalent forms of a 16-bit graph, for which TensorRT makes fewer or faster kernels.

A change to what one of them does needs a new version in tensoracle.runtime.graphs.onnx.forms, or old engines stay hits.
"""

import onnx_ir as ir

from tensoracle.convert.onnx.forms.activations import unfuse_gelus
from tensoracle.convert.onnx.forms.angles import materialise_rotary_tables
from tensoracle.convert.onnx.forms.attention import decompose_attention
from tensoracle.convert.onnx.forms.empty_pads import drop_empty_pads
from tensoracle.convert.onnx.forms.gemms import gemms_to_matmuls
from tensoracle.convert.onnx.forms.long_convolutions import split_k_convolutions
from tensoracle.convert.onnx.forms.long_sums import split_k_matmuls
from tensoracle.convert.onnx.forms.mask_lookups import slice_padding_masks
from tensoracle.convert.onnx.forms.picks import pick_tokens_early
from tensoracle.convert.onnx.forms.pixel_rows import normalise_pixel_rows
from tensoracle.convert.onnx.forms.pointwise import dilate_pointwise_convolutions, fuse_shortcut_convolutions
from tensoracle.convert.onnx.forms.projections import fuse_qkv_projections
from tensoracle.convert.onnx.forms.rotary import fuse_rotary_qkv
from tensoracle.convert.onnx.forms.stems import space_to_depth_stems
from tensoracle.convert.onnx.forms.windows import normalise_in_windows
from tensoracle.convert.onnx.graph.passes import Pass, run_passes
from tensoracle.convert.onnx.precision.accumulation import accumulate_in_fp32

# Before it, several of the operators that these steps read and write had other operands.
_MIN_OPSET = 13
_JOINED = (
    drop_empty_pads,
    space_to_depth_stems,
    fuse_shortcut_convolutions,
    normalise_pixel_rows,
    gemms_to_matmuls,
    normalise_in_windows,
    slice_padding_masks,
    decompose_attention,
    fuse_rotary_qkv,
    materialise_rotary_tables,
    fuse_qkv_projections,
    pick_tokens_early,
)
_PASSES: dict[str, tuple[Pass, ...]] = {
    "as_written": (),
    "default": (*_JOINED, unfuse_gelus, split_k_matmuls, split_k_convolutions, dilate_pointwise_convolutions),
    "joined": _JOINED,
    # The parts of a split sum would be rounded to fp16.
    "fp32_sums": (*_JOINED, unfuse_gelus, dilate_pointwise_convolutions),
}


def reform(model: ir.Model, form: str, *, accumulate: str | None = None) -> list[str]:
    """Runs the passes of `form` on a model that `rewrite` has given its types. Returns those that changed it.

    Two forms that return the same list have made the same model. The names of inner tensors do not last.
    """
    if accumulate and form == "default":
        form = "fp32_sums"
    passes = _PASSES[form] if model.opset_imports.get("", 0) >= _MIN_OPSET else ()
    # Last, since its casts would hide the patterns that the others look for.
    if accumulate or form == "fp32_sums":
        passes = (*passes, accumulate_in_fp32)
    return run_passes(model, passes, removes_dead_nodes=True)
