"""What one side of a comparison holds, by name, and how the two sides' names are made to meet."""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tensoracle.compare import raw
from tensoracle.compare.raw import RawDump, RawRules
from tensoracle.compare.unread import TENSOR_FORMATS
from tensoracle.core import ArgumentError, TensoracleError
from tensoracle.core.tensor_files import OpenArchives, SavedTensor, has_known_header, list_tensors

_SUFFIXES = (".npy", ".npz", ".safetensors")
_UNREAD_MEMBERS = (".npz", ".safetensors", *TENSOR_FORMATS)
_UNTYPED = "a raw dump of unknown type; name it with --raw-dtype"
Source = SavedTensor | RawDump


@dataclass
class Side:
    root: Path
    tensors: dict[str, Source] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)
    """The reason for each path within the root."""

    def pass_over(self, path: Path, reason: str) -> None:
        if path == self.root:
            raise ArgumentError(f"{str(path)!r} is {reason}")
        self.unread[path.relative_to(self.root).as_posix()] = reason


def _raise(error: OSError) -> None:
    raise error


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        # A link back to a folder on the way here, such as `latest -> .`, would be followed without end.
        within = Path(parent).relative_to(folder)
        above = {os.path.realpath(folder / way) for way in (within, *within.parents)} if folders else set()
        shown = (name for name in sorted(folders) if not name.startswith("."))
        folders[:] = [name for name in shown if os.path.realpath(Path(parent, name)) not in above]
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


def _refuse_zipped_folder(path: Path, archives: OpenArchives) -> None:
    """Only an archive's .npy members are read, so a difference in any other would pass."""
    for member in map(PurePosixPath, archives[path].namelist()):
        if member.suffix.lower() in _UNREAD_MEMBERS and not member.name.startswith("."):
            raise ArgumentError(
                f"{str(path)!r} also holds {str(member)!r}, which is not read there; unpack it, and compare the folder"
            )


def _tensors_in(path: Path, side: Side, archives: OpenArchives) -> list[SavedTensor]:
    """In a folder, only a file whose suffix promises tensors is an error if it has none."""
    suffix = path.suffix.lower()
    if path == side.root or suffix in _SUFFIXES:
        tensors = list_tensors(path, archives)
        if suffix == ".zip" and zipfile.is_zipfile(path):
            _refuse_zipped_folder(path, archives)
        return tensors
    if suffix not in (".json", *raw.SUFFIXES) or path.name.endswith(".index.json"):
        pickled = suffix in (".pt", ".pth", ".pkl")
        side.pass_over(path, "a pickle, which is never loaded" if pickled else "not a format for tensors")
        return []
    try:
        return list_tensors(path, archives)
    except (TensoracleError, OSError) as error:
        side.pass_over(path, str(error).removeprefix(f"{str(path)!r} is "))
        return []


def list_side(root: Path, qualify: bool, archives: OpenArchives) -> Side:
    """With `qualify`, a key gets its file's name in front. Raises ArgumentError."""
    side, dumps, folder = Side(root), [], root.is_dir()
    for path in _files_under(root) if folder else [root]:
        stem = path.relative_to(root).with_suffix("").as_posix() if folder else path.stem
        if path.suffix.lower() in raw.SUFFIXES and path.is_file() and not has_known_header(path):
            dumps.append(raw.describe(path, stem))
            continue
        for saved in _tensors_in(path, side, archives):
            name = stem if saved.key is None else f"{stem}/{saved.key}" if qualify else saved.key
            if name in side.tensors:
                raise ArgumentError(
                    f"{str(side.tensors[name].path)!r} and {str(path)!r} both give a tensor named {name!r}; "
                    "compare one of those files instead"
                )
            side.tensors[name] = saved
    for dump in dumps:
        if (first := side.tensors.setdefault(dump.name, dump)) is not dump:
            side.pass_over(dump.path, f"a raw dump, whose name {first.path.name} has too")
    if not side.tensors:
        others = f"; it has {', '.join(list(side.unread)[:8])}" if side.unread else ""
        raise ArgumentError(f"{str(root)!r} holds no tensors in a form that can be read{others}")
    return side


def _lone_file_takes_the_name(side: Side, other: Side) -> bool:
    """The name of a .npy file or a dump, given by itself, says nothing about its array."""
    if len(side.tensors) != 1 or len(other.tensors) != 1:
        return False
    (source,) = side.tensors.values()
    if source.path != side.root or (isinstance(source, SavedTensor) and source.key is not None):
        return False
    side.tensors = dict.fromkeys(other.tensors, source)
    return True


def _dumps_take_their_names(side: Side, other: Side) -> None:
    """A file's name cannot hold every character of a tensor's, and the others are written as "_"."""
    spelled = {re.sub(r"[^\w.,-]", "_", name): name for name in other.tensors if name not in side.tensors}
    side.tensors = {
        spelled.get(name, name) if isinstance(source, RawDump) and name not in other.tensors else name: source
        for name, source in side.tensors.items()
    }


def _describe_dumps(sides: Iterable[Side], rules: RawRules) -> None:
    names: set[str] = set()
    for side in sides:
        for name, source in side.tensors.items():
            if isinstance(source, RawDump):
                side.tensors[name] = rules.apply(source, name)
                names |= {name, source.name}
    rules.require_use(names)


def _runners(side: Side) -> list[str]:
    saved = (source for source in side.tensors.values() if isinstance(source, SavedTensor))
    return list(
        dict.fromkeys(source.runner for source in saved if source.runner and source.path == side.root)
    )


def _has_type(source: Source | None) -> bool:
    return isinstance(source, SavedTensor) or (source is not None and source.dtype is not None)


def pair_up(candidate: Side, reference: Side, rules: RawRules) -> None:
    """Renames tensors so that counterparts meet, and passes over the dumps that nothing gives a type."""
    both = (candidate, reference), (reference, candidate)
    if not _lone_file_takes_the_name(candidate, reference):
        _lone_file_takes_the_name(reference, candidate)
    for side, other in both:
        _dumps_take_their_names(side, other)
    _describe_dumps((candidate, reference), rules)
    for side, other in both:
        if _runners(side) and not _runners(other):
            other.tensors = {
                f"{run}/{name}": one for run in _runners(side) for name, one in other.tensors.items()
            }
    for side, other in both:
        for name, source in list(side.tensors.items()):
            if not _has_type(source) and not _has_type(other.tensors.get(name)):
                side.pass_over(side.tensors.pop(name).path, _UNTYPED)
