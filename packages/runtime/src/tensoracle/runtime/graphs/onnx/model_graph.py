"""What the graphs of an ONNX file and of a module share: both are rewritten in ONNX, and checked against a source."""

import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tensoracle.core import TensoracleError, Weights, _native
from tensoracle.runtime.declaring.dims import parse_dims
from tensoracle.runtime.declaring.options import (
    EngineOptions,
    Profile,
    Sample,
    check_keywords,
    parse_profiles,
)
from tensoracle.runtime.graphs.onnx.build_failures import explain_build_failure
from tensoracle.runtime.graphs.onnx.forms import (
    DEFAULT_FORM,
    Attempt,
    Rewritten,
    calls_own_kernels,
    parse_tune,
)
from tensoracle.runtime.graphs.onnx.rewrites import AUTO, Rewrites
from tensoracle.runtime.graphs.onnx.targets import Machine, target_of
from tensoracle.runtime.graphs.protocol import Graph
from tensoracle.runtime.graphs.references import References, add_references, parse_tolerance

if TYPE_CHECKING:
    from tensoracle.convert.onnx import Target


class ModelGraph(Graph):
    follows_machine = True
    has_live_weights = False

    def __init__(self, rewrites: Rewrites, options: EngineOptions) -> None:
        check_keywords(options)
        self.rewrites = rewrites
        self.profiles: list[Profile] = parse_profiles(options.get("inputs"))
        """As they enter the key."""
        self.dims = parse_dims(options.get("dims"))
        self.limits = parse_tolerance(options.get("tolerance"))
        self.tune = parse_tune(options.get("tune"))
        self.tunes, self.finds_fp32_nodes = self.tune is True, AUTO in rewrites.keep_fp32
        self._tuning: Mapping[str, Any] = {}
        self._has_own_version = options.get("graph_version") is not None
        self._options = options
        self._machine: Machine | None = None
        self._attempt = Attempt()
        self._kept: Rewritten | None = None
        self._passes: Sequence[str] = ()
        self._origins: Mapping[str, str] = {}

    @abstractmethod
    def _rewrite(self) -> Rewritten: ...

    @abstractmethod
    def references(self) -> References | None:
        """The source's own answers. It is called after `rewritten`."""

    def rewritten(self) -> Rewritten:
        """The next `define` takes the same one, so that a module is exported once."""
        self._kept = self._kept or self._rewrite()
        return self._kept

    def keep_in_fp32(self, patterns: Sequence[str]) -> None:
        """Takes what `keep_fp32="auto"` has found. The key stays the same."""
        self.rewrites = replace(self.rewrites, found=tuple(patterns))
        self._kept = None

    def take_tuning(self, tuning: Mapping[str, Any]) -> None:
        """Takes what `tune=True` has found. Its "form" is the one to build."""
        self._tuning = tuning

    def take_machine(self, entry: _native.Entry) -> None:
        self._machine = Machine.from_notes(json.loads(entry.describe())["build"].get("notes", {}))

    def give_up_own_kernels(self, entry: _native.Entry | None) -> bool:
        passes = (
            () if entry is None else json.loads(entry.describe())["build"].get("notes", {}).get("passes", ())
        )
        if self.tune or not (self._attempt.may_call_own_kernels or calls_own_kernels(passes)):
            return False
        self._machine = replace(Machine.at_hand(self._options, has_live_weights=False), may_launch=False)
        self._attempt = Attempt()
        return True

    def target(self) -> "Target":
        self._machine = self._machine or Machine.at_hand(
            self._options, has_live_weights=self.has_live_weights
        )
        return target_of(self._machine, self.profiles)

    def network_name(self, input_name: str) -> str:
        """What TensorRT calls one of the model's inputs."""
        return input_name

    def declared(self, options: EngineOptions) -> EngineOptions:
        samples = [
            replace(sample, inputs={self.network_name(name): value for name, value in sample.inputs.items()})
            if isinstance(sample, Sample) and isinstance(sample.inputs, Mapping)
            else sample
            for sample in options.get("samples") or ()
        ]
        # Another timing may choose another network.
        unchecked: Any = {"check_graph": False} if self.tune is True else {}
        return options | {"inputs": self.profiles, "samples": samples} | unchecked  # type: ignore[no-any-return]

    def define(self, network: Any, weights: Weights) -> Mapping[str, object]:
        rewritten, self._kept = self.rewritten(), None
        self._attempt = rewritten.attempt
        self._origins = rewritten.source.origins
        form = self.tune if isinstance(self.tune, str) else self._tuning.get("form", DEFAULT_FORM)
        self._passes = rewritten.add_to(network, form, self.target()).passes
        return {}

    def add_checks(self, request: _native.Request, types: Mapping[str, str]) -> None:
        if references := self.references():
            add_references(request, references, self.limits, types)

    def explain(self, error: TensoracleError, entry: _native.Entry | None) -> str:
        return explain_build_failure(str(error), self._origins) if entry is None else str(error)

    def notes(self) -> Mapping[str, object]:
        found: dict[str, object] = {"keep_fp32": self.rewrites.found, "tuning": self._tuning}
        found |= self._machine.notes() if self._machine else {}
        return {name: note for name, note in found.items() if note} | {"passes": self._passes}
