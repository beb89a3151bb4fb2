"""The optional dependencies, which are imported only where they are needed."""

import contextlib
from collections.abc import Iterator

from tensoracle.core import BackendError


@contextlib.contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Put it around the imports. For a module that is missing it raises BackendError, naming the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise BackendError(
            f"{purpose} needs the module {error.name}; install tensoracle-runtime[{extra}]. "
            "An engine that is already in the cache opens without it.",
            kind="not_installed",
        ) from None
