"""One caller's request, from its acceptance to its answer."""

from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from tensoracle.core import TensoracleError
from tensoracle.runtime.serving.array_kinds import Restore
from tensoracle.runtime.serving.routing import Route

if TYPE_CHECKING:
    import asyncio

    from tensoracle.runtime.serving.served_engine import ServedEngine

Results = dict[str, Any]


class QueueFullError(TensoracleError):
    """A Batcher has as many requests waiting as it may."""


class RequestTimeoutError(TensoracleError, TimeoutError):
    """A request's time ran out before its batch began."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Request:
    served: "ServedEngine"
    arrays: dict[str, NDArray[Any]]
    route: Route
    group: Hashable
    restore: Restore | None
    number: int = 0
    """Its place in the order of arrival."""
    future: "Future[Results] | asyncio.Future[Results] | None" = None
    """None once it is answered, so that the two do not keep each other alive."""


def rows_of(batch: Iterable[Request]) -> int:
    return sum([request.route.rows for request in batch])
