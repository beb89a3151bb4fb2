"""An ONNX model as the source of an engine that is running: it answers shapes that the stored rows cannot."""

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from tensoracle.core import TensoracleError
from tensoracle.runtime.graphs.onnx.verification import Session, Verification
from tensoracle.runtime.graphs.references import Reference
from tensoracle.runtime.graphs.varying import Shapes

_log = logging.getLogger("tensoracle")


def file_stamps(files: Sequence[Path]) -> list[tuple[int, ...]] | None:
    """They change when a file is written or replaced. None if one is gone."""
    try:
        return [(own.st_ino, own.st_size, own.st_ctime_ns) for own in map(Path.stat, files)]
    except OSError:
        return None


class OnnxSource:
    """A LiveSource. It has no answer without the `onnx` extra, or once the model's files have changed."""

    def __init__(
        self,
        open_session: Callable[[], contextlib.AbstractContextManager[Session]],
        verification: Verification,
        is_unchanged: Callable[[], bool],
    ) -> None:
        self._open_session, self._verification, self._is_unchanged = open_session, verification, is_unchanged
        self._session: Session | None = None
        self._held, self._turn = contextlib.ExitStack(), threading.Lock()

    def __call__(self, shapes: Shapes, seed: int, has_stored_rows: bool) -> Reference | None:
        # The stored rows are the model's answers too, and the CPU takes far longer to give new ones.
        if has_stored_rows or not self._is_unchanged():
            return None
        try:
            with self._turn:
                self._session = self._session or self._held.enter_context(self._open_session())
                reference = self._verification.answer_at(self._session, shapes, seed)
        except (TensoracleError, MemoryError) as error:
            _log.info("the ONNX model gave no answer to made-up inputs of %s: %s", shapes, error)
            return None
        return reference if self._is_unchanged() else None
