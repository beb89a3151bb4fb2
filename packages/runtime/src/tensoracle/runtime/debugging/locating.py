"""From a wrong tensor back to the first one, in few trials. It decides from errors alone."""

from collections.abc import Callable, Collection, Mapping, Sequence

from tensoracle.runtime.debugging.errors import Measurement
from tensoracle.runtime.debugging.flow import Flow

# Each marked tensor costs a kernel's compilation, and memory on both sides.
MOST_MARKS = 64
_FEWEST_JUNCTIONS = 16
MOST_BYTES = 256 << 20

Trial = Callable[[Sequence[str]], Mapping[str, Measurement] | None]
"""Runs an engine with these outputs. None if it cannot be built."""


def spread(tensors: Sequence[str], sizes: Mapping[str, int], most: int = MOST_MARKS) -> list[str]:
    """As many of `tensors` as one trial can hold, evenly spaced; at least one."""
    count = min(len(tensors), most)
    while True:
        chosen = [tensors[(2 * step + 1) * len(tensors) // (2 * count)] for step in range(count)]
        if count <= 1 or sum(4 * sizes.get(name, 0) for name in chosen) <= MOST_BYTES:
            return chosen
        count = count * 3 // 4


class Locator:
    """The errors of one engine's tensors, as far as they have been read."""

    def __init__(
        self, flow: Flow, sizes: Mapping[str, int], trial: Trial, outputs: Mapping[str, Measurement]
    ) -> None:
        self._flow, self._sizes, self._trial = flow, sizes, trial
        self.readings = dict(outputs)
        self._unreadable: set[str] = set()
        self._cutting = False
        self.hidden = False
        """Whether the fault went away when tensors before it were marked as outputs."""

    def survey(self, hints: Sequence[str], target: str | None = None, threshold: float = 0) -> None:
        """Reads tensors all along the graph, and the `hints`. `target` is a wrong output."""
        junctions = self._flow.junctions()
        chosen = junctions if len(junctions) >= _FEWEST_JUNCTIONS else self._flow.readable
        inner = self._flow.in_order(chosen - self.readings.keys())
        marks = {*spread(inner, self._sizes), *spread(hints, self._sizes, MOST_MARKS // 4)}
        if marks:
            self._read_marked(marks, target, threshold)

    def _read_marked(self, marks: Collection[str], target: str | None, threshold: float) -> None:
        """`target` is the control: marks stop fusion, so they tell only of an engine in which it is still wrong."""
        found = self._trial(self._flow.in_order({*marks, *([target] if target else [])}))
        if found is None:
            self._cutting = True
        elif target and found[target].error <= threshold:
            self._cutting = self.hidden = True
        else:
            self.readings = {**found, **self.readings}

    def _read_cut(self, tensor: str) -> None:
        """With one output, the graph before it is fused as it was."""
        found = self._trial([tensor])
        if found is None:
            self._unreadable.add(tensor)
        else:
            self.readings[tensor] = found[tensor]

    def _suspects(self, target: str, threshold: float) -> tuple[set[str], set[str]]:
        """The tensors before `target` that no right one vouches for; and the sources of those and of `target`."""
        flow = self._flow
        before = flow.before([target])
        right = {name for name in before & self.readings.keys() if self.readings[name].error <= threshold}
        suspects = (before - right - flow.before(right)) & flow.readable
        sources = {name for tensor in (target, *suspects) for name in flow.sources(flow.producers[tensor])}
        return suspects, sources

    def _first_read(self, target: str, threshold: float) -> str:
        """By what has been read so far."""
        while True:
            read = set.union(*self._suspects(target, threshold)) & self.readings.keys()
            wrong = [name for name in read if self.readings[name].error > threshold]
            if not wrong:
                return target
            target = self._flow.in_order(wrong)[0]

    def first_wrong(self, target: str, threshold: float) -> str:
        """The first tensor with an error above `threshold` on the way to `target`, which has one."""
        flow = self._flow
        way = flow.before([target]) & flow.readable
        while True:
            first = self._first_read(target, threshold)
            suspects, sources = self._suspects(first, threshold)
            # The next node may put it right, as one that zeroes masked rows does. It is then not the cause.
            following = {name for name in way if first in flow.producers[name].inputs}
            wanted = suspects if self._cutting else suspects | sources | following
            unread = flow.in_order(wanted - self.readings.keys() - self._unreadable)
            if self._cutting and not unread:
                unread = flow.in_order(following - self.readings.keys() - self._unreadable)
            if not unread:
                return first
            if self._cutting:
                self._read_cut(unread[len(unread) // 2])
            else:
                self._read_marked(spread(unread, self._sizes), first, threshold)

    def worst_source(self, tensor: str) -> tuple[str | None, float]:
        """Of the tensors that this one is computed from, the one with the largest error, and that error."""
        sources = self._flow.in_order(self._flow.sources(self._flow.producers[tensor]) & self.readings.keys())
        worst = max(sources, key=lambda name: self.readings[name].error, default=None)
        return worst, 0.0 if worst is None else self.readings[worst].error
