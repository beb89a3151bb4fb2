"""Engines that are loaded on other threads before anything asks for them, since an earlier process used them."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tensoracle.core import TensoracleError, _native
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.declaring.request import encode_cache, to_json
from tensoracle.runtime.resolving import loading
from tensoracle.runtime.running.engine import Engine

_MOST_THREADS = 4


def _file_of(native: _native.Entry) -> tuple[object, ...]:
    facts = json.loads(native.describe())
    return facts["path"], facts["build"]


class ExpectedEngines:
    """A key here is only a guess. An engine is handed over once an open has arrived at that very file."""

    def __init__(self, keys: Iterable[str], options: Mapping[str, Any], device: int) -> None:
        self._query = encode_cache(options.get("cache_dir"), options.get("cache_layers"))
        self._query |= {"name": options["name"], "device": device, "will_load": False}
        self._device = device
        pool = ThreadPoolExecutor(_MOST_THREADS, "tensoracle-load")
        self._loads = {key: pool.submit(self._load, key) for key in keys}
        pool.shutdown(wait=False)

    def _load(self, key: str) -> tuple[tuple[object, ...], Engine] | None:
        # A failure shows again if the entry is opened.
        with contextlib.suppress(TensoracleError):
            native = _native.open_entry(
                to_json(self._query | {"key": key, "backend": active_backend().describe()})
            )
            return _file_of(native), loading.load_unchecked(
                native, self._device, None, None, with_execution=True
            )
        return None

    def take(self, native: _native.Entry, device: int) -> Engine | None:
        """The unchecked engine of that entry. If it has none, the others are likely wrong too, and are freed."""
        load = self._loads.pop(json.loads(native.describe())["key"], None)
        if loaded := load and load.result():
            file, engine = loaded
            if (file, self._device) == (_file_of(native), device):
                return engine
            engine.close()
        self.close()
        return None

    def close(self) -> None:
        """Frees those that were not taken."""
        loads, self._loads = self._loads, {}
        for load in [load for load in loads.values() if not load.cancel()]:
            if loaded := load.result():
                loaded[1].close()
