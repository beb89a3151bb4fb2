"""torch.export patches nn.Module and sets flags for the whole process, so threads take turns.

A thread holds the lock while it exports a module, and while it reads a module's code or runs it for an answer, since
it would otherwise see those patches. Building a plan, which takes most of the time, needs no turn.
"""

import os
import threading

_lock = threading.RLock()


def export_lock() -> threading.RLock:
    return _lock


def _renew_in_child() -> None:
    """The thread that held it does not exist in a forked process."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_in_child)
