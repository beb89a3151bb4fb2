"""Entries, plans and reports as lines for people."""

import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import PurePath
from typing import Any

from tensoracle.cache.entries import SHORT_KEY, CachedEntry, EntryDetails, as_time, is_digest
from tensoracle.cache.prune import PruneItem, PrunePlan, PruneReport
from tensoracle.cache.remote import RemoteEntry, Transfer
from tensoracle.core import text_table
from tensoracle.core.input_names import name_in_model
from tensoracle.core.terminal import format_size, printable

_TARGET_WIDTH = 16
_MOST_FACTS = 12
_KINDS = {
    "side_file": "side file",
    "timings": "timing cache",
    "plugin": "plugin library",
    "digest": "digest record",
    "lock": "lock file",
    "temporary": "temporary file",
}


def counted(count: int, one: str = "entry", many: str = "entries") -> str:
    return f"{count} {one if count == 1 else many}"


def format_age(then: datetime, now: datetime) -> str:
    seconds = (now - then).total_seconds()
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def format_target(target: Mapping[str, Any] | None) -> str:
    if target is None:
        return "-"
    listed = target.get("compute_capabilities")
    if "name" in target:
        text = str(target["name"]).removeprefix("NVIDIA ").removeprefix("GeForce ")
    elif isinstance(listed, list):
        text = "sm" + ",".join(map(str, listed))
    elif "compute_capability" in target:
        text = f"sm{target['compute_capability']}"
    else:
        text = f"sm{target.get('min_compute_capability', 80)}+"
    return text if len(text) <= _TARGET_WIDTH else text[: _TARGET_WIDTH - 3] + "..."


def format_backend(backend: Mapping[str, str] | None) -> str:
    if backend is None:
        return "(unreadable)"
    short = {"tensorrt": "trt", "tensorrt_rtx": "rtx"}.get(backend["name"], backend["name"])
    return f"{short} {backend['version']}"


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def table(header: Sequence[str], body: Iterable[Sequence[str]]) -> Iterator[str]:
    """Aligned columns. On a terminal, a first cell that is too wide gets a line of its own, so none is cut."""
    rows = [list(header), *([printable(cell) for cell in row] for row in body)]
    rests = text_table.table(
        "".join(">" if title == "SIZE" else "<" for title in header[1:]), [row[1:] for row in rows]
    )
    room = shutil.get_terminal_size().columns - max(map(len, rests)) - 2
    first_width = max(min(max(_width(row[0]) for row in rows), room), len(header[0]))
    folds = sys.stdout.isatty() or "COLUMNS" in os.environ
    for (first, *_), rest in zip(rows, rests, strict=True):
        if folds and _width(first) > first_width:
            yield first
            first = ""
        yield f"{first}{' ' * (first_width - _width(first))}  {rest}".rstrip()


def _entry_table(
    entries: Sequence[CachedEntry | RemoteEntry], title: str, times: Iterable[str]
) -> Iterator[str]:
    rows = (
        (
            entry.name,
            entry.key[:SHORT_KEY],
            format_target(entry.target),
            format_backend(entry.backend),
            format_size(entry.size),
            time,
        )
        for entry, time in zip(entries, times, strict=True)
    )
    if entries:
        yield from table(("NAME", "KEY", "TARGET", "BACKEND", "SIZE", title), rows)


def remote_lines(entries: Sequence[RemoteEntry], url: str) -> Iterator[str]:
    now = datetime.now(UTC)
    yield from _entry_table(entries, "PUSHED", (format_age(entry.pushed, now) for entry in entries))
    yield f"{counted(len(entries))}, {format_size(sum(entry.size for entry in entries))}, in {url}"
    yield from (entry.problem for entry in entries if entry.problem)


def transfer_lines(transfers: Sequence[Transfer], verb: str) -> Iterator[str]:
    for one in transfers:
        label = f"{one.name} {one.key[:SHORT_KEY]}"
        yield f"{verb} {label} ({format_size(one.size)})" if one.size else f"{label} is already there"
    yield f"{counted(sum(one.size > 0 for one in transfers))} {verb}"


def list_lines(entries: Sequence[CachedEntry], folder: PurePath) -> Iterator[str]:
    now = datetime.now(UTC)
    times = ("(layer)" if entry.read_only else format_age(entry.last_use, now) for entry in entries)
    yield from _entry_table(entries, "LAST USE", times)
    own = [entry.size for entry in entries if not entry.read_only]
    yield f"{counted(len(own))}, {format_size(sum(own))}, in {folder}"
    if layered := len(entries) - len(own):
        yield f"{counted(layered)} in read-only layers"
    if unreadable := sum(entry.problem is not None for entry in entries):
        yield f"{counted(unreadable)} cannot be read; `tensoracle-cache verify` says why"


def _fields(value: object, prefix: str = "") -> Iterator[tuple[str, str]]:
    """A document's leaves, under the names that a diff gives them."""
    if isinstance(value, list) and value and all(isinstance(size, int) for size in value):
        yield prefix, str(tuple(value))
    elif isinstance(value, dict) and prefix.startswith("model.") and len(value) > _MOST_FACTS:
        # A module has thousands.
        yield prefix, f"{len(value)} items, which --json lists"
    elif isinstance(value, dict | list) and value:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _fields(item, f"{prefix}.{name}" if prefix else str(name))
    else:
        yield (
            prefix,
            "(none)" if value in ([], {}) else value if isinstance(value, str) else json.dumps(value),
        )


def _section(title: str, fields: Iterable[tuple[str, str]]) -> Iterator[str]:
    pairs = list(fields)
    width = min(max((len(name) for name, _ in pairs), default=0), 30)
    if pairs and title:
        yield from ("", title)
    for name, value in pairs:
        # A long value, such as a digest, gives up its alignment to fit in 80 columns.
        shown = name if title and 4 + width + len(value) > 80 else name.ljust(width)
        yield f"{'  ' if title else ''}{shown}  {value}"


def _moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def _with_model_names(identity: Mapping[str, Any], outputs: Sequence[str]) -> dict[str, Any]:
    def renamed(profile: Mapping[str, Any]) -> dict[str, Any]:
        return {name_in_model(name, outputs): bounds for name, bounds in profile.items()}

    shown = dict(identity)
    if "inputs" in shown:
        shown["inputs"] = renamed(shown["inputs"])
    if "more_profiles" in shown:
        shown["more_profiles"] = list(map(renamed, shown["more_profiles"]))
    return shown


def show_lines(details: EntryDetails) -> Iterator[str]:
    limit, build = details.workspace_limit, details.build
    built = f"{_moment(as_time(build.get('time', 0)))}, in {build.get('seconds', 0):.2f} s"
    summary = [
        ("name", details.name),
        ("key", details.key),
        ("path", os.fspath(details.path)),
        ("size", format_size(details.size)),
        ("last use", _moment(details.last_use)),
        ("built", f"{built}, by tensoracle {build.get('tensoracle')}"),
        ("workspace", "TensorRT's default limit" if limit is None else f"at most {format_size(limit)}"),
    ]
    for label, size in (("weights", details.weight_bytes), ("activations", details.activation_bytes)):
        summary.append((label, "not recorded" if size is None else f"{format_size(size)} of GPU memory"))
    if details.keep_fp32:
        summary.append(("kept in fp32", ", ".join(details.keep_fp32)))
    if details.samples:
        verdicts = [f"{'passed' if one.passed else 'FAILED'} on {one.gpu}" for one in details.verdicts]
        summary.append(("samples", f"{details.samples}, {', '.join(verdicts) or 'not yet run here'}"))
    yield from _section("", summary)
    outputs = [tensor["name"] for tensor in details.io if not tensor["input"]]
    for title, is_input in (("inputs", True), ("outputs", False)):
        tensors = (tensor for tensor in details.io if tensor["input"] == is_input)
        yield from _section(
            title,
            (
                (name_in_model(one["name"], outputs), f"{one['dtype']} {tuple(one['shape'])}")
                for one in tensors
            ),
        )
    yield from _section("identity", _fields(_with_model_names(details.identity, outputs)))
    for part in ("weights", "plugins", "graph_files"):
        title = f"{part.replace('_', ' ')}, as they were at build time"
        yield from _section(title, ((one["digest"][:SHORT_KEY], one["path"]) for one in build.get(part, ())))
    yield from _section(
        "side files", ((path.suffix[1:], path.suffixes[-2][1:]) for path in details.side_files)
    )


def _label(item: PruneItem, folder: PurePath) -> str:
    if item.key:
        return f"{item.name} {item.key[:SHORT_KEY]}"
    parts = os.fspath(item.path.relative_to(folder)).split(".")
    return ".".join(part[:-52] + "~" if is_digest(part[-64:]) else part for part in parts)


def _others(items: Sequence[PruneItem]) -> Iterator[str]:
    """What is not an entry is only counted: there can be thousands of digest records."""
    for kind, noun in _KINDS.items():
        if sizes := [item.size for item in items if item.kind == kind]:
            plural = "plugin libraries" if kind == "plugin" else noun + "s"
            yield f"{counted(len(sizes), noun, plural)}, {format_size(sum(sizes))}"


def plan_lines(plan: PrunePlan, *, dry_run: bool) -> Iterator[str]:
    now = datetime.now(UTC)
    entries = [item for item in plan.remove if item.key]
    if not plan.remove:
        yield f"Nothing to remove from {plan.path} ({format_size(plan.size)})."
        return
    yield f"{'Would remove' if dry_run else 'Removing'} from {plan.path}:"
    if entries:
        rows = (
            (
                str(item.name),
                str(item.key)[:SHORT_KEY],
                format_size(item.size),
                format_age(item.last_use, now),
            )
            for item in entries
        )
        yield from table(("NAME", "KEY", "SIZE", "LAST USE"), rows)
    yield from _others(plan.remove)
    yield f"The cache goes from {format_size(plan.size)} to {format_size(plan.size_after)}."
    if entries:
        yield "These engines will be rebuilt when they are next opened."


def outcome_lines(outcome: str, items: Iterable[PruneItem], folder: PurePath) -> Iterator[str]:
    return (f"{outcome} {_label(item, folder)}: {item.reason}" for item in items)


def report_lines(report: PruneReport, folder: PurePath) -> Iterator[str]:
    yield from (f"removed {_label(item, folder)}" for item in report.removed if item.key)
    yield from (f"removed {line}" for line in _others(report.removed))
    others = {"excluded": report.excluded, "missing": report.missing, "failed": report.failed}
    for outcome, items in others.items():
        yield from outcome_lines(outcome, items, folder)
    counts = ", ".join(f"{len(items)} {outcome}" for outcome, items in others.items())
    yield f"{len(report.removed)} removed ({format_size(report.freed)}), {counts}"
