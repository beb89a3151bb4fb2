"""The operators that the producer's kernels carry out. All but RoiAlign make a size depend on the data."""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.element_types import FLOAT, FLOAT16
from tensoracle.convert.onnx.graph.inserting import BOOL, INT32, INT64
from tensoracle.convert.onnx.graph.matching import constant, made_by, operand, operands
from tensoracle.convert.onnx.programs.bounded.packing import packed
from tensoracle.convert.onnx.programs.bounded.step import Step, UnboundableError
from tensoracle.convert.onnx.programs.nodes import call_own_operator

_NO_LIMIT = (1 << 31) - 1


def _true_positions(step: Step, value: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The flat positions of its elements that are not zero, and their number."""
    add = step.add
    while (cast := made_by(value, "Cast")) and cast.inputs[0] is not None and cast.inputs[0].dtype == BOOL:
        value = cast.inputs[0]

    def find() -> tuple[ir.Value, ir.Value]:
        flags = value
        if value.dtype != BOOL:
            number = value if value.dtype in (FLOAT, INT32, INT64) else add.cast(value, FLOAT)
            flags = step.note(add("Not", add("Equal", number, 0)), step.lengths(value), value)
        flat = add("Reshape", step.filled(flags, False), [-1])
        (counts,) = call_own_operator(add, "count_flags", [flat], [INT32])
        positions, length = call_own_operator(add, "list_flags", [flat, counts], [INT64, INT64])
        return positions, length

    found: tuple[ir.Value, ir.Value] = step.once(("NonZero", value), find)
    return found


def non_zero(step: Step) -> None:
    value, add = step.input(), step.add
    rest, length = _true_positions(step, value)
    coordinates = []
    for axis in range(step.rank(value) - 1, 0, -1):
        count = add("Max", step.upper(value, axis), [1])
        outer = add("Div", rest, count)
        coordinates.append(add("Sub", rest, add("Mul", outer, count)))
        rest = outer
    rows = [add.along("Unsqueeze", row, [0]) for row in (rest, *reversed(coordinates))]
    step.node.outputs[0].shape = ir.Shape([len(rows), None])
    step.replace(add("Concat", *rows, axis=0), {1: length})


def compress(step: Step) -> None:
    value, add = step.input(), step.add
    positions, length = _true_positions(step, step.input(1))
    if "axis" not in step.node.attributes:
        value = add("Reshape", packed(step, value), [-1])
        value.shape = ir.Shape([None])
    result = step.taken(value, step.axis(0, value), positions, length)
    step.replace(result, step.lengths(result))


def _one_number(step: Step, index: int, dtype: ir.DataType, default: float) -> ir.Value:
    value = operand(step.node, index)
    array = None if value is None else constant(value)
    if value is None or array is not None:
        return step.add.constant([default] if array is None or not array.size else array.reshape(1), dtype)
    return step.add("Reshape", step.add.cast(step.true(value), dtype), [1])


def _rows_wanted(selected: ir.Value) -> int:
    """With `kept[:300]` behind it, an NMS may stop at 300 boxes, since its first rows do not depend on the later."""
    while not selected.is_graph_output() and len(selected.uses()) == 1:
        ((node, index),) = selected.uses()
        given = [constant(value) for value in operands(node)[1:]]
        if index or node.domain or any(array is None for array in given):
            break
        numbers = [array.ravel().tolist() for array in given if array is not None]
        on_columns = (
            numbers[2:3] == [[1]] if node.op_type == "Slice" else node.attributes.get_int("axis", 0) == 1
        )
        if node.op_type == "Slice" and numbers[:1] == [[0]] and numbers[2:] in ([], [[0]], [[0], [1]]):
            return int(numbers[1][0]) if numbers[1][0] >= 0 else _NO_LIMIT
        keeps_order = node.op_type in ("Cast", "Identity", "Squeeze") or (node.op_type, numbers) == (
            "Reshape",
            [[-1]],
        )
        if not keeps_order and not (node.op_type in ("Slice", "Gather") and on_columns):
            break
        selected = node.outputs[0]
    return _NO_LIMIT


def non_max_suppression(step: Step) -> None:
    add = step.add
    valid = step.align_inputs([(0, 1), (1, 2)]) or add.constant([_NO_LIMIT], INT64)
    boxes, scores = step.input(), step.input(1)
    if step.lengths(boxes).keys() - {1} or step.lengths(scores).keys() - {2}:
        raise UnboundableError("its number of images or classes depends on the data")
    most, threshold = _one_number(step, 2, INT64, 0), operand(step.node, 4)
    known = constant(most)
    limits = [most, _one_number(step, 3, FLOAT, 0), _one_number(step, 4, FLOAT, 0)]
    chosen = call_own_operator(
        add,
        "select_boxes",
        [add.cast(boxes, FLOAT), add.cast(scores, FLOAT), valid, *limits],
        [INT32, INT32],
        bound=min(
            _NO_LIMIT if known is None else int(known.item()), _NO_LIMIT, _rows_wanted(step.node.outputs[0])
        ),
        centred=int(step.attribute("center_point_box", 0)),
        has_score_threshold=int(threshold is not None),
    )
    selected, length = call_own_operator(add, "join_boxes", chosen, [INT64, INT64])
    step.node.outputs[0].shape = ir.Shape([None, 3])
    step.replace(selected, {0: length})


def roi_align(step: Step) -> None:
    add, length = step.add, step.align_inputs([(1, 0), (2, 0)])
    image, dtype = step.input(), step.input().dtype or FLOAT
    if step.lengths(image).keys() - {0}:
        raise UnboundableError("the size of its images depends on the data")
    if (cast := made_by(image, "Cast")) and cast.inputs[0] is not None and cast.inputs[0].dtype == FLOAT16:
        image, narrow = cast.inputs[0], True
    else:
        narrow = dtype == FLOAT16
    mode = step.attribute(
        "coordinate_transformation_mode", "half_pixel" if add.opset >= 16 else "output_half_pixel"
    )
    own = FLOAT16 if narrow else FLOAT
    (result,) = call_own_operator(
        add,
        "roi_align",
        [
            add.cast(image, own),
            add.cast(step.input(1), FLOAT),
            add.cast(step.input(2), INT64),
            length or add.constant([_NO_LIMIT], INT64),
        ],
        [own],
        output_height=int(step.attribute("output_height", 1)),
        output_width=int(step.attribute("output_width", 1)),
        sampling_ratio=int(step.attribute("sampling_ratio", 0)),
        spatial_scale=float(step.attribute("spatial_scale", 1.0)),
        half_pixel=int(mode == "half_pixel"),
        takes_max=int(step.attribute("mode", "avg") == "max"),
    )
    step.replace(add.cast(result, dtype), {0: length} if length else {})
