"""Writing through a boolean mask, with no size that depends on the mask's values.

    y[mask] = 0                  ->  where(mask, 0, y)
    y[mask] = f(x[mask])         ->  where(mask, f(x), y)                  if f computes each row alone
    y[mask] = rows               ->  where(mask, rows[cumsum(mask) - 1], y)

PyTorch lists the places where the mask is true, and their number is known only while it runs.
"""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tensoracle.convert.onnx.export.errors import place_of_call
from tensoracle.convert.onnx.export.standing_in import stands_in

_log = logging.getLogger("tensoracle")
aten = torch.ops.aten
_PRODUCTS, _WAS_PICKED = ("linear", "matmul", "mm", "addmm"), "tensoracle.was_picked"
# If the rows' axis is still in the result, these have computed each row alone. So have the pointwise operators.
_BY_ROW = {
    *(
        "linear",
        "matmul",
        "mm",
        "addmm",
        "embedding",
        "layer_norm",
        "rms_norm",
        "_to_copy",
        "to",
        "type_as",
        "clone",
    ),
    *(
        "sum",
        "mean",
        "amax",
        "amin",
        "prod",
        "argmax",
        "argmin",
        "linalg_vector_norm",
        "any",
        "all",
        "dropout",
    ),
    *(
        "cat",
        "stack",
        "select",
        "slice",
        "unsqueeze",
        "squeeze",
        "transpose",
        "permute",
        "expand_as",
        "alias",
        "detach",
        "contiguous",
    ),
    *(
        "zeros_like",
        "ones_like",
        "full_like",
        "where",
        "gelu",
        "leaky_relu",
        "softplus",
        "floor_divide",
        "rsub",
    ),
}
# These have, unless their second argument is the rows' axis.
_ALONG_AN_AXIS = {"softmax", "_softmax", "log_softmax", "_log_softmax", "cumsum", "flip"}
# These have, if the rows come first before and after.
_RESHAPING = {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "expand", "repeat"}


def _mask_of(node: Node) -> tuple[Node, int] | None:
    """The one index of a lookup or a write, if it is a mask, and the first axis that it covers."""
    indices: Any = node.args[1]
    given = [(index, axis) for axis, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 and given[0][0].meta["val"].dtype == torch.bool else None


def writes_through_mask(node: Node) -> bool:
    return node.target in (aten.index_put.default, aten.index_put_.default) and _mask_of(node) is not None


def _are_equal(one: Any, other: Any) -> bool:
    """Whether two arguments are computed in the same way, as when a mask is written twice in one line."""
    if isinstance(one, Node) and isinstance(other, Node) and one is not other:
        return (
            one.op == other.op == "call_function"
            and (one.target, one.kwargs.keys()) == (other.target, other.kwargs.keys())
            and _are_equal([*one.args, *one.kwargs.values()], [*other.args, *other.kwargs.values()])
        )
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    return bool(one == other)


def _counted_axes(node: Node) -> dict[int, str]:
    """Those whose size depends on values, with its formula."""
    shape = getattr(node.meta.get("val"), "shape", ())
    return {axis: str(size) for axis, size in enumerate(shape) if free_unbacked_symbols(size)}


def _beside(mask: Any, x: Any, axis: int) -> Any:
    return mask.to(x.device)[(..., *[None] * (x.ndim - axis - mask.ndim))]


def _all_rows(x: Any, mask: Any, axis: int) -> Any:
    """An integer that the mask leaves out may be no valid index."""
    x = x if x.is_floating_point() else torch.where(_beside(mask, x, axis), x, torch.zeros_like(x))
    return x.flatten(axis, axis + mask.ndim - 1)


def _for_all_rows(node: Node, mask: Node, copies: dict[Node, Node | None]) -> Node | None:
    """A node that computes for every row what `node` does for those that the mask picks; or None."""
    if node in copies:
        return copies[node]
    copies[node], axes = None, _counted_axes(node)
    if node.target is aten.sym_size.int and (rows := _for_all_rows(node.args[0], mask, copies)):
        copies[node] = node.graph.call_function(node.target, (rows, node.args[1]))
        return copies[node]
    if len(axes) != 1 or not isinstance(node.target, torch._ops.OpOverload):
        return None
    name = node.target.overloadpacket.__name__
    if node.target is aten.index.Tensor and (own := _mask_of(node)) and not _counted_axes(node.args[0]):
        if _are_equal(own[0], mask):
            copies[node] = node.graph.call_function(_all_rows, (node.args[0], *own))
        return copies[node]
    picked = [one for one in node.all_input_nodes if free_unbacked_symbols(one.meta.get("val"))]
    if name in _ALONG_AN_AXIS:
        along = node.args[1] if isinstance(node.args[1], list) else [node.args[1]]
        is_by_row = all(axis % node.meta["val"].ndim not in axes for axis in along)
    elif name in _RESHAPING:
        is_by_row = list(axes) == list(_counted_axes(node.args[0])) == [0]
    else:
        is_by_row = name in _BY_ROW or torch.Tag.pointwise in node.target.tags
    if not is_by_row:
        return None
    # A slice or a concatenation along the rows has another number of them.
    counts = {count for one in picked for count in _counted_axes(one).values()}
    if not counts.issuperset(axes.values()) or not all(_for_all_rows(one, mask, copies) for one in picked):
        return None
    copy = copies[node] = node.graph.node_copy(node, lambda one: copies[one] if one in picked else one)
    copy.meta.pop("val")
    copy.meta[_WAS_PICKED] = name in _PRODUCTS
    return copy


def _in_order(mask: Any, rows: Any, axis: int) -> Any:
    """For each place of the flattened mask, the row that goes there. A row of zeros serves the other places."""
    mask = mask.flatten().to(rows.device)
    rows = torch.cat([rows.new_zeros(*rows.shape[:axis], 1, *rows.shape[axis + 1 :]), rows], axis)
    return rows.index_select(axis, torch.where(mask, mask.cumsum(0), 0))


def _put(x: Any, mask: Any, axis: int, values: Any, accumulate: bool, has_all_rows: bool) -> Any:
    values = values.to(x.device, x.dtype)
    values = values[(None,) * (x.ndim - mask.ndim + 1 - values.ndim)]
    count = values.shape[axis]
    if isinstance(count, int) and count == 1 and not has_all_rows:
        values = values.unflatten(axis, (1,) * mask.ndim)
    else:
        rows = values if has_all_rows else _in_order(mask, values, axis)
        values = rows.reshape(*rows.shape[:axis], *mask.shape, *rows.shape[axis + 1 :])
    return torch.where(_beside(mask, x, axis), x + values if accumulate else values, x)


def write_with_where(node: Node) -> None:
    """For a node that `writes_through_mask`, in a graph with no writes in place. Other values stay as they are."""
    (x, _, values, *accumulate), (mask, axis) = node.args, _mask_of(node) or (node, 0)
    rank = x.meta["val"].ndim - mask.meta["val"].ndim + 1
    if _counted_axes(x) or not mask.meta["val"].ndim or values.meta["val"].ndim > rank:
        return
    if axes := _counted_axes(values):
        with node.graph.inserting_before(node):
            is_aligned = list(axes) == [axis - rank + values.meta["val"].ndim]
            values = _for_all_rows(values, mask, {}) if is_aligned else None
    if values is not None:
        adds = any(accumulate) or node.kwargs.get("accumulate", False)
        node.target, node.args, node.kwargs = _put, (x, mask, axis, values, adds, bool(axes)), {}


def warn_of_unpicked_rows(nodes: Iterable[Node]) -> None:
    """After `write_with_where`."""
    if layers := [node for node in nodes if node.meta.get(_WAS_PICKED)]:
        _log.warning(
            "the layer in %s runs on every row in the engine, and not only on those that its mask picks%s. In a "
            "mixture of experts, that is every expert for every token.",
            place_of_call(layers[0]),
            f", as do {len(layers) - 1} more" if layers[1:] else "",
        )


@stands_in("masked_scatter")
def _masked_scatter(input: Any, mask: Any, source: Any) -> Any:
    """A mask that repeats along the last axis, as that of an image's tokens does, picks whole rows."""
    x, mask = torch.broadcast_tensors(input, mask)
    width = x.shape[-1] if x.ndim else None
    by_row = x.ndim and str(mask.stride(-1)) == "0" and source.ndim and str(source.shape[-1]) == str(width)
    rows = (
        _in_order(mask[..., 0], source.reshape(-1, width), 0)
        if by_row
        else _in_order(mask, source.reshape(-1), 0)
    )
    return torch.where(mask, rows.reshape(x.shape), x)


@stands_in("masked_scatter_")
def _masked_scatter_in_place(input: Any, mask: Any, source: Any) -> Any:
    return input.copy_(_masked_scatter(input, mask, source))
