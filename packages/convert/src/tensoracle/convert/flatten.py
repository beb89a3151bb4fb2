"""Names the tensors of a checkpoint, and accounts for everything else. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tensoracle.convert import limits
from tensoracle.convert.errors import CheckpointError, quote
from tensoracle.convert.tree import Name, Object, Tensor, TypedStorage, Unconvertible

_SAVE_STATE_DICT = "where its code is installed, save its weights with `torch.save(model.state_dict(), path)`"
_WHOLE_MODEL = "a whole pickled model"
_USER_DICTS = ("collections.UserDict", "UserDict.IterableUserDict", "UserDict.UserDict")
_FRIENDLY = {"multiarray.scalar": "NumPy scalar", "multiarray._reconstruct": "NumPy array"}
_FRIENDLY |= {"numeric._frombuffer": "NumPy array", "_codecs.encode": "bytes"}


@dataclass(frozen=True)
class LeftOut:
    """Something that is not written: its path in the checkpoint, what it is, and the tensors within it."""

    name: str
    what: str
    tensor_count: int = 0

    def __str__(self) -> str:
        plural = "" if self.tensor_count == 1 else "s"
        holding = f", holding {self.tensor_count:,} tensor{plural}" if self.tensor_count else ""
        return f"{self.name or '(top level)'}: {self.what}{holding}"


@dataclass
class Flattened:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    left_out: list[LeftOut] = field(default_factory=list)
    problems: list[CheckpointError] = field(default_factory=list)
    """Each prevents a conversion, but not a listing."""
    unused_prefixes: list[str] = field(default_factory=list)


def _pairs(value: object) -> list[tuple[object, object]] | None:
    """The entries of a mapping of any class, else None."""
    if not isinstance(value, Object):
        return None
    if value.type_name in _USER_DICTS and isinstance(value.state, Object):
        data = next((item for key, item in (value.state.pairs or [])[:8] if key == "data"), None)
        return data.pairs if isinstance(data, Object) else None
    return value.pairs


def _describe(value: object) -> str:
    if isinstance(value, Object):
        attributes = value.state.pairs if isinstance(value.state, Object) else None
        if any(key == "_modules" for key, _ in (attributes or [])[:200]):
            return f"{_WHOLE_MODEL} ({value.type_name})"
        return _FRIENDLY.get(".".join(value.type_name.split(".")[-2:]), value.type_name)
    if isinstance(value, Name):
        return f"a reference to {value.dotted}"
    if isinstance(value, TypedStorage):
        return "a bare storage"
    if isinstance(value, Tensor | Unconvertible):
        return "a bare tensor"
    return "None" if value is None else type(value).__name__


class _Walk:
    def __init__(self, select: str | None, prefixes: Sequence[str]) -> None:
        self.result = Flattened(unused_prefixes=list(dict.fromkeys(prefixes)))
        self.selected_any = False
        self._select, self._prefixes = select, prefixes
        self._origins: dict[str, tuple[str, ...]] = {}
        self._ancestors: set[int] = set()
        self._entries = self._name_bytes = self._searched = 0

    def visit(self, value: object, keys: tuple[str, ...]) -> None:
        path = ".".join(keys)
        self._name_bytes += len(path)
        if self._name_bytes > limits.HEADER_BYTES:
            raise limits.exceeded(f"the checkpoint has over {limits.HEADER_BYTES:,} bytes of names")
        selected = self._select is None or f"{path}.".startswith(f"{self._select}.")
        if not selected and keys and not f"{self._select}.".startswith(f"{path}."):
            return
        self.selected_any |= selected
        if (pairs := _pairs(value)) is not None:
            self._visit_mapping(value, pairs, keys, selected)
        elif keys and isinstance(value, Tensor | Unconvertible):
            if selected:
                self._add(value, keys, path)
        else:
            self.leave_out(path, _describe(value), value)

    def _visit_mapping(
        self, mapping: object, pairs: list[tuple[object, object]], keys: tuple[str, ...], selected: bool
    ) -> None:
        if id(mapping) in self._ancestors:
            raise CheckpointError(
                f"the mapping at {quote('.'.join(keys))} is cyclic: it contains itself, so its names never end; "
                "save it without the cycle, or --select a part",
                kind="cycle",
            )
        if len(keys) >= limits.NESTING:
            raise limits.exceeded(f"the checkpoint nests mappings over {limits.NESTING} deep")
        self._entries += len(pairs)
        if self._entries > limits.ENTRIES:
            raise limits.exceeded(f"the checkpoint's mappings expand to over {limits.ENTRIES:,} entries")
        self._ancestors.add(id(mapping))
        unnamed = []
        for key, value in pairs:
            if isinstance(key, str):
                self.visit(value, (*keys, key))
            else:
                unnamed.append(value)
        self._ancestors.remove(id(mapping))
        if unnamed and selected:
            what = "1 entry whose key is" if len(unnamed) == 1 else f"{len(unnamed):,} entries whose keys are"
            self.leave_out(".".join(keys), f"{what} not text", unnamed)

    def leave_out(self, path: str, what: str, value: object) -> None:
        pending, seen, count = [value], set(), 0
        # The count is a courtesy, so it stops short where shared containers would make it slow.
        while pending and self._searched < 2 * limits.PICKLE_INSTRUCTIONS:
            item = pending.pop()
            if not isinstance(item, Tensor | Unconvertible | Object | list | tuple) or id(item) in seen:
                continue
            if isinstance(item, Tensor | Unconvertible):
                count += 1
                continue
            seen.add(id(item))
            inside = (
                [item.arguments, item.state, item.pairs, item.items] if isinstance(item, Object) else item
            )
            self._searched += len(inside)
            pending += inside
        self.result.left_out.append(LeftOut(path, what, count))

    def _rename(self, path: str, keys: tuple[str, ...]) -> str:
        name = path
        if self._select is not None:
            name = keys[-1] if path == self._select else path.removeprefix(f"{self._select}.")
        for prefix in self._prefixes:
            if name.startswith(prefix) and prefix in self.result.unused_prefixes:
                self.result.unused_prefixes.remove(prefix)
            name = name.removeprefix(prefix)
        return name

    def _add(self, tensor: Tensor | Unconvertible, keys: tuple[str, ...], path: str) -> None:
        name = self._rename(path, keys)
        if isinstance(tensor, Unconvertible):
            kind, problem = tensor.kind, f"tensor {quote(path)} {tensor.reason}"
        elif name in self._origins:
            first, second = (
                "".join(f"[{quote(key)}]" for key in each) for each in (self._origins[name], keys)
            )
            kind = "duplicate_name"
            problem = f"names clash: {first} and {second} both become {quote(name)}; rename or --select one"
        elif name == "__metadata__":
            kind, problem = (
                "reserved_name",
                f"safetensors reserves the name {quote(name)}; rename that tensor",
            )
        elif name.encode(errors="replace").decode() != name:
            kind, problem = "reserved_name", f"safetensors needs UTF-8 names; rename the tensor {quote(name)}"
        else:
            self._origins[name], self.result.tensors[name] = keys, tensor
            return
        self.result.problems.append(CheckpointError(problem, kind=kind))


def _nothing_found(label: str, left_out: list[LeftOut]) -> CheckpointError:
    for entry in left_out:
        if entry.what.startswith(_WHOLE_MODEL):
            verb = f"holds, at {quote(entry.name)}," if entry.name else "is"
            return CheckpointError(
                f"{label} {verb} {entry.what}, not a state dict; {_SAVE_STATE_DICT}", kind="whole_model"
            )
    fullest = max(left_out, key=lambda entry: entry.tensor_count, default=None)
    if fullest and fullest.tensor_count:
        return CheckpointError(
            f"no tensors were found under text keys in {label}, only {str(fullest)[:300]}; "
            "save a mapping such as `{'name': tensor}`",
            kind="no_tensors",
        )
    return CheckpointError(
        f"no tensors were found in {label}; check that it is the file with the weights (--list shows its content)",
        kind="no_tensors",
    )


def flatten(root: object, label: str, select: str | None, prefixes: Sequence[str]) -> Flattened:
    """`label` names the checkpoint in messages. Raises CheckpointError for a cycle, a limit or a bad `select`."""
    walk = _Walk(select, prefixes)
    walk.visit(root, ())
    result = walk.result
    if not walk.selected_any and not result.left_out:
        keys = [quote(key) for key, _ in _pairs(root) or [] if isinstance(key, str)]
        known = ", ".join(keys[:12]) + (", ..." if len(keys) > 12 else "")
        raise CheckpointError(f"{label} has nothing at {select!r}; its top level has {known}", kind="select")
    if not result.tensors and not result.problems:
        result.problems.append(_nothing_found(label, result.left_out))
    return result
