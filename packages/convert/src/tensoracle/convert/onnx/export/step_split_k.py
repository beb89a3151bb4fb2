"""A large linear layer over a few rows, with its sum split into S pieces (split-K) and its weight left as it is.

    before:  y = x [M, K] @ W [N, K]^T
    after:   p = (x as [M * S, K / S]) @ (W as [N * S, K / S])^T, as [M, S, N, S]
             y = the sum over s of p[:, s, :, s]

TensorRT-RTX gives one row a kernel without tensor cores, and a narrow layer too few blocks of threads to keep the
memory busy. The other elements of p are wasted, but a tile has room for them. S follows from M, so it is a constant
in each profile, and 1 in those of a prompt.
"""

import functools

import onnx_ir as ir

from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import BFLOAT16, FLOAT, FLOAT16
from tensoracle.convert.onnx.graph.matching import size

_PIECES, _PIECE_MULTIPLE = 4, 64
# A smaller layer takes little longer than a launch.
_LEAST_WEIGHTS = 1 << 23
# A wider layer is split for one row alone.
_MOST_NARROW, _MOST_ROWS = 4096, 8


class _Sizes:
    """The tensors of sizes for one count of rows and one shape of weight."""

    def __init__(self, editor: Editor, where: ir.Node, rows: ir.Value, width: int, depth: int) -> None:
        op, most_rows = functools.partial(editor.apply, where), _MOST_ROWS if width <= _MOST_NARROW else 1
        count = editor.add(where, "Shape", [rows], ir.DataType.INT64, end=1)
        is_few = op("Sub", op("Max", count, [most_rows + 1]), op("Max", count, [most_rows]))
        pieces = op("Add", op("Mul", is_few, [_PIECES - 1]), [1])
        length = op("Add", op("Mul", is_few, [depth // _PIECES - depth]), [depth])
        self.left = op("Concat", op("Mul", count, pieces), length, axis=0)
        self.right = op("Concat", op("Mul", pieces, [width]), length, axis=0)
        self.product = op("Concat", count, pieces, [width], pieces, axis=0)
        starts = [op("Mul", is_few, [index, index]) for index in range(_PIECES)]
        self.slices = [(start, op("Add", start, [1])) for start in starts]
        self.share = op("Div", editor.cast(where, pieces, FLOAT), _PIECES)


class SplitProducts:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._sizes: dict[object, _Sizes] = {}

    def multiply(self, where: ir.Node, rows: ir.Value, weight: ir.Value, count: object) -> ir.Value | None:
        """`rows` @ `weight`^T, or None for a layer that would not gain. Calls with one `count` have as many rows."""
        editor, width, depth = self._editor, size(weight, 0) or 0, size(weight, 1) or 0
        gains = width * depth >= _LEAST_WEIGHTS and depth % (_PIECES * _PIECE_MULTIPLE) == 0
        if not gains or rows.dtype not in (FLOAT16, BFLOAT16):
            return None
        if (count, width, depth) not in self._sizes:
            self._sizes[count, width, depth] = _Sizes(editor, where, rows, width, depth)
        op, sizes = functools.partial(editor.apply, where), self._sizes[count, width, depth]
        reshape = functools.partial(op, "Reshape", allowzero=1)
        product = op("Gemm", reshape(rows, sizes.left), reshape(weight, sizes.right), transB=1)
        product = editor.cast(where, reshape(product, sizes.product), FLOAT)
        # Slices fuse with what follows, and a reduction would not. With one piece, each term is that piece.
        terms = [op("Slice", product, start, end, [1, 3]) for start, end in sizes.slices]
        return editor.cast(where, op("Mul", op("Sum", *terms), sizes.share), rows.dtype)
