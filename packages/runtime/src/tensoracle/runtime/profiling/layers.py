"""A profile: each layer's time, and its sums."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from tensoracle.core.atomic_file import atomic_write
from tensoracle.core.paths import PathLike, user_path
from tensoracle.core.text_table import abridged, table

TOP = 15
"""The layers that a table shows by default."""


@dataclass(frozen=True)
class LayerTensor:
    dtype: str
    shape: tuple[int, ...]
    """With -1 where TensorRT does not tell a varying size."""

    def __str__(self) -> str:
        return f"{self.dtype} {'x'.join('?' if size < 0 else str(size) for size in self.shape)}".rstrip()


@dataclass(frozen=True)
class LayerTime:
    """One layer of the engine, which TensorRT may have fused from several nodes."""

    name: str
    kind: str
    microseconds: float
    nodes: tuple[str, ...] = ()
    """The ONNX nodes, or the layers of a graph function, that TensorRT says are in it."""
    modules: tuple[str, ...] = ()
    """Their modules' paths, for a model from PyTorch."""
    inputs: tuple[LayerTensor, ...] = ()
    outputs: tuple[LayerTensor, ...] = ()

    @property
    def sources(self) -> tuple[str, ...]:
        """What it was made of, in the names that the model's author knows best."""
        return self.modules or self.named_nodes or (self.name,)

    @property
    def named_nodes(self) -> tuple[str, ...]:
        """Without the layers that TensorRT has numbered, if their author has named any."""
        return tuple(node for node in self.nodes if not node.startswith("(Unnamed Layer* ")) or self.nodes


def time_by_kind(layers: Iterable[LayerTime]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for layer in layers:
        totals[layer.kind] = totals.get(layer.kind, 0.0) + layer.microseconds
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


@dataclass(frozen=True)
class LayerProfile:
    """From `Execution.profile`. Printing it gives the table of `tensoracle bench --layers`."""

    layers: tuple[LayerTime, ...]
    """In the order in which they run."""
    call_microseconds: float
    """A whole call with its tensors on the GPU, by the host's clock and with no profiler."""
    replayed: bool
    """Whether that call replayed a CUDA graph."""
    runs: int

    @property
    def microseconds(self) -> float:
        """The layers' sum. Timing each one adds to it, so it is above the call's time."""
        return sum(layer.microseconds for layer in self.layers)

    @property
    def kinds(self) -> dict[str, float]:
        """Microseconds by kind of layer, the slowest first."""
        return time_by_kind(self.layers)

    @property
    def counts(self) -> Counter[str]:
        return Counter(layer.kind for layer in self.layers)

    def slowest(self, count: int | None = None) -> list[LayerTime]:
        return sorted(self.layers, key=lambda layer: -layer.microseconds)[:count]

    def save_trace(self, path: PathLike, *others: "LayerProfile", names: Iterable[str] = ()) -> None:
        """Writes the layers end to end in Chrome's trace format, which Perfetto opens. Each profile is a track."""
        events: list[dict[str, object]] = []
        labels = iter(names)
        for track, profile in enumerate((self, *others), 1):
            place, start = {"pid": 1, "tid": track}, 0
            label = next(labels, f"engine {track}")
            events.append({"ph": "M", "name": "thread_name", "args": {"name": label}, **place})
            for layer in profile.layers:
                # In whole nanoseconds, as Perfetto has them: it drops slices that overlap by a rounding.
                length = round(1000 * layer.microseconds)
                details = {"layer": layer.name, "nodes": layer.nodes}
                details |= {side: tuple(map(str, getattr(layer, side))) for side in ("inputs", "outputs")}
                times = {"ts": start / 1000, "dur": max(length - 2, 0) / 1000}
                name = ", ".join(layer.sources)
                events.append({"ph": "X", "name": name, "cat": layer.kind, "args": details, **times, **place})
                start += length
        with atomic_write(user_path(path), follow_link=True) as file:
            file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}).encode())

    def __str__(self) -> str:
        return "\n".join(profile_lines(self))


def describe_call(profile: LayerProfile) -> str:
    return "one call, replayed as a CUDA graph" if profile.replayed else "one call, with no CUDA graph"


def profile_lines(profile: LayerProfile, top: int | None = TOP) -> list[str]:
    def cost(microseconds: float) -> tuple[str, str]:
        return f"{microseconds:,.1f}", f"{microseconds / (profile.microseconds or 1):.1%}"

    shown = profile.slowest(top)
    rows = [
        (*cost(layer.microseconds), layer.kind, "".join(map(str, layer.outputs[:1])), abridged(layer.sources))
        for layer in shown
    ]
    if rest := len(profile.layers) - len(shown):
        left = profile.microseconds - sum(layer.microseconds for layer in shown)
        rows.append((*cost(max(left, 0)), "", "", f"{rest} more layer{'s' * (rest > 1)}"))
    kinds = [(*cost(time), kind, str(profile.counts[kind])) for kind, time in profile.kinds.items()]
    lines = [
        *table(">><<<", [("us", "share", "kind", "result", "made of"), *rows]),
        "",
        *table(">><>", [("us", "share", "kind", "layers"), *kinds]),
        "",
        f"{profile.microseconds:,.1f} us in {len(profile.layers)} layers, each timed alone; "
        f"{profile.call_microseconds:,.1f} us for {describe_call(profile)}",
    ]
    if not any(layer.inputs or layer.outputs for layer in profile.layers):
        lines.append(
            "This plan holds no details of its layers. Rebuild it to see their types, shapes and nodes."
        )
    return lines
