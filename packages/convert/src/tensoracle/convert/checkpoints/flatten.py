"""Names the tensors of a checkpoint, and accounts for everything else. No I/O."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensoracle.convert.checkpoints import limits
from tensoracle.convert.checkpoints.containers import Modules, Pairs, mapping_pairs, sequence_items
from tensoracle.convert.checkpoints.errors import CheckpointError, quote
from tensoracle.convert.checkpoints.partitions import find_optimizer_partition, find_placeholders
from tensoracle.convert.checkpoints.tree import Name, Object, Tensor, TypedStorage, Unconvertible

_MOST_SEARCHED = 2 * limits.PICKLE_INSTRUCTIONS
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


class _Reach(enum.IntEnum):
    """What a walk enters, each with all before it. A checkpoint gets the first that finds a tensor."""

    TEXT_KEYS = enum.auto()
    WAY_TO_SELECTION = enum.auto()
    MODULES = enum.auto()
    EVERYTHING = enum.auto()


def _describe(value: object, modules: Modules) -> str:
    if isinstance(value, Object):
        if modules.attributes(value) is not None:
            return f"a whole pickled model ({value.type_name})"
        return _FRIENDLY.get(".".join(value.type_name.split(".")[-2:]), value.type_name)
    if isinstance(value, Name):
        return f"a reference to {value.dotted}"
    if isinstance(value, TypedStorage):
        return "a bare storage"
    if isinstance(value, Tensor | Unconvertible):
        return "a bare tensor"
    return "None" if value is None else type(value).__name__


class _Walk:
    def __init__(self, select: str | None, prefixes: Sequence[str], reach: _Reach) -> None:
        self._reach, self._modules = reach, Modules()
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
        reach = _Reach.EVERYTHING if not selected and self._reach > _Reach.TEXT_KEYS else self._reach
        if (pairs := mapping_pairs(value)) is not None:
            self._visit_entries(value, pairs, keys, selected, integers=reach is _Reach.EVERYTHING)
        elif keys and isinstance(value, Tensor | Unconvertible):
            if selected:
                self._add(value, keys, path)
        elif reach >= _Reach.MODULES and isinstance(value, Object) and self._modules.attributes(value):
            members = self._modules.members(value)
            present = [pair for pair in members if pair[1] is not None]
            self._entries += len(members) - len(present)
            self._visit_entries(value, present, keys, selected, integers=False)
        elif reach is _Reach.EVERYTHING and (items := sequence_items(value)) is not None:
            self._visit_sequence(value, items, keys, selected)
        else:
            self.leave_out(path, _describe(value, self._modules), value)

    def _visit_sequence(
        self, sequence: object, items: Sequence[object], keys: tuple[str, ...], selected: bool
    ) -> None:
        """One with no tensor, such as a history of losses, is left out whole."""
        path = ".".join(keys)
        if not selected or self._count_tensors(sequence) or self._searched >= _MOST_SEARCHED:
            self._visit_entries(sequence, list(enumerate(items)), keys, selected, integers=True)
        else:
            self.result.left_out.append(LeftOut(path, _describe(sequence, self._modules)))

    def _visit_entries(
        self, mapping: object, pairs: Pairs, keys: tuple[str, ...], selected: bool, *, integers: bool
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
            elif integers and type(key) is int and key.bit_length() <= 64:
                self.visit(value, (*keys, str(key)))
            else:
                unnamed.append(value)
        self._ancestors.remove(id(mapping))
        if unnamed and selected:
            what = "1 entry whose key is" if len(unnamed) == 1 else f"{len(unnamed):,} entries whose keys are"
            self.leave_out(".".join(keys), f"{what} not text", unnamed)

    def leave_out(self, path: str, what: str, value: object) -> None:
        self.result.left_out.append(LeftOut(path, what, self._count_tensors(value)))

    def _count_tensors(self, value: object) -> int:
        pending, seen, count = [value], set(), 0
        # It stops short where shared containers would make it slow.
        while pending and self._searched < _MOST_SEARCHED:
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
        return count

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
    fullest = max(left_out, key=lambda entry: entry.tensor_count, default=None)
    if fullest and fullest.tensor_count:
        return CheckpointError(
            f"no tensors were found in the mappings, lists or modules of {label}, only {str(fullest)[:300]}; "
            "save a mapping such as `{'name': tensor}`",
            kind="no_tensors",
        )
    return CheckpointError(
        f"no tensors were found in {label}; check that it is the file with the weights (--list shows its content)",
        kind="no_tensors",
    )


def flatten(root: object, label: str, select: str | None, prefixes: Sequence[str]) -> Flattened:
    """`label` names the checkpoint in messages. Raises CheckpointError for a cycle, a limit or a bad `select`."""
    for reach in _Reach:
        if reach is _Reach.WAY_TO_SELECTION and select is None:
            continue
        walk = _Walk(select, prefixes, reach)
        walk.visit(root, ())
        result = walk.result
        if result.tensors or result.problems:
            break
    if not walk.selected_any and not result.left_out:
        top = mapping_pairs(root) or enumerate(sequence_items(root) or ())
        keys = [
            quote(str(key)) for key, _ in top if isinstance(key, str) or (type(key) is int and key >> 64 == 0)
        ]
        known = ", ".join(keys[:12]) + (", ..." if len(keys) > 12 else "")
        raise CheckpointError(f"{label} has nothing at {select!r}; its top level has {known}", kind="select")
    partition = (
        find_optimizer_partition(root, label) if reach is _Reach.EVERYTHING and select is None else None
    )
    if problem := partition or find_placeholders(root, result.tensors, label):
        result.problems.insert(0, problem)
    if not result.tensors and not result.problems:
        result.problems.append(_nothing_found(label, result.left_out))
    return result
