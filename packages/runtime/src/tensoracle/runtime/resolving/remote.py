"""The shared remote tier. tensoracle-cache moves the files, and is imported only after a miss."""

import contextlib
import importlib
import json
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensoracle.core import ArgumentError, CacheMissError, TensoracleError, _native
from tensoracle.core.paths import user_path
from tensoracle.runtime.declaring.options import EngineOptions
from tensoracle.runtime.running.entry import Entry

_log = logging.getLogger("tensoracle")
# A remote that has failed is left alone for this long, so that a program with many engines waits for it once.
_REST_SECONDS = 60.0
_resting_until: dict[str, float] = {}


class RemoteTier:
    """One request's dealings with a remote. No failure of the remote's is more than a warning."""

    def __init__(self, url: str, pushes: bool) -> None:
        self._url, self._pushes = url, pushes
        self._failed = False
        self._remote: object = None

    def _attempt(self, action: Callable[[Any, Any], object], consequence: str) -> None:
        """Calls `action(tensoracle.cache, its Remote)`."""
        if time.monotonic() < _resting_until.get(self._url, -1):
            self._failed = True
            _log.info("the remote failed a moment ago; %s", consequence)
            return
        try:
            package = importlib.import_module("tensoracle.cache")
        except ImportError:
            self._failed, _resting_until[self._url] = True, float("inf")
            _log.warning("a remote is set, but using it needs tensoracle-cache[remote]; %s", consequence)
            return
        try:
            self._remote = self._remote or package.Remote(self._url)
            action(package, self._remote)
        except (TensoracleError, OSError) as error:
            _log.warning("%s; %s", str(error).rstrip("."), consequence)
            # A damaged entry is different: the remote works, and a push repairs it.
            if isinstance(error, package.RemoteError | ArgumentError):
                rest = float("inf") if error.kind == "unsupported" else _REST_SECONDS
                self._failed, _resting_until[self._url] = True, time.monotonic() + rest

    def fetch(self, request: _native.Request) -> None:
        wanted = json.loads(request.describe())
        file = Path(wanted["path"]).relative_to(wanted["cache_dir"]).as_posix()

        def pull(package: Any, remote: Any) -> None:
            cache, identity = package.Cache(wanted["cache_dir"]), wanted["identity"]
            if remote.fetch(cache, file) is not None or not wanted["needs_earlier_entry"]:
                return
            # The key that an earlier release gave it cannot be worked out, so the core chooses among these.
            with contextlib.suppress(CacheMissError):
                for entry in remote.entries(identity["name"]):
                    if (entry.backend, entry.target) == (identity["backend"], identity["target"]):
                        remote.fetch(cache, entry.file)

        self._attempt(pull, "going on without it")

    def will_push(self, entry: Entry) -> bool:
        return self._pushes and entry.built and entry.path is not None and not self._failed

    def push(self, entry: Entry) -> None:
        """It replaces the remote's copy: had that been sound and wanted, there would have been no build."""
        assert entry.path is not None
        folder = entry.path.parents[1]
        self._attempt(
            lambda package, remote: remote.push(
                package.Cache(folder, cache_layers=()), entry.key, force=True, plugins=entry.plugins
            ),
            f"{entry.name!r} was not pushed",
        )


def remote_tier(options: EngineOptions) -> RemoteTier | None:
    """From `remote=` and `push=`, else from TENSORACLE_REMOTE and TENSORACLE_REMOTE_PUSH."""
    url: object = options.get("remote")
    push: object = options.get("push")
    if url is None:
        url = os.environ.get("TENSORACLE_REMOTE", "")
    elif isinstance(url, os.PathLike):
        url = os.path.abspath(user_path(url))
    if url is not False and not isinstance(url, str):
        raise ArgumentError(f"remote is {url!r}; it must be a URL, a path, or False for none")
    if push is not None and not isinstance(push, bool):
        raise ArgumentError(f"push is {push!r}; it must be True or False")
    if not url:
        if push:
            raise ArgumentError("push=True needs a remote: give remote=, or set TENSORACLE_REMOTE")
        return None
    if push is None:
        push = _native.read_flag("TENSORACLE_REMOTE_PUSH", os.environ.get("TENSORACLE_REMOTE_PUSH", ""))
    return RemoteTier(url, push)
