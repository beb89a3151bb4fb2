"""A cache folder, and the read-only layers in front of it."""

import json
import os
from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from tensoracle.cache.archive import read_archive, write_archive
from tensoracle.cache.entries import (
    SHORT_KEY,
    CachedEntry,
    Difference,
    EntryDetails,
    Verification,
    as_time,
    entry_from,
    inspect_file,
    is_digest,
    require_one_key,
    sample_verdicts,
    select,
)
from tensoracle.cache.parcel import Parcel, gather, report_pruned
from tensoracle.cache.prune import PrunePlan, PruneReport, encode_rule, make_plan
from tensoracle.cache.triton import TritonModel, write_repository
from tensoracle.core import (
    ArgumentError,
    CacheMissError,
    CorruptEngineError,
    MissingFileError,
    TensoracleError,
    _native,
)
from tensoracle.core.paths import PathLike, path_list, user_path


def _locate(folder: str | None) -> dict[str, Any]:
    if folder is not None and any(c == "\0" or "\ud800" <= c <= "\udfff" for c in folder):
        raise ArgumentError(f"the path of a cache must be valid UTF-8 with no NUL: {folder!a}")
    located: dict[str, Any] = json.loads(_native.locate_cache(folder))
    return located


def _problem_of(path: Path) -> str | None:
    try:
        if path.suffix != ".so":
            inspect_file(path, verify=True)
        elif _native.digest_file(path) != path.stem:
            return f"{os.fspath(path)!r} does not have the digest that its name says"
    except MissingFileError:
        raise
    except TensoracleError as error:
        return str(error)
    return None


class Cache:
    """The cache that an open with the same `cache_dir` and `cache_layers` would use. Creating it creates nothing.

    No method needs a GPU, TensorRT or weights, or changes an entry's time of use. A selector is an entry's name
    or the start of its key. One that matches nothing raises CacheMissError, and an ambiguous one ArgumentError.
    """

    def __init__(
        self, cache_dir: PathLike | None = None, *, cache_layers: PathLike | Iterable[PathLike] | None = None
    ) -> None:
        located = _locate(None if cache_dir is None else path_list([cache_dir], "cache_dir")[0])
        layers = located["layers"]
        if cache_layers is not None:
            layers = [_locate(layer)["path"] for layer in path_list(cache_layers, "cache_layers") if layer]
        self._named = cache_dir is not None
        self.path = Path(located["path"])
        self.layers = tuple(Path(layer) for layer in layers if layer != located["path"])

    def __repr__(self) -> str:
        return f"Cache({os.fspath(self.path)!r})"

    def _options(self, **more: object) -> str:
        return json.dumps({"cache_dir": self.path, "cache_layers": self.layers} | more, default=os.fspath)

    def entries(self, *selectors: str) -> list[CachedEntry]:
        """The chosen entries, or all: those of each layer and then the cache's own, each by name and key."""
        # A whole key needs only its own files to be read.
        whole_key = selectors[0] if len(selectors) == 1 and is_digest(selectors[0]) else None
        listed = json.loads(_native.cache_list(self._options(key=whole_key)))["entries"]
        if whole_key and not listed:
            listed = json.loads(_native.cache_list(self._options()))["entries"]
        entries = list(map(entry_from, listed))
        return select(entries, selectors, repr(os.fspath(self.path))) if selectors else entries

    def _is_path(self, selector: PathLike) -> bool:
        """A file that is not named *.engine gives way to an entry that the same text selects."""
        if not isinstance(selector, str):
            return True
        if selector.endswith(".engine"):
            return os.path.lexists(user_path(selector))
        return os.path.isfile(os.path.expanduser(selector)) and not any(
            entry.name == selector or entry.key.startswith(selector.lower()) for entry in self.entries()
        )

    def side_files(self, entry: CachedEntry) -> tuple[Path, ...]:
        """The entry's side files. One in a layer has some there, and newer ones in the writable cache."""
        if not entry.read_only:
            return entry.side_files
        own = (self.path / "engines").glob(f"{entry.path.stem}.{'[0-9a-f]' * 16}.*")
        return (*entry.side_files, *sorted(path for path in own if path.suffix in (".kernels", ".check")))

    def show(self, selector: PathLike) -> EntryDetails:
        """The whole header of one entry, or of the engine file at a path. Raises CorruptEngineError."""
        side_files: tuple[Path, ...] = ()
        if self._is_path(selector):
            path = user_path(selector).absolute()
        else:
            matches = self.entries(str(selector))
            require_one_key(matches, str(selector))
            entry = min(matches, key=lambda match: match.problem is not None)
            path, side_files = entry.path, self.side_files(entry)
        facts = inspect_file(path)
        header = facts["header"]
        if header["kind"] != "engine":
            raise CorruptEngineError(
                f"{os.fspath(path)!r} holds {header['kind']!r}, not an engine", kind="foreign"
            )
        notes = header["build"].get("notes", {})
        return EntryDetails(
            name=header["identity"]["name"],
            key=header["key"],
            path=path,
            size=facts["size"],
            last_use=as_time(path.stat().st_mtime),
            workspace_limit=header["identity"]["settings"].get("workspace_limit"),
            weights=tuple(Path(record["path"]) for record in header["build"].get("weights", ())),
            identity=header["identity"],
            io=header["io"],
            build=header["build"],
            samples=len(header.get("samples", ())),
            verdicts=sample_verdicts(side_files, facts["checksum"]),
            side_files=side_files,
            weight_bytes=notes.get("weight_bytes"),
            activation_bytes=notes.get("activation_bytes"),
            keep_fp32=tuple(notes.get("keep_fp32", ())),
        )

    def diff(self, before: PathLike, after: PathLike) -> list[Difference]:
        """The fields in which the identities of two entries, or engine files, differ."""
        identities = (json.dumps(self.show(selector).identity) for selector in (before, after))
        return [Difference(**found) for found in json.loads(_native.cache_diff(*identities))]

    def _require_folders(self) -> None:
        # Behind layers, the default cache is made only when something is first written to it.
        for folder in self.layers if self.layers and not self._named else (*self.layers, self.path):
            if not folder.is_dir():
                raise MissingFileError(
                    f"there is no cache folder {os.fspath(folder)!r}, so nothing was verified"
                )

    def verify(self, *selectors: PathLike) -> list[Verification]:
        """Checks every byte of the chosen entries and their side files, or of the engine files at paths.

        With no selector it checks all entries, and the plugin libraries too. Raises MissingFileError if the
        cache or a layer does not exist.
        """
        given = [user_path(selector) for selector in selectors if self._is_path(selector)]
        named = [str(selector) for selector in selectors if not self._is_path(selector)]
        if not selectors:
            self._require_folders()
        entries = self.entries(*named) if named or not given else []
        paths = [path for entry in entries for path in (entry.path, *self.side_files(entry))]
        if not selectors:
            for folder in (*self.layers, self.path):
                paths += sorted(path for path in folder.glob("plugins/*.so") if is_digest(path.stem))
        results = []
        for path in dict.fromkeys(given + paths):
            try:
                results.append(Verification(path, _problem_of(path)))
            except MissingFileError:
                # An entry may be pruned meanwhile.
                if path in given:
                    raise
        return results

    def plan_removal(self, *selectors: str) -> PrunePlan:
        """What `remove` would remove. Changes nothing."""
        if not selectors:
            raise ArgumentError("give the name or key of at least one entry to remove")
        keys: set[str] = set()
        entries = self.entries()
        for selector in selectors:
            matches = select(entries, [selector], repr(os.fspath(self.path)))
            if all(entry.read_only for entry in matches):
                raise ArgumentError(
                    f"{matches[0].key[:SHORT_KEY]} is in the read-only layer "
                    f"{os.fspath(matches[0].path.parents[1])!r}. To remove it, name that folder as the cache.",
                    kind="read_only",
                )
            keys.update(entry.key for entry in matches if not entry.read_only)
        return make_plan(self._options(keys=sorted(keys)))

    def remove(self, *selectors: str) -> PruneReport:
        """Removes the chosen entries and their side files. Nothing is removed if a selector is wrong."""
        return self.plan_removal(*selectors).apply()

    def plan_prune(
        self,
        *,
        unused_for: timedelta | None = None,
        max_size: int | str | None = None,
        keep: int | None = None,
    ) -> PrunePlan:
        """What `prune` would remove. Changes nothing."""
        return make_plan(self._options(**encode_rule(unused_for, max_size, keep)))

    def prune(
        self,
        *,
        unused_for: timedelta | None = None,
        max_size: int | str | None = None,
        keep: int | None = None,
    ) -> PruneReport:
        """Removes leftovers, and entries by exactly one rule, least recently used first. Layers are not touched.

        `keep` leaves that many of each name, backend version, target and platform: the last to be built.
        """
        return self.plan_prune(unused_for=unused_for, max_size=max_size, keep=keep).apply()

    def _parcels(self, selectors: Sequence[str], plugins: PathLike | Iterable[PathLike]) -> list[Parcel]:
        libraries = [Path(path) for path in path_list(plugins, "plugins")]
        # Of several copies of an entry, the one that an open would find.
        chosen: dict[str, CachedEntry] = {}
        for entry in sorted(self.entries(*selectors), key=lambda entry: entry.problem is not None):
            chosen.setdefault(entry.key, entry)
        caches = (*self.layers, self.path)
        parcels = []
        for entry in chosen.values():
            try:
                parcels.append(gather(entry.path, self.side_files(entry), caches, libraries))
            except MissingFileError:
                if entry.path.exists():
                    raise
                report_pruned(entry.name, entry.key)
        return parcels

    def export_archive(
        self, path: PathLike, *selectors: str, plugins: PathLike | Iterable[PathLike] = ()
    ) -> list[str]:
        """Writes the chosen entries, or all, with their kernel caches and plugin libraries. Returns their keys.

        `plugins` are more places to look for a library that has moved since the build. An entry that is pruned
        meanwhile is skipped, with a warning. Raises CorruptEngineError, SampleCheckError for an engine that has
        given wrong answers here, and MissingFileError.
        """
        parcels = write_archive(user_path(path), self._parcels(selectors, plugins))
        if not parcels:
            raise CacheMissError(f"{os.fspath(self.path)!r} has no entries to export")
        return [parcel.key for parcel in parcels]

    def export_triton(
        self,
        folder: PathLike,
        *selectors: str,
        plugins: PathLike | Iterable[PathLike] = (),
        unchecked: bool = False,
    ) -> list[TritonModel]:
        """Writes the chosen entries, or all, to a Triton model repository. A model that is there gains a version.

        Triton runs no check, so an entry whose samples have not run here raises SampleCheckError, unless `unchecked`.
        Raises what `export_archive` does, SignatureError for tensors that Triton cannot serve, and ArgumentError for
        two entries of one name or a model that is there with other tensors. Nothing has been written then.
        """
        parcels = self._parcels(selectors, plugins)
        if not parcels:
            raise CacheMissError(f"{os.fspath(self.path)!r} has no entries to export")
        return write_repository(user_path(folder), parcels, unchecked)

    def import_archive(self, path: PathLike) -> list[str]:
        """Verifies all of an archive, and then adds its entries, in place of any of the same key. Returns their keys.

        Raises CorruptEngineError, or IncompatibleEngineError for a later format, and then has added nothing.
        """
        return read_archive(user_path(path), self.path)
