"""What `debug` found."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

FLOAT16_MAX = 65504.0


@dataclass(frozen=True)
class Reading:
    """One tensor of the engine beside the reference's."""

    position: int
    """That of its node in the graph."""
    tensor: str
    node: str
    operator: str
    module: str
    error: float
    """Relative. It is infinite if a value has stopped being finite."""
    largest: float
    """The largest magnitude in the reference."""


@dataclass(frozen=True)
class Fault:
    """A node whose inputs are right, or far less wrong than its result."""

    kind: Literal["overflow", "drift", "operator", "form", "export"]
    """With "operator", TensorRT gets it wrong. With "form", only in the faster form that the graph was given.

    With "export", the exported model is not the module.
    """
    position: int
    tensor: str
    node: str
    operator: str
    module: str
    place: str
    """For a node from PyTorch: its module, file and line, in words."""
    error: float
    input_error: float
    largest: float
    """The largest magnitude that it takes or gives in the reference."""
    hidden: bool
    """Whether marking tensors as outputs hid it, so that it was found by cutting the graph."""
    in_fp32: bool = False
    """For "operator": whether it is wrong in fp32 too, so that `keep_fp32` cannot cure it."""
    files: tuple[Path, ...] = ()
    """For "operator": an ONNX model that shows the fault, and its inputs."""


@dataclass(frozen=True)
class Cure:
    """A change of options with which the engine was built again, and gave the right answers."""

    keep_fp32: tuple[str, ...]
    """The whole list, with what was asked for. For a graph function, the layers to compute in fp32."""
    nodes: int
    """Those that it takes out of 16 bits."""
    error: float
    microseconds: float
    microseconds_before: float
    tune: str | None = None
    """The form to ask for, if that is the cure."""


@dataclass(frozen=True)
class OutputError:
    error: float
    limit: float


@dataclass(frozen=True)
class Findings:
    sound: bool
    precision: str
    reference: str
    outputs: Mapping[str, OutputError]
    faults: tuple[Fault, ...]
    """The first, and then those that showed once it was cured."""
    cure: Cure | None
    readings: tuple[Reading, ...]
    """Tensors along the graph, and every one near the first fault."""
    nan_in_reference: Reading | None
    """If the reference's own answer has a NaN: the first tensor on the way to it that is not finite."""
    nodes: int
    trials: int
    seconds: float
    """Those of the search, after any export."""
    takes_keep_fp32: bool = True
