"""A walk over an ONNX model's protobuf encoding that finds its external tensors and steps over all payloads."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass

# From onnx.proto: for each message, the numbers of the fields that can lead to a tensor. training_info is left
# out, since TensorRT does not read it.
_CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_GRAPH, _OPSET = 7, 8
_NAME, _EXTERNAL_DATA, _DATA_LOCATION, _EXTERNAL = 8, 13, 14, 1
VARINT, BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
# Searching a message this small for the key that every external tensor has is quicker than decoding it.
_SEARCHED_SIZE = 4096
# The protobuf library's own limit.
_MAX_DEPTH = 100


class EncodingError(Exception):
    """The bytes are no ONNX model. `truncated` says that they would need to go on."""

    def __init__(self, message: str, *, truncated: bool = False) -> None:
        super().__init__(message)
        self.truncated = truncated


@dataclass(frozen=True)
class ExternalTensor:
    name: str
    entries: dict[bytes, bytes]
    """`location`, and perhaps `offset` and `length`, as the model spells them."""


def varint(data: mmap.mmap, position: int, end: int) -> tuple[int, int]:
    """The number, and the position after it."""
    value = shift = 0
    while position < end and shift < 70:
        byte = data[position]
        position += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, position
        shift += 7
    raise EncodingError(f"the number before byte {position} has no end", truncated=position == len(data))


def fields(data: mmap.mmap, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number and wire type, and where its value starts and stops."""
    while position < end:
        tag, start = varint(data, position, end)
        wire = tag & 7
        if tag < 8 or not (wire in (VARINT, BYTES) or wire in _FIXED_SIZES):
            raise EncodingError(f"byte {position} starts no valid field")
        if wire == BYTES:
            size, start = varint(data, start, end)
            stop = start + size
        else:
            stop = varint(data, start, end)[1] if wire == VARINT else start + _FIXED_SIZES[wire]
        if stop > end:
            raise EncodingError(
                f"the field at byte {position} runs to byte {stop}, past the end at {end}",
                truncated=end == len(data),
            )
        yield tag >> 3, wire, start, stop
        position = stop


def _external_tensor(data: mmap.mmap, position: int, end: int) -> Iterator[ExternalTensor]:
    name, entries, external = b"", {}, False
    for number, wire, start, stop in fields(data, position, end):
        if (number, wire) == (_NAME, BYTES):
            name = data[start:stop]
        elif (number, wire) == (_DATA_LOCATION, VARINT):
            external = varint(data, start, stop)[0] == _EXTERNAL
        elif (number, wire) == (_EXTERNAL_DATA, BYTES):
            pair = {part: data[first:last] for part, _, first, last in fields(data, start, stop)}
            entries[pair.get(1, b"")] = pair.get(2, b"")
    if external:
        yield ExternalTensor(name.decode(errors="replace"), entries)


def _walk(data: mmap.mmap, kind: str, position: int, end: int, depth: int) -> Iterator[ExternalTensor]:
    if depth > _MAX_DEPTH:
        raise EncodingError(f"its messages nest deeper than {_MAX_DEPTH} levels")
    children = _CHILDREN[kind]
    for number, wire, start, stop in fields(data, position, end):
        if wire != BYTES or number not in children:
            continue
        if stop - start <= _SEARCHED_SIZE and data.find(b"location", start, stop) < 0:
            continue
        if children[number] == "tensor":
            yield from _external_tensor(data, start, stop)
        else:
            yield from _walk(data, children[number], start, stop, depth + 1)


def external_tensors(data: mmap.mmap) -> list[ExternalTensor]:
    """The tensors that a model keeps in other files, wherever in it they are. Raises EncodingError."""
    present = {number for number, wire, _, _ in fields(data, 0, len(data)) if wire == BYTES}
    for number, what in ((_GRAPH, "graph"), (_OPSET, "operator set")):
        if number not in present:
            raise EncodingError(f"it has no {what}", truncated=True)
    return list(_walk(data, "model", 0, len(data), 0))
