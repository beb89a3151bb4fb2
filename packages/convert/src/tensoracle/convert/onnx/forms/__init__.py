"""Passes that make a 16-bit model faster, by writing it so that TensorRT makes fewer or better kernels of it.

One model can be written as several graphs that give the same answers. Each is a *form* of the model, and is made by
one list of these passes. `tune=True` times the forms, and `tune="joined"` names one.

Shapes in these files use B for the batch, T for the tokens, H for the heads, D for a head's width, and C for a layer's
width or an image's channels. Images are [N, C, height, width].

A change to what a pass does needs a new version in tensoracle.runtime.graphs.onnx.forms, or old engines stay hits.
"""

from functools import partial

import onnx_ir as ir

from tensoracle.convert.onnx.forms.attention import decompose_attention
from tensoracle.convert.onnx.forms.empty_pads import drop_empty_pads
from tensoracle.convert.onnx.forms.gelu import unfuse_gelus
from tensoracle.convert.onnx.forms.gemms import gemms_to_matmuls
from tensoracle.convert.onnx.forms.mask_lookups import slice_padding_masks
from tensoracle.convert.onnx.forms.picks import pick_tokens_early
from tensoracle.convert.onnx.forms.pixel_rows import normalise_pixel_rows
from tensoracle.convert.onnx.forms.pointwise import dilate_pointwise_convolutions, fuse_shortcut_convolutions
from tensoracle.convert.onnx.forms.projections import fuse_qkv_projections
from tensoracle.convert.onnx.forms.quantised_weights import requantise_weights
from tensoracle.convert.onnx.forms.rotary import fuse_rotary_qkv
from tensoracle.convert.onnx.forms.rotary_tables import materialise_rotary_tables
from tensoracle.convert.onnx.forms.split_k_convolutions import split_k_convolutions
from tensoracle.convert.onnx.forms.split_k_matmuls import split_k_matmuls
from tensoracle.convert.onnx.forms.stems import space_to_depth_stems
from tensoracle.convert.onnx.forms.windows import normalise_in_windows
from tensoracle.convert.onnx.graph.passes import Pass, run_passes
from tensoracle.convert.onnx.graph.target import RTX, Target
from tensoracle.convert.onnx.precision.accumulation import accumulate_in_fp32

# Before this operator set, several of the operators that these passes read and write had other operands.
_MIN_OPSET = 13
# These save kernels and copies. The other passes trade one kernel for another, which need not pay on every GPU.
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


def _passes(form: str, target: Target) -> tuple[Pass, ...]:
    """Full TensorRT times its own kernels for each layer, so it gets no pass that only steers the choice of one."""
    if target.is_rtx:
        return _PASSES[form]
    by_head = partial(fuse_qkv_projections, on_three_axes=False)
    return tuple(by_head if own is fuse_qkv_projections else own for own in _PASSES[form] if own in _JOINED)


def reform(model: ir.Model, form: str, *, accumulate: str | None = None, target: Target = RTX) -> list[str]:
    """Runs the passes of `form` on a model that `rewrite` has given its types. Returns those that changed it.

    Two forms that return the same list have made the same model. The names of inner tensors do not last.
    """
    if accumulate and form == "default":
        form = "fp32_sums"
    passes = _passes(form, target) if model.opset_imports.get("", 0) >= _MIN_OPSET else ()
    # Last, since its casts would hide the patterns that the others look for.
    if accumulate or form == "fp32_sums":
        passes = (*passes, partial(accumulate_in_fp32, target=target))
    return run_passes(model, [partial(requantise_weights, target=target), *passes], removes_dead_nodes=True)
