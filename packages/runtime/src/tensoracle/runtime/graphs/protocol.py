"""What one open needs of its graph, whatever the kind."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensoracle.core import Weights, _native
from tensoracle.runtime.declaring.options import EngineOptions, Profile, Sample, check_keywords, parse_profiles
from tensoracle.runtime.running.engine import Engine
from tensoracle.runtime.declaring.dims import parse_dims
from tensoracle.runtime.graphs.onnx.forms import DEFAULT_FORM, Rewritten, parse_tune
from tensoracle.runtime.graphs.references import (
    Arrays,
    LiveSource,
    References,
    add_references,
    parse_tolerance,
)


class Graph:
    """A graph together with the options of one open. A kind overrides what it has."""

    graph_version: str | None = None
    """With none, the network that `define` makes enters the key."""
    graph_files: tuple[Path, ...] = ()
    takes_weights = False
    may_round_attention = False
    """Whether an fp32 attention layer may be left in TF32."""
    _graph: Any = None
    """The OnnxGraph or TorchGraph, for those kinds."""
    entry: _native.Entry
    """The one that it was last resolved to."""

    def __init__(self, options: EngineOptions) -> None:
        check_keywords(options)
        self.profiles: list[Profile] = parse_profiles(options.get("inputs"))
        """As they enter the key."""
        self.dims = parse_dims(options.get("dims"))
        self.limits = parse_tolerance(options.get("tolerance"))
        self.tune = parse_tune(options.get("tune"))
        self.tuning: Mapping[str, Any] = {}
        """What `tune=True` found."""
        self._kept_rewritten: Rewritten | None = None

    def identify(self) -> Mapping[str, object]:
        """What else enters the key. It imports no exporter and no ONNX library."""
        return {}

    def network_name(self, input_name: str) -> str:
        """What TensorRT calls one of the model's inputs."""
        return input_name

    def declared(self, options: EngineOptions) -> EngineOptions:
        """`options` with the ranges resolved, and the inputs under TensorRT's names."""
        samples = [
            replace(sample, inputs={self.network_name(name): value for name, value in sample.inputs.items()})
            if isinstance(sample, Sample) and isinstance(sample.inputs, Mapping)
            else sample
            for sample in options.get("samples") or ()
        ]
        # Another timing may choose another network.
        unchecked: Any = {"check_graph": False} if self.tune is True else {}
        return options | {"inputs": self.profiles, "samples": samples} | unchecked  # type: ignore[no-any-return]

    def _rewrite(self) -> Rewritten:
        raise NotImplementedError

    def rewritten(self) -> Rewritten:
        """Of an ONNX model or a module. The next `define` takes it, so that a module is exported once."""
        self._kept_rewritten = self._rewrite()
        return self._kept_rewritten

    def _define_rewritten(self, network: Any) -> Mapping[str, object]:
        rewritten, self._kept_rewritten = self._kept_rewritten or self._rewrite(), None
        form = self.tune if isinstance(self.tune, str) else self.tuning.get("form", DEFAULT_FORM)
        rewritten.add_to(network, form)
        return {}

    def define(self, network: Any, weights: Weights) -> Mapping[str, object]:
        """Fills in `network`. Returns the fields of its record that the graph knows better."""
        raise NotImplementedError

    def references(self) -> References | None:
        """The source's own answers. It is called after `define` or `rewritten`, and only to build."""
        return None

    def notes(self) -> Mapping[str, object]:
        """What the entry keeps of this build, outside its key."""
        found = self._graph and self._graph.rewrites.found
        return {name: note for name, note in (("keep_fp32", found), ("tuning", self.tuning)) if note}

    def difference_from(self, entry: _native.Entry) -> str | None:
        """Why an entry with the right key is not this graph's after all."""
        return None

    def live_source(self, entry: _native.Entry) -> LiveSource | None:
        """What answers for the model while the engine of `entry` serves. The engine keeps it."""
        return None

    def example_inputs(self) -> list[Arrays]:
        """The caller's own inputs, which are checked and never stored."""
        return []

    def check_example(self, engine: Engine, entry: _native.Entry) -> None:
        """Runs those inputs. Raises SampleCheckError."""

    def add_checks(self, request: _native.Request, types: Mapping[str, str]) -> None:
        if references := self.references():
            add_references(request, references, self.limits, types)
