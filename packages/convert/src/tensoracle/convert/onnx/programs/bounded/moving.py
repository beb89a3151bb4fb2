"""Rules for the operators that give elements another shape or place."""

import math
from collections.abc import Iterable

import onnx_ir as ir

from tensoracle.convert.onnx.graph.inserting import INT64
from tensoracle.convert.onnx.graph.matching import constant, made_by, operand, operands, size
from tensoracle.convert.onnx.programs.bounded.packing import packed, unpacked
from tensoracle.convert.onnx.programs.bounded.step import Lengths, Step, UnboundableError

# Past any size, and far from overflowing.
_FAR = 1 << 40


def transpose(step: Step) -> None:
    order = step.attribute("perm") or range(step.rank(step.input()))[::-1]
    step.give({list(order).index(axis): length for axis, length in step.lengths(step.input()).items()})


def unsqueeze(step: Step) -> None:
    added = step.integers("axes", 1) or []
    axes = step.rank(step.input()) + len(added)
    kept = [axis for axis in range(axes) if axis not in added and axis - axes not in added]
    step.give({kept[axis]: length for axis, length in step.lengths(step.input()).items()})


def without_axes(lengths: Lengths, removed: Iterable[int]) -> Lengths:
    gone = set(removed)
    return {axis - sum(one < axis for one in gone): own for axis, own in lengths.items() if axis not in gone}


def squeeze(step: Step) -> None:
    value, given = step.input(), step.integers("axes", 1)
    removed = [axis % step.rank(value) for axis in given or ()]
    if not removed or step.lengths(value).keys() & removed:
        raise UnboundableError(
            "it drops an axis only if the data leave it one element; name the axes to drop"
        )
    step.give(without_axes(step.lengths(value), removed))


def _product(value: ir.Value, axes: Iterable[int]) -> int | None:
    sizes = [size(value, axis) for axis in axes]
    return None if None in sizes else math.prod(one or 0 for one in sizes)


def _known_elements(value: ir.Value) -> list[int | None] | None:
    """Those of a shape, as far as they are constants."""
    if (array := constant(value)) is not None:
        return [int(number) for number in array.ravel()]
    if joined := made_by(value, "Concat"):
        pieces = list(map(_known_elements, operands(joined)))
        return None if None in pieces else [element for piece in pieces for element in piece or ()]
    count = None if value.shape is None else _product(value, range(len(value.shape)))
    return None if count is None else [None] * count


def _reshaped(step: Step, lengths: dict[int, ir.Value], follower: int | None) -> None:
    """`lengths` are those that the new shape states. The axis `follower` takes what is left."""
    value, result, add = step.input(), step.node.outputs[0], step.add
    old, axes = step.lengths(value), range(step.rank(value))
    new_axes = range(step.rank(result))
    if follower is not None and len(old) > len(lengths):
        others = _product(value, (axis for axis in axes if axis not in old))
        if (
            len(old) == 1
            and others
            and others == _product(result, (one for one in new_axes if one != follower))
        ):
            (lengths[follower],) = old.values()
        else:
            step.note(result, {**lengths, follower: value})
            (bound,) = add.repeat(step.node.inputs)
            step.note(bound, {}, result)
            count = add.constant([1], INT64)
            for axis in axes:
                count = add("Mul", count, step.true_size(value, axis))
            for axis in (axis for axis in new_axes if axis != follower):
                count = add("Div", count, add("Max", lengths.get(axis) or step.upper(bound, axis), [1]))
            lengths[follower] = count
            del step.known.lengths[result]
    if not lengths or (not old and follower is None):
        raise UnboundableError("its new shape fixes a size that depends on the data")
    step.note(result, lengths)
    if len(old) == len(lengths) == 1:
        before = _product(value, range(min(old)))
        if before is not None and before == _product(result, range(min(lengths))):
            return
    (flat,) = add.repeat([packed(step, value), *step.node.inputs[1:]])
    step.replace(unpacked(step, step.note(flat, lengths, result), lengths), lengths)


def reshape(step: Step) -> None:
    value, shape, result = step.input(), step.input(1), step.node.outputs[0]
    sizes, elements = step.known.sizes.get(shape), _known_elements(shape)
    if elements is None and sizes is not None:
        elements = [None] * len(sizes.lengths)
    if elements is None:
        raise UnboundableError("the length of its new shape is unknown")
    lengths = {axis: length for axis, length in enumerate(sizes.lengths if sizes else ()) if length}
    if not step.attribute("allowzero", 0):
        lengths |= {
            axis: own for axis, own in step.lengths(value).items() if elements[axis : axis + 1] == [0]
        }
    known = [None] * len(elements) if result.shape is None else list(result.shape)
    result.shape = ir.Shape(
        [own if own and own > 0 else old for own, old in zip(elements, known, strict=True)]
    )
    _reshaped(step, lengths, elements.index(-1) if -1 in elements else None)


def flatten(step: Step) -> None:
    value, axis = step.input(), int(step.attribute("axis", 1))
    axes = range(step.rank(value))
    lengths = {}
    for side, joined in enumerate((axes[:axis], axes[axis:])):
        if step.lengths(value).keys() & joined:
            lengths[side] = step.true_size(value, joined[0])
            for own in joined[1:]:
                lengths[side] = step.add("Mul", lengths[side], step.true_size(value, own))
    step.node.outputs[0].shape = ir.Shape([_product(value, axes[:axis]), _product(value, axes[axis:])])
    _reshaped(step, lengths, None)


def expand(step: Step) -> None:
    value, shape = step.input(), step.input(1)
    sizes, elements = step.known.sizes.get(shape), _known_elements(shape)
    wanted = list(sizes.lengths) if sizes else [None] * len(elements or ())
    if not wanted and elements is None:
        raise UnboundableError("the length of its shape is unknown")
    shift = step.rank(value) - len(wanted)
    lengths = {axis - min(shift, 0): length for axis, length in step.lengths(value).items()}
    for position, length in enumerate(wanted):
        axis, own = position + max(shift, 0), position + shift
        has_more = own >= 0 and size(value, own) != 1
        if length is None and axis in lengths and (elements or [None] * len(wanted))[position] != 1:
            raise UnboundableError("it expands an axis whose size depends on the data")
        if length is not None and has_more and lengths.get(axis) is not length:
            bound = step.add("Gather", shape, [position])
            last = step.add("Sub", step.true_size(step.input(), own), [1])
            step.use(0, step.taken(step.input(), own, step.add("Min", step.positions(bound), last), length))
        if length is not None:
            lengths[axis] = length
    step.give(lengths)


def constant_of_shape(step: Step) -> None:
    step.give({axis: own for axis, own in enumerate(step.known.sizes[step.input()].lengths) if own})


def count_up(step: Step) -> None:
    """Range, up to a size."""
    start, limit, stride = operands(step.node)
    numbers = constant(stride)
    if start in step.known.sizes or numbers is None or numbers.item() <= 0:
        raise UnboundableError("only the end of a rising range may depend on the data")
    add, first = step.add, constant(start)
    (length,) = step.known.sizes[limit].lengths
    assert length is not None
    if first is None or first.item() != 0 or numbers.item() != 1:
        span = add("Add", add("Sub", length, add.cast(start, INT64)), [int(numbers.item()) - 1])
        length = add("Max", add("Div", span, [int(numbers.item())]), [0])
    step.give({0: length})


def _slice_end(step: Step, name: str, index: int, position: int) -> int | ir.Value:
    value = operand(step.node, index)
    if value is not None and constant(value) is None:
        return step.add.cast(step.add("Gather", step.true(value), [position]), INT64)
    return max(-_FAR, min((step.integers(name, index) or [])[position], _FAR))


def _slice_span(
    step: Step, count: ir.Value, start: int | ir.Value, end: int | ir.Value, stride: int
) -> tuple[ir.Value, ir.Value]:
    """The true first position, and the true length."""
    add = step.add

    def clamped(given: int | ir.Value, least: int) -> ir.Value:
        own = add.constant([given], INT64) if isinstance(given, int) else given
        own = add("Where", add("Less", own, [0]), add("Add", own, count), own)
        return add("Min", add("Max", own, [least]), count if stride > 0 else add("Sub", count, [1]))

    first, last = clamped(start, 0), clamped(end, 0 if stride > 0 else -1)
    span = add("Sub", last, first) if stride > 0 else add("Sub", first, last)
    return first, add("Max", add("Div", add("Add", span, [abs(stride) - 1]), [abs(stride)]), [0])


def take_slice(step: Step) -> None:
    value, add = step.input(), step.add
    starts = operand(step.node, 1)
    count = len(step.attribute("starts") or (starts and _known_elements(starts)) or ())
    axes = [axis % step.rank(value) for axis in step.integers("axes", 3) or range(count)]
    strides = step.integers("steps", 4) or [1] * len(axes)
    ends = [step.known.sizes.get(own) for own in step.node.inputs[1:3] if own is not None]
    lengths, gathered = dict(step.lengths(value)), {}
    for position, (axis, stride) in enumerate(zip(axes, strides, strict=True)):
        if axis not in lengths and not any(own.lengths[position] for own in ends if own):
            continue
        start, end = _slice_end(step, "starts", 1, position), _slice_end(step, "ends", 2, position)
        total = step.true_size(value, axis)
        first, lengths[axis] = step.once(
            ("Slice", total, start, end, stride),
            lambda: _slice_span(step, total, start, end, stride),  # noqa: B023
        )
        if (start, end, stride) == (0, _FAR, 1):
            lengths[axis] = total
        if not isinstance(start, int) or start < 0 or stride < 0:
            gathered[axis] = first, stride
    if not gathered:
        step.give(lengths)
        return
    if len(axes) > 1:
        raise UnboundableError(
            "it slices several axes, one from a place that depends on the data; slice that one alone"
        )
    ((axis, (first, stride)),) = gathered.items()
    indices = add("Add", add("Mul", step.positions(step.upper(value, axis)), [stride]), first)
    step.replace(step.taken(value, axis, indices, lengths[axis]), lengths)


def concat(step: Step) -> None:
    axis, add, count = step.axis(0), step.add, len(step.node.inputs)
    lengths = {
        other: length
        for other in range(step.rank(step.input()))
        if other != axis and (length := step.align_inputs([(index, other) for index in range(count)]))
    }
    pieces = operands(step.node)
    if not any(axis in step.lengths(piece) for piece in pieces):
        step.give(lengths)
        return
    (joined,) = add.repeat(pieces)
    step.note(joined, {**lengths, axis: joined}, step.node.outputs[0])
    positions = indices = step.positions(step.upper(joined, axis))
    total = add.constant([0], INT64)
    for piece in pieces:
        total = add("Add", total, step.true_size(piece, axis))
        gap = add("Sub", step.upper(piece, axis), step.true_size(piece, axis))
        indices = add("Where", add("Less", positions, total), indices, add("Add", indices, gap))
    key = ("Concat", *(step.lengths(piece).get(axis) or size(piece, axis) or piece for piece in pieces))
    lengths[axis] = step.once(key, lambda: total)
    step.replace(step.taken(joined, axis, indices, lengths[axis]), lengths)


def split(step: Step) -> None:
    if step.axis(0) in step.lengths(step.input()) or not step.lengths(step.input()):
        raise UnboundableError("it splits an axis whose size depends on the data; take slices instead")
    step.give(step.lengths(step.input()))


def pad(step: Step) -> None:
    value, add, pads = step.input(), step.add, operand(step.node, 1)
    axes = [axis % step.rank(value) for axis in step.integers("axes", 3) or range(step.rank(value))]
    pads = pads or add.constant(step.attribute("pads"), INT64)
    sizes, known = step.known.sizes.get(pads), _known_elements(pads) or [None] * 2 * len(axes)
    lengths, padded = dict(step.lengths(value)), []
    for before, axis in enumerate(axes):
        after = before + len(axes)
        if sizes and sizes.lengths[before]:
            raise UnboundableError("what it adds before an axis depends on the data; use a concatenation")
        if (axis in lengths and (known[before], known[after]) != (0, 0)) or (sizes and sizes.lengths[after]):
            added = add("ReduceSum", add("Gather", step.true(pads), [before, after]))
            lengths[axis] = add("Max", add("Add", step.true_size(value, axis), added), [0])
            padded.append(axis)
    if padded and step.attribute("mode", "constant") != "constant":
        raise UnboundableError(
            "it repeats the edge of an axis whose size depends on the data; use a concatenation"
        )
    step.use(0, step.filled(value, operand(step.node, 2) or step.attribute("value", 0), padded))
    step.give(lengths)


def tile(step: Step) -> None:
    value, repeats, add = step.input(), step.input(1), step.add
    sizes, known = step.known.sizes.get(repeats), _known_elements(repeats) or []
    lengths, wrapped = dict(step.lengths(value)), []
    for axis in range(step.rank(value)):
        if (axis in lengths and known[axis : axis + 1] != [1]) or (sizes and sizes.lengths[axis]):
            wrapped += [axis] * (axis in lengths)
            lengths[axis] = add("Mul", step.true_size(value, axis), add("Gather", step.true(repeats), [axis]))
    (result,) = add.repeat([value, repeats])
    step.note(result, lengths, step.node.outputs[0])
    for axis in wrapped:
        positions, count = (
            step.positions(step.upper(result, axis)),
            add("Max", step.lengths(value)[axis], [1]),
        )
        rest = add("Sub", positions, add("Mul", add("Div", positions, count), count))
        result = step.taken(result, axis, rest, lengths[axis])
    step.replace(result, lengths)
