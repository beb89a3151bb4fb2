"""An ONNX model's inputs, outputs and operators, from its protobuf encoding. The field numbers are onnx.proto's."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass

from tensoracle.runtime.declaring.ports import Port
from tensoracle.runtime.graphs.onnx.encoding import BYTES, VARINT, EncodingError, fields, varint

Span = tuple[int, int]
# By TensorProto.DataType.
_TYPES = (
    *(
        "undefined",
        "float32",
        "uint8",
        "int8",
        "uint16",
        "int16",
        "int32",
        "int64",
        "string",
        "bool",
        "float16",
    ),
    *(
        "float64",
        "uint32",
        "uint64",
        "complex64",
        "complex128",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
    ),
    *("float8_e5m2", "float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn", "float8_e8m0fnu"),
)
_MAX_DEPTH = 100


@dataclass(frozen=True)
class Node:
    name: str
    operator: str
    domain: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Outline:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    opset: int | None


class _Message:
    def __init__(self, data: mmap.mmap, span: Span) -> None:
        self._data = data
        self._spans: dict[tuple[int, int], list[Span]] = {}
        for number, wire, start, stop in fields(data, *span):
            self._spans.setdefault((number, wire), []).append((start, stop))

    def messages(self, number: int) -> list["_Message"]:
        return [_Message(self._data, span) for span in self._spans.get((number, BYTES), ())]

    def message(self, number: int) -> "_Message":
        return _Message(self._data, self._spans.get((number, BYTES), [(0, 0)])[-1])

    def texts(self, number: int) -> tuple[str, ...]:
        spans = self._spans.get((number, BYTES), ())
        return tuple(self._data[start:stop].decode(errors="replace") for start, stop in spans)

    def text(self, number: int) -> str:
        return ("", *self.texts(number))[-1]

    def integer(self, number: int) -> int | None:
        """None if it is absent or negative."""
        spans = self._spans.get((number, VARINT))
        value = varint(self._data, *spans[-1])[0] if spans else None
        return None if value is None or value >> 63 else value


def _port(info: _Message) -> Port:
    tensor = info.message(2).message(1)
    code = tensor.integer(1)
    dtype = "not a tensor" if code is None else _TYPES[code] if code < len(_TYPES) else f"type {code}"
    sizes = ((axis.integer(1), axis.text(2)) for axis in tensor.message(2).messages(1))
    axes = tuple(name if size is None else size for size, name in sizes)
    return Port(info.text(1), dtype, axes, bool(tensor.messages(2)))


def outline_of(data: mmap.mmap) -> Outline:
    """Raises EncodingError."""
    model = _Message(data, (0, len(data)))
    graph = model.message(7)
    # Older files list their weights among the inputs.
    weights = {tensor.text(8) for tensor in graph.messages(5)}
    opsets = [opset.integer(2) for opset in model.messages(8) if opset.text(1) in ("", "ai.onnx")]
    return Outline(
        tuple(_port(info) for info in graph.messages(11) if info.text(1) not in weights),
        tuple(map(_port, graph.messages(12))),
        opsets[0] if opsets else None,
    )


def _nodes(messages: list[_Message], depth: int) -> Iterator[Node]:
    if depth > _MAX_DEPTH:
        raise EncodingError(f"its subgraphs nest deeper than {_MAX_DEPTH} levels")
    for node in messages:
        yield Node(node.text(3), node.text(4), node.text(7), node.texts(1), node.texts(2))
        for attribute in node.messages(5):
            for graph in attribute.messages(6) + attribute.messages(11):
                yield from _nodes(graph.messages(1), depth + 1)


def nodes_of(data: mmap.mmap) -> list[Node]:
    """Those of the graph, its subgraphs and its local functions, but not the calls to those. Raises EncodingError."""
    model = _Message(data, (0, len(data)))
    functions = model.messages(25)
    local = {(function.text(1), function.text(10)) for function in functions}
    messages = model.message(7).messages(1) + [
        node for function in functions for node in function.messages(7)
    ]
    return [node for node in _nodes(messages, 0) if (node.operator, node.domain) not in local]


def needed_nodes(nodes: list[Node], outline: Outline) -> list[Node]:
    """Those of `nodes` that an output depends on. In a model with control flow or functions, some may be missed."""
    wanted, needed = {port.name for port in outline.outputs}, []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
            needed.append(node)
    return needed[::-1]
