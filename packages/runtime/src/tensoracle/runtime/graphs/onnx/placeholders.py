"""Axes whose names are placeholders. TensorRT's parser takes all of one name to be equal, and an empty one to be 0."""

import mmap
from collections.abc import Iterator

from tensoracle.runtime.declaring.ports import is_placeholder
from tensoracle.runtime.graphs.onnx.encoding import BYTES, fields

_GRAPH, _INPUT, _DIM_VALUE, _DIM_PARAM = 7, 11, 1, 2
# From a model to an input's axis: graph, input, type, tensor_type, shape, dim.
_WAY = (_GRAPH, _INPUT, 2, 1, 2, 1)


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)


# A dim_value of -1, which the parser takes for any size.
_ANY_SIZE = _encoded(_DIM_VALUE << 3) + _encoded(2**64 - 1)


def _pieces(
    data: mmap.mmap, position: int, end: int, way: tuple[int, ...]
) -> Iterator[tuple[int, int] | bytes]:
    """A message's new encoding, as spans of `data` and new bytes."""
    for number, wire, start, stop in fields(data, position, end):
        whole = (position, stop)
        if wire == BYTES and not way and number == _DIM_PARAM:
            yield _ANY_SIZE if is_placeholder(data[start:stop].decode(errors="replace")) else whole
        elif wire == BYTES and way[:1] == (number,):
            inner = list(_pieces(data, start, stop, way[1:]))
            if any(isinstance(part, bytes) for part in inner):
                size = sum(len(part) if isinstance(part, bytes) else part[1] - part[0] for part in inner)
                yield _encoded(number << 3 | BYTES) + _encoded(size)
                yield from inner
            else:
                yield whole
        else:
            yield whole
        position = stop


def without_placeholders(data: mmap.mmap) -> mmap.mmap | bytes:
    """The model with no name on such axes of its inputs. It is `data` itself if there are none."""
    pieces = list(_pieces(data, 0, len(data), _WAY))
    if not any(isinstance(piece, bytes) for piece in pieces):
        return data
    return b"".join(piece if isinstance(piece, bytes) else data[piece[0] : piece[1]] for piece in pieces)
