"""Why a Batcher turns a request away."""

from tensoracle.core import TensoracleError


class QueueFullError(TensoracleError):
    """A Batcher has as many requests waiting as it may."""


class RequestTimeoutError(TensoracleError, TimeoutError):
    """A request's time ran out before its batch began."""
