"""TensorRT's side of a build with a timing cache. The core decides what is read, merged and saved."""

from typing import Any

from tensoracle.runtime.backend.log import ERRORS, Errors


class TimedBuild:
    """The callbacks of tensoracle_request_build_with_timings. `plan` is None until a build has succeeded."""

    def __init__(self, builder: Any, network: Any, config: Any) -> None:
        self._builder, self._network, self._config = builder, network, config
        self._cache: Any = None
        self.plan: Any = None

    def attach(self, content: bytes) -> bool:
        with Errors(quiet=ERRORS):
            self._cache = self._config.create_timing_cache(content)
            return self._cache is not None and bool(self._config.set_timing_cache(self._cache, False))

    def build(self) -> bool:
        self.plan = self._builder.build_serialized_network(self._network, self._config)
        return self.plan is not None

    def merge(self, latest: bytes) -> bytes:
        with Errors(quiet=ERRORS):
            if (other := self._config.create_timing_cache(latest)) is not None:
                self._cache.combine(other, False)
            content = self._cache.serialize()
        return b"" if content is None else bytes(content)
