"""What one open needs of its graph, whatever the kind."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tensoracle.core import TensoracleError, Weights, _native
from tensoracle.runtime.backend.live_inputs import LiveInputs
from tensoracle.runtime.declaring.options import EngineOptions
from tensoracle.runtime.graphs.references import Arrays, LiveSource


@dataclass(frozen=True)
class Example:
    """The caller's own inputs, which are checked at every open and never stored."""

    inputs: Arrays
    answer: Callable[[], Arrays]
    """Gives the source's outputs for them."""
    place: Callable[[Any, int], Any]
    """Turns an array into what the caller will give the engine on that GPU."""
    runs_as_first_call: bool
    """Whether to run it on the execution that the engine keeps for this thread, which the caller is about to need."""


class Model:
    """What `from_onnx` and `from_torch` return. Unlike a graph function, it has a source to be checked against."""


class Graph(Protocol):
    """A model together with the options of one open. A kind inherits from this, and overrides what it has."""

    graph_version: str | None = None
    """With none, the network that `define` makes enters the key."""
    graph_files: tuple[Path, ...] = ()
    takes_weights: bool = False
    may_round_attention: bool = False
    """Whether an fp32 attention layer may be left in TF32."""
    tunes: bool = False
    """Whether the caller gave `tune=True`. Only a ModelGraph may."""
    finds_fp32_nodes: bool = False
    """Likewise for `keep_fp32="auto"`."""
    follows_machine: bool = False
    """Whether the network that `define` makes may depend on the machine, which the key does not show."""
    runs_on_hit: bool = False
    """Whether `difference_from` runs the source, which takes about as long as loading the engine."""

    def define(self, network: Any, weights: Weights) -> Mapping[str, object]:
        """Fills in `network`. Returns the fields of its record that the graph knows better."""

    def declared(self, options: EngineOptions) -> EngineOptions:
        """`options` as they enter the key, such as with `dims` turned into ranges."""
        return options

    def identify(self) -> Mapping[str, object]:
        """What else enters the key. It imports no exporter and no ONNX library."""
        return {}

    def add_checks(self, request: _native.Request, types: Mapping[str, str]) -> None:
        """Stores the source's own answers in the entry. It is called after `define`, and only to build."""
        return

    def notes(self) -> Mapping[str, object]:
        """What the entry keeps of this build, outside its key."""
        return {}

    def take_machine(self, entry: _native.Entry) -> None:
        """From now on, `define` makes the network that it made on the machine that built `entry`."""
        return

    def give_up_own_kernels(self, entry: _native.Entry | None) -> bool:
        """After a failure, of `entry` or of its build. Whether the default form had those, and from now on has none."""
        return False

    def difference_from(self, entry: _native.Entry) -> str | None:
        """Why an entry with the right key is not this graph's after all."""
        return None

    def explain(self, error: TensoracleError, entry: _native.Entry | None) -> str:
        """The text for a failure of the builder, or of the check of `entry`, with what only the graph knows."""
        return str(error)

    def live_source(self, entry: _native.Entry) -> LiveSource | None:
        """What answers for the model while the engine of `entry` serves. The engine keeps it."""
        return None

    def live_inputs(self, device: int) -> LiveInputs | None:
        """The weights that the engine reads from its source, and does not hold."""
        return None

    def example(self) -> Example | None:
        return None
