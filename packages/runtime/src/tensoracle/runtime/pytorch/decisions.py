"""What was decided about each module, kept so that a later process exports and times nothing.

The decisions are the notes of a cache entry whose network is a single copy. So they are locked, verified, pruned,
exported, pushed and pulled as the engines are, under the same name.
"""

import json
import logging
from collections.abc import Mapping
from typing import Any

from tensoracle.core import CacheMissError, TensoracleError, Weights
from tensoracle.runtime.backend.library import trt
from tensoracle.runtime.declaring.options import EngineOptions
from tensoracle.runtime.graphs.protocol import Graph
from tensoracle.runtime.resolving import entries
from tensoracle.runtime.resolving.remote import remote_tier
from tensoracle.runtime.running.entry import describe_entry

_log = logging.getLogger("tensoracle")
_WHERE = ("name", "cache_dir", "cache_layers", "remote", "push", "lock_timeout", "device", "no_build")


class _Notes(Graph):
    # Change it if the same calls would come to be decided in another way, or the decisions change their fields.
    graph_version = "decisions-2"

    def __init__(self, facts: Mapping[str, object], decisions: Mapping[str, Any]) -> None:
        self._facts, self._decisions = facts, decisions

    def define(self, network: Any, weights: Weights) -> Mapping[str, object]:
        copy = network.add_identity(network.add_input("input", trt.float32, (1,))).get_output(0)
        copy.name = "output"
        network.mark_output(copy)
        return {}

    def identify(self) -> Mapping[str, object]:
        return {"decisions_for": self._facts}

    def notes(self) -> Mapping[str, object]:
        return {"decisions": self._decisions}


class Decisions:
    """Plain JSON by a name, such as that of a module and the form of its call. It must hold nothing private."""

    def __init__(self, facts: Mapping[str, object], options: Mapping[str, Any]) -> None:
        """`facts` are all that the decisions depend on. `options` say which cache and remote to use."""
        self._facts = facts
        where: Any = {name: options[name] for name in _WHERE if name in options}
        self._options: EngineOptions = where
        self._remote = remote_tier(self._options)
        self._stored = {} if options.get("force_rebuild") else self._read()
        self.known: dict[str, Any] = dict(self._stored)

    def _read(self) -> dict[str, Any]:
        options = self._options | {"no_build": True}
        try:
            entry = entries.resolve(_Notes(self._facts, {}), options, self._remote, will_load=False)
        except CacheMissError:
            return {}
        return dict(json.loads(entry.describe())["build"]["notes"]["decisions"])

    def save(self) -> None:
        """If any are new. A failure only costs a later process the time to decide again."""
        if self.known == self._stored:
            return
        options = self._options | {"force_rebuild": True}
        try:
            entry = describe_entry(
                entries.resolve(_Notes(self._facts, self.known), options, None, will_load=False)
            )
        except TensoracleError as error:
            _log.info("the decisions for %r were not saved: %s", options["name"], error)
            return
        self._stored = dict(self.known)
        if self._remote is not None and self._remote.will_push(entry):
            self._remote.push(entry)
