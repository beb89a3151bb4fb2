"""The requests that wait, and which of them go next. It has no lock and no clock."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Hashable

from tensoracle.runtime.serving.served_engine import Request


class Waiting:
    def __init__(self) -> None:
        self._groups: dict[Hashable, OrderedDict[int, Request]] = {}
        self._all: OrderedDict[int, Request] = OrderedDict()
        # A heap of (deadline, number). It also holds some requests that have left.
        self._deadlines: list[tuple[float, int]] = []
        self._numbers = itertools.count()
        self.rows = 0

    def __len__(self) -> int:
        return len(self._all)

    def oldest(self) -> Request:
        return next(iter(self._all.values()))

    def add(self, request: Request, deadline: float | None) -> None:
        request.number = number = next(self._numbers)
        if (group := self._groups.get(request.group)) is None:
            group = self._groups[request.group] = OrderedDict()
        group[number] = self._all[number] = request
        self.rows += request.route.rows
        if deadline is None:
            return
        heapq.heappush(self._deadlines, (deadline, number))
        if len(self._deadlines) > 2 * len(self._all) + 64:
            self._deadlines = sorted(item for item in self._deadlines if item[1] in self._all)

    def remove(self, request: Request) -> bool:
        """False if it has left already."""
        if self._all.pop(request.number, None) is None:
            return False
        group = self._groups[request.group]
        del group[request.number]
        if not group:
            del self._groups[request.group]
        self.rows -= request.route.rows
        return True

    def take_batch(self) -> list[Request]:
        """The oldest request, so that none starves, and those of its group that fit beside it."""
        oldest = self.oldest()
        batch, room = [], oldest.route.capacity
        for request in itertools.islice(self._groups[oldest.group].values(), 2 * room):
            if request.route.rows <= room:
                batch.append(request)
                room -= request.route.rows
                if not room:
                    break
        for request in batch:
            self.remove(request)
        return batch

    def next_deadline(self) -> float | None:
        while self._deadlines and self._deadlines[0][1] not in self._all:
            heapq.heappop(self._deadlines)
        return self._deadlines[0][0] if self._deadlines else None

    def take_expired(self, now: float) -> list[Request]:
        expired = []
        while (deadline := self.next_deadline()) is not None and deadline <= now:
            expired.append(self._all[self._deadlines[0][1]])
            self.remove(expired[-1])
        return expired
