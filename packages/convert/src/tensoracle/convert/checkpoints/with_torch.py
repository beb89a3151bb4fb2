"""The two sources that need torch: a state dict in memory, and a file that only torch can read."""

import importlib
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from tensoracle.convert.checkpoints import stand_ins
from tensoracle.convert.checkpoints.errors import CheckpointError, quote
from tensoracle.convert.checkpoints.formats import Format
from tensoracle.convert.checkpoints.records import SourceFile
from tensoracle.convert.checkpoints.tree import Checkpoint, Object, Tensor, Unconvertible, extent
from tensoracle.convert.checkpoints.zip_format import Archive

_CHUNK = 4 << 20
_MODULE_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "_packed_params")


def _import_torch() -> Any:
    extra = "install 'tensoracle-convert[torch]'"
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise CheckpointError(f"this source needs torch ({error}); {extra}", kind="needs_torch") from error
    # Before 2.6, a file could run code in spite of weights_only=True (CVE-2025-32434).
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 6):
        raise CheckpointError(f"torch is {torch.__version__}, not 2.6 or later; {extra}", kind="needs_torch")
    return torch


class _TorchStorage:
    """The bytes that one tensor spans, on any device."""

    big_endian = False

    def __init__(self, torch: Any, tensor: Any, size: int) -> None:
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        self._bytes = whole[tensor.storage_offset() * tensor.element_size() :][:size]
        self.size = len(self._bytes)

    def open(self, spool_folder: Path | None) -> AbstractContextManager["_TorchStorage"]:
        return nullcontext(self)

    def chunks(self) -> Iterator[memoryview]:
        return (self.span(start, _CHUNK) for start in range(0, self.size, _CHUNK))

    def span(self, offset: int, size: int) -> memoryview:
        return memoryview(self._bytes[offset : offset + size].cpu().numpy())


def _tensor(torch: Any, value: Any) -> Tensor | Unconvertible:
    if value.is_meta or torch.nn.parameter.is_lazy(value):
        return stand_ins.NO_DATA
    if value.is_nested:
        return stand_ins.NESTED
    if value.is_quantized:
        return stand_ins.QUANTIZED
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return stand_ins.WRAPPER
    if value.layout != torch.strided:
        return stand_ins.SPARSE
    if value.device.type not in ("cpu", "cuda"):
        value = value.cpu()
    dtype, shape, strides = str(value.dtype).removeprefix("torch."), tuple(value.shape), tuple(value.stride())
    if refusal := stand_ins.check_dtype(dtype, shape):
        return refusal
    size = extent(dtype, shape, strides)
    storage = _TorchStorage(torch, value, size)
    # FSDP frees a parameter's storage and keeps its shape.
    if storage.size < size:
        return stand_ins.NO_DATA
    return Tensor(storage, dtype, 0, shape, strides, value.is_neg(), value.is_conj())


def from_memory(root: object) -> Checkpoint:
    """Mirrors live objects as a checkpoint's inert data. Tensors are not copied."""
    torch = _import_torch()
    # The originals are kept so that their ids stay theirs.
    mirrors: dict[int, tuple[object, object]] = {}
    unfilled: list[tuple[Any, Any]] = []
    gpus = set()

    def mirror(value: object) -> object:
        if value is None or isinstance(value, str | int | float | bytes):
            return value
        if id(value) not in mirrors:
            made: object
            name = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
            if isinstance(value, torch.Tensor):
                made = _tensor(torch, value)
                gpus.update([value.device] if value.is_cuda else [])
            elif isinstance(value, torch.nn.Module):
                tables = {table: getattr(value, table) for table in _MODULE_TABLES if hasattr(value, table)}
                made = Object(name, state=mirror(tables))
            else:
                made = Object("dict" if isinstance(value, Mapping) else name)
                unfilled.append((value, made))
            mirrors[id(value)] = value, made
        return mirrors[id(value)][1]

    result = mirror(root)
    while unfilled:
        value, made = unfilled.pop()
        if isinstance(value, Mapping):
            made.pairs = [(mirror(key), mirror(item)) for key, item in value.items()]
        elif isinstance(value, list | tuple | set):
            made.items = [mirror(item) for item in value]
    # Other threads will copy the tensors, and know nothing of the caller's stream.
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    return Checkpoint(result)


def load_with_torch(path: Path, form: Format) -> Checkpoint:
    """torch's restricted loader, after the checksums that it skips."""
    torch = _import_torch()
    source, checksummed, mappable = SourceFile(path), False, False
    with source.open() as file:
        if form == "zip":
            archive = Archive(source, file)
            checksummed, records = archive.checksummed, archive.records()
            mappable = all(record.deflated_size is None for record in records)
            for record in records:
                with record.open(None) as reader:
                    for _ in reader.chunks():
                        pass
        try:
            # torch goes by the suffix of a path, and maps nothing but a path.
            mapped = mappable and path.suffix != ".safetensors"
            file.seek(0)
            root = torch.load(
                str(path) if mapped else file, map_location="cpu", weights_only=True, mmap=mapped
            )
        except Exception as error:
            # The rest of torch's message advises unrestricted loading.
            cause = re.search(r"WeightsUnpickler error:\s*(.*?)(?:\. |\n|$)", str(error))
            detail = cause[1] if cause else str(error).partition("\n")[0]
            raise CheckpointError(
                f"torch's restricted loader refused {quote(path)}: {detail[:300]}. "
                "Convert it without --use-torch, which leaves such objects out.",
                kind="torch_refused",
            ) from error
    return Checkpoint(from_memory(root).root, (path,), checksummed)
