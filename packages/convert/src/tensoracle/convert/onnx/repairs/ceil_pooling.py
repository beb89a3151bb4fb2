"""A pooling in ceil mode loses a last window that starts in the padding.

    before:  MaxPool<ceil_mode=1, kernel 2, strides 2, pads 1>(x [N, C, 5, 5])          ONNX gives [N, C, 3, 3]
    after:   the same[:, :, :3, :3]                                                     TensorRT gives [N, C, 4, 4]

ONNX drops that window, and TensorRT keeps it. A last window may also reach past the padding. An average does not count
those places in onnxruntime or PyTorch, although it counts the padding. So the padding is made explicit:

    before:  AveragePool<ceil_mode=1, count_include_pad=1, pads>(x)
    after:   AveragePool<ceil_mode=1>(Pad(x, pads))
"""

import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.inserting import Inserter
from tensoracle.convert.onnx.graph.matching import all_nodes_of, operands, size

# The batch and the channels come before the axes that are pooled.
_FIRST_AXIS = 2


def _pads(node: ir.Node) -> list[int]:
    return list(node.attributes.get_ints("pads", [0, 0] * len(node.attributes.get_ints("kernel_shape", ()))))


def _overrun_axes(node: ir.Node) -> dict[int, tuple[int, int]]:
    """Those on which a window may start in the padding, each with its stride and its leading pad."""
    kernel, pads = node.attributes.get_ints("kernel_shape", ()), _pads(node)
    strides, dilations = (
        node.attributes.get_ints(name, [1] * len(kernel)) for name in ("strides", "dilations")
    )
    found = {}
    for index, (width, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        span, before, after = (width - 1) * dilation + 1, pads[index], pads[index + len(kernel)]
        length = size(operands(node)[0], _FIRST_AXIS + index)
        # How far the last window overhangs the padding; for a length that varies, at most.
        overhang = stride - 1 if length is None else -(length + before + after - span) % stride
        # The window ends that far behind the image, so it starts behind it if it is no longer than that.
        if after + overhang >= span:
            found[_FIRST_AXIS + index] = stride, before
    return found


def _counts_padding(node: ir.Node) -> bool:
    return node.op_type == "AveragePool" and bool(node.attributes.get_int("count_include_pad", 0))


def _padded(new: Inserter, image: ir.Value, pads: list[int]) -> ir.Value:
    if not any(pads):
        return image
    half = len(pads) // 2
    widths = [0, 0, *pads[:half], 0, 0, *pads[half:]]
    return new("Pad", image, pads=widths) if new.opset < 11 else new("Pad", image, widths)


def _repair(new: Inserter, node: ir.Node) -> None:
    image, pads = operands(node)[0], _pads(node)
    if _counts_padding(node):
        results = new.repeat([_padded(new, image, pads)], count_include_pad=0, pads=[0] * len(pads))
    else:
        results = new.repeat([image])
    for axis, (stride, before) in _overrun_axes(node).items():
        length = new.along("Unsqueeze", new.size(image, axis), [0])
        # Window i starts at i * stride - before, which is inside the image for i < ceil((length + before) / stride).
        count = new("Div", new("Add", length, before + stride - 1), stride)
        results = [new("Slice", result, [0], count, [axis]) for result in results]
    # Shape inference for older operator sets counts the dropped window.
    for old in node.outputs:
        old.shape = old.shape and ir.Shape([*old.shape[:_FIRST_AXIS], *[None] * (len(pads) // 2)])
    new.replace(results)


def trim_ceil_poolings(model: ir.Model) -> bool:
    nodes = [
        node
        for node in all_nodes_of(model, "MaxPool", "AveragePool", "LpPool")
        if node.attributes.get_int("ceil_mode", 0)
        and node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        and (_overrun_axes(node) or _counts_padding(node))
    ]
    if nodes:
        editor = Editor(model)
        for node in nodes:
            _repair(Inserter(editor, node), node)
    return bool(nodes)
