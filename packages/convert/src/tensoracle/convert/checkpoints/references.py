"""The persistent ids by which a checkpoint's pickle refers to storages."""

import re
from collections.abc import Callable

from tensoracle.convert.checkpoints.errors import quote
from tensoracle.convert.checkpoints.stand_ins import is_count
from tensoracle.convert.checkpoints.tree import Name, Storage, TypedStorage, element_size

_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
    "QInt8Storage": "qint8",
    "QUInt8Storage": "quint8",
    "QInt32Storage": "qint32",
    "QUInt4x2Storage": "quint4x2",
    "QUInt2x4Storage": "quint2x4",
    "UntypedStorage": "uint8",
    "_UntypedStorage": "uint8",
}
# Protocol 0 can only hold an id as text, so it has the tuple's repr.
_AS_TEXT = re.compile(r"\('storage', <class '([\w.]+)'>, '(\w+)', '([\w:]+)', (\d+)(?:, None)?\)")
_MODULE_AS_TEXT = re.compile(r"\('module', <class '([^']+)'>")


def resolve(identifier: object, find: Callable[[str, int, int], Storage]) -> object:
    """What an id stands for. `find(key, size in bytes, element size)` gives a storage. Raises ValueError."""
    if isinstance(identifier, str):
        if match := _AS_TEXT.fullmatch(identifier[:500]):
            identifier = ("storage", Name(match[1]), match[2], match[3], int(match[4]))
        elif match := _MODULE_AS_TEXT.match(identifier[:500]):
            identifier = ("module", Name(match[1]))
    if isinstance(identifier, tuple) and len(identifier) <= 6:
        match identifier:
            case ("module", Name() as model_class, *_):
                return model_class
            # The location, such as "cuda:3", says nothing about the bytes.
            case ("storage", Name(dotted), str(key), _, count, *view) if is_count(count):
                if not (dtype := _DTYPES.get(dotted.rpartition(".")[2])):
                    raise ValueError(f"{quote(dotted)} is not a known storage; try --use-torch")
                width = element_size(dtype)
                start, length = _part(view[0] if view else None, count)
                return TypedStorage(find(key, count * width, width), dtype, start * width, length * width)
    raise ValueError("it refers to something other than a storage")


def _part(view: object, count: int) -> tuple[int, int]:
    """Before torch 1.0, a storage could be a view of another."""
    match view:
        case None:
            return 0, count
        case (_, int(start), int(length)) if is_count(start) and is_count(length) and start + length <= count:
            return start, length
    raise ValueError("a view of a storage lies outside it")
