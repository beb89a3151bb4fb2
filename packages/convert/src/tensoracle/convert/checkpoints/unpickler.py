"""Reads a pickle into inert data.

`pickle.Unpickler` is not used even with a restricted `find_class`: it still hashes what a file builds, sets
attributes on it and allocates what it asks for, so a few bytes can crash or stall it.
"""

import pickletools
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, cast

from tensoracle.convert.checkpoints import limits, stand_ins
from tensoracle.convert.checkpoints.errors import CheckpointError, damaged, quote, truncated
from tensoracle.convert.checkpoints.tree import Name, Object, Tensor, Unconvertible

_LITERALS = {
    *("NONE", "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
# Steps that allocate count for more, so that the limit bounds memory and time alike.
_COSTS = dict.fromkeys(["EMPTY_DICT", "EMPTY_SET", "DICT", "FROZENSET", "REDUCE", "NEWOBJ", "OBJ"], 6)
_COSTS |= dict.fromkeys(["EMPTY_LIST", "MARK"], 2)
_LONGEST_NAME = 200


class _Budget:
    """A stream that refuses to go past the limit on a pickle's size, whatever length is asked for."""

    def __init__(self, stream: IO[bytes], path: Path, size: int) -> None:
        self._stream, self._path, self._left, self._size = stream, path, limits.PICKLE_BYTES, size

    def read(self, size: int) -> bytes:
        self._left -= size
        if self._left < 0 and size <= self._size:
            raise limits.exceeded(f"{quote(self._path)} has a pickle of over {limits.PICKLE_BYTES >> 20} MiB")
        if size > self._size or len(data := self._stream.read(size)) < size:
            raise truncated(self._path, "its pickle ends early")
        return data

    def readline(self) -> bytes:
        line = self._stream.readline(self._left + 1)
        self._left -= len(line)
        return line if line.endswith(b"\n") else line + self.read(1)


class _Machine:
    def __init__(self, load_persistent: Callable[[object], object]) -> None:
        self._load_persistent = load_persistent
        self.stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: dict[int, object] = {}
        # Steps, and a charge for what a step copies: a memo lets a few bytes reuse a large value many times.
        self.work = 0

    def _since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._outer_stacks.pop()
        return items

    def _take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _call(self, function: object, arguments: object) -> None:
        result = stand_ins.call(function, arguments)
        if isinstance(result, Object) and result.pairs:
            self.work += len(result.pairs)
        elif isinstance(result, Tensor | Unconvertible):
            self.work += 2 * (len(result.shape) if isinstance(result, Tensor) else limits.RANK)
        self.stack.append(result)

    def _append(self, items: list[Any]) -> None:
        target = self.stack[-1]
        (target if isinstance(target, list) else target.items).extend(items)

    def _set_items(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if target.pairs is None:
            target.pairs = []
        target.pairs.extend(zip(items[::2], items[1::2], strict=True))

    def _build(self, state: object) -> None:
        target = self.stack[-1]
        if isinstance(target, Object):
            target.state = state
        elif not isinstance(target, Unconvertible):
            # torch would let the state replace a tensor's data.
            self.stack[-1] = (
                stand_ins.NEEDS_TORCH if isinstance(target, Tensor) else Object("object", target, state)
            )

    def step(self, opcode: str, argument: Any) -> None:
        if opcode in _LITERALS:
            self.stack.append(argument)
            return
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                if argument is not None and not 0 <= argument < 2**32:
                    raise ValueError("a memo index is out of range")
                self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                self.stack.append(self._memo[argument])
            case "MARK":
                self._outer_stacks.append(self.stack)
                self.stack = []
            case "TUPLE" | "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                items = self._since_mark() if opcode == "TUPLE" else self._take(_TUPLES[opcode])
                self.stack.append(tuple(items))
            case "REDUCE" | "NEWOBJ":
                self._call(*self._take(2))
            case "NEWTRUE" | "NEWFALSE":
                self.stack.append(opcode == "NEWTRUE")
            case "BINPERSID" | "PERSID":
                self.stack.append(self._load_persistent(self.stack.pop() if argument is None else argument))
            case "EMPTY_DICT" | "DICT":
                items = self._since_mark() if opcode == "DICT" else []
                self.stack.append(Object("dict"))
                self._set_items(items)
            case "SETITEM" | "SETITEMS":
                self._set_items(self._take(2) if opcode == "SETITEM" else self._since_mark())
            case "EMPTY_LIST" | "LIST":
                items = self._since_mark() if opcode == "LIST" else []
                self.stack.append(items)
            case "EMPTY_SET" | "FROZENSET":
                items = self._since_mark() if opcode == "FROZENSET" else []
                self.stack.append(Object("set", items=items))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                self._append(self._take(1) if opcode == "APPEND" else self._since_mark())
            case "GLOBAL":
                self.stack.append(_name(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                self.stack.append(_name(*self._take(2)))
                self.work += len(self.stack[-1].dotted) // 8
            case "BUILD":
                self._build(self.stack.pop())
            case "NEWOBJ_EX":
                self._call(*self._take(3)[:2])
            case "INST" | "OBJ":
                items = self._since_mark()
                function = _name(*argument.split(" ", 1)) if opcode == "INST" else items.pop(0)
                self._call(function, tuple(items))
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                # Python 2's strings are bytes, which torch reads as UTF-8.
                self.stack.append(argument.encode("latin-1").decode("utf-8", "surrogateescape"))
            case "EXT1" | "EXT2" | "EXT4":
                self.stack.append(Name(f"extension {argument}"))
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._since_mark()
            case "DUP":
                self.stack.append(self.stack[-1])
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                raise ValueError(f"{opcode} refers to data outside the file")


def _name(module: object, name: object) -> Name:
    if not isinstance(module, str) or not isinstance(name, str):
        raise ValueError("a class's name is not text")
    return Name(f"{module[:_LONGEST_NAME]}.{name[:_LONGEST_NAME]}")


def unpickle(stream: IO[bytes], size: int, path: Path, load_persistent: Callable[[object], object]) -> object:
    """Reads one pickle from a stream of `size` bytes, and leaves the stream at its end.

    `load_persistent` resolves references to storages, and raises ValueError for a bad one.
    """
    machine = _Machine(load_persistent)
    try:
        for opcode, argument, _ in pickletools.genops(cast(IO[bytes], _Budget(stream, path, size))):
            machine.step(opcode.name, argument)
            machine.work += _COSTS.get(opcode.name, 1)
            if machine.work > limits.PICKLE_INSTRUCTIONS:
                raise limits.exceeded(
                    f"{quote(path)} has a pickle of over {limits.PICKLE_INSTRUCTIONS:,} steps"
                )
        return machine.stack.pop()
    except CheckpointError:
        raise
    except ValueError as error:
        raise damaged(path, f"its pickle is not valid ({str(error)[:300]})") from error
    except (LookupError, AttributeError, TypeError) as error:
        raise damaged(path, "its pickle uses a value that it never made") from error
