"""Passes that make a 16-bit model faster, by writing it so that TensorRT makes fewer or better kernels of it.

One model can be written as several graphs that give the same answers. Each is a *form* of the model, and is made by
one list of these passes. `tune=True` times the forms, and `tune="joined"` names one.

Shapes in these files use B for the batch, T for the tokens, H for the heads, D for a head's width, and C for a layer's
width or an image's channels. Images are [N, C, height, width].

A change to what a pass does needs a new version in tensoracle.runtime.graphs.onnx.forms, or old engines stay hits.
"""

import enum
from functools import partial

import onnx_ir as ir

from tensoracle.convert.onnx.forms.attention import decompose_attention
from tensoracle.convert.onnx.forms.cheap_sums import accumulate_where_cheap
from tensoracle.convert.onnx.forms.empty_pads import drop_empty_pads
from tensoracle.convert.onnx.forms.finite_biases import trust_finite_biases
from tensoracle.convert.onnx.forms.gelu import unfuse_gelus
from tensoracle.convert.onnx.forms.gemms import gemms_to_matmuls
from tensoracle.convert.onnx.forms.kernels import use_attention_kernels, use_depthwise_kernels
from tensoracle.convert.onnx.forms.kernels.norms import use_group_norm_kernels, use_row_norm_kernels
from tensoracle.convert.onnx.forms.kernels.other_group_norms import write_out_other_group_norms
from tensoracle.convert.onnx.forms.kernels.products import use_product_kernels
from tensoracle.convert.onnx.forms.mask_lookups import slice_padding_masks
from tensoracle.convert.onnx.forms.nan_marks import mark_by_multiplying
from tensoracle.convert.onnx.forms.picks import pick_tokens_early
from tensoracle.convert.onnx.forms.pixel_rows import normalise_pixel_rows
from tensoracle.convert.onnx.forms.pointwise import dilate_pointwise_convolutions, fuse_shortcut_convolutions
from tensoracle.convert.onnx.forms.projections import fuse_qkv_projections
from tensoracle.convert.onnx.forms.quantised_weights import requantise_weights
from tensoracle.convert.onnx.forms.rotary import fuse_rotary_qkv
from tensoracle.convert.onnx.forms.rotary_halves import rotate_by_halves
from tensoracle.convert.onnx.forms.rotary_tables import materialise_rotary_tables
from tensoracle.convert.onnx.forms.split_k_convolutions import split_k_convolutions
from tensoracle.convert.onnx.forms.split_k_matmuls import split_k_matmuls
from tensoracle.convert.onnx.forms.squeeze_and_excite import align_bottlenecks, pool_image_means
from tensoracle.convert.onnx.forms.stems import space_to_depth_stems
from tensoracle.convert.onnx.forms.windows import normalise_in_windows
from tensoracle.convert.onnx.graph.passes import Pass, run_passes
from tensoracle.convert.onnx.graph.target import RTX, Target
from tensoracle.convert.onnx.graph.usual_sizes import note_usual_axes
from tensoracle.convert.onnx.precision.accumulation import accumulate_in_fp32

# Before this operator set, several of the operators that these passes read and write had other operands.
_MIN_OPSET = 13


class _Gain(enum.IntEnum):
    """How a pass saves time. Each kind depends more on the backend and the GPU than the one before it."""

    NONE = 0
    LESS_WORK = 1
    """It removes work, whatever runs the graph."""
    FEWER_KERNELS = 2
    """TensorRT-RTX then makes fewer kernels and copies. It decides that without a GPU, and so alike for all."""
    FASTER_KERNELS = 3
    """It trades one of TensorRT-RTX's kernels for another."""
    OWN_KERNELS = 4
    """It calls one of tensoracle's kernels, which makes the engine a program."""


# The parts of a split sum would be rounded to fp16, and the caller's `accumulate` covers the cheap sums too.
_WITHOUT_ACCUMULATE = (split_k_matmuls, split_k_convolutions, accumulate_where_cheap)
# The last kind of pass that each has. For the other forms it depends on the target.
_FORMS = {
    "as_written": _Gain.NONE,
    "joined": _Gain.FEWER_KERNELS,
    "one_plan": _Gain.FASTER_KERNELS,
    "kernels": _Gain.OWN_KERNELS,
}


def _rewrites(target: Target) -> list[tuple[Pass, _Gain]]:
    """In the order in which they run."""
    return [
        (drop_empty_pads, _Gain.LESS_WORK),
        (trust_finite_biases, _Gain.LESS_WORK),
        (space_to_depth_stems, _Gain.FASTER_KERNELS),
        (normalise_pixel_rows, _Gain.FASTER_KERNELS),
        (gemms_to_matmuls, _Gain.FEWER_KERNELS),
        (normalise_in_windows, _Gain.FEWER_KERNELS),
        (slice_padding_masks, _Gain.LESS_WORK),
        (partial(use_attention_kernels, target=target), _Gain.OWN_KERNELS),
        (partial(use_depthwise_kernels, target=target), _Gain.OWN_KERNELS),
        (partial(rotate_by_halves, target=target), _Gain.FEWER_KERNELS),
        (partial(decompose_attention, target=target), _Gain.FEWER_KERNELS),
        (fuse_rotary_qkv, _Gain.FEWER_KERNELS),
        (materialise_rotary_tables, _Gain.FEWER_KERNELS),
        (partial(fuse_qkv_projections, on_three_axes=target.is_rtx), _Gain.FEWER_KERNELS),
        (pick_tokens_early, _Gain.LESS_WORK),
        (partial(use_product_kernels, target=target), _Gain.OWN_KERNELS),
        (partial(use_group_norm_kernels, target=target), _Gain.OWN_KERNELS),
        (write_out_other_group_norms, _Gain.OWN_KERNELS),
        (use_row_norm_kernels, _Gain.OWN_KERNELS),
        (fuse_shortcut_convolutions, _Gain.FEWER_KERNELS),
        (partial(unfuse_gelus, target=target), _Gain.FASTER_KERNELS),
        (partial(split_k_matmuls, target=target), _Gain.FASTER_KERNELS),
        (partial(split_k_convolutions, target=target), _Gain.FASTER_KERNELS),
        (partial(pool_image_means, target=target), _Gain.FASTER_KERNELS),
        (mark_by_multiplying, _Gain.FASTER_KERNELS),
        (align_bottlenecks, _Gain.FASTER_KERNELS),
        (dilate_pointwise_convolutions, _Gain.FASTER_KERNELS),
        (partial(accumulate_where_cheap, target=target), _Gain.FASTER_KERNELS),
    ]


def _proven(target: Target) -> _Gain:
    """The last kind of pass that is known to pay on the target."""
    if not target.is_rtx:
        return _Gain.LESS_WORK
    if target.is_measured and target.may_launch:
        return _Gain.OWN_KERNELS
    # An engine that is built with no GPU may well run on one that was measured.
    return _Gain.FASTER_KERNELS if target.is_measured or target.capability is None else _Gain.FEWER_KERNELS


def reform(model: ir.Model, form: str, *, accumulate: str | None = None, target: Target = RTX) -> list[str]:
    """Runs the passes of `form` on a model that `rewrite` has given its types. Returns those that changed it.

    Two forms that return the same list have made the same model. The names of inner tensors do not last.
    """
    last = _FORMS.get(form, _proven(target)) if model.opset_imports.get("", 0) >= _MIN_OPSET else _Gain.NONE
    if last >= _Gain.FEWER_KERNELS:
        note_usual_axes(model, target)
    passes = [own for own, gain in _rewrites(target) if gain <= last]
    if accumulate or form == "fp32_sums":
        passes = [own for own in passes if getattr(own, "func", own) not in _WITHOUT_ACCUMULATE]
        # Last, since its casts would hide the patterns that the others look for.
        passes.append(partial(accumulate_in_fp32, target=target))
    return run_passes(model, [partial(requantise_weights, target=target), *passes], removes_dead_nodes=True)
