"""What the search needs of a model. It knows neither ONNX nor TensorRT."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from tensoracle.runtime.debugging.flow import Flow, Node
from tensoracle.runtime.graphs.references import Arrays


class Candidate(Protocol):
    """An engine under test."""

    @property
    def modes(self) -> Sequence[str]:
        """Its ways of running, which may use different kernels. An unknown one means the first."""

    def run(self, inputs: Arrays, mode: str = "") -> Arrays:
        """It ignores inputs that it does not take."""

    def microseconds(self, inputs: Arrays) -> float: ...


@dataclass(frozen=True)
class TensorSummary:
    """A tensor in the reference. `largest` is 0 unless it is floating, and ignores a score's negative values."""

    size: int
    largest: float
    values: NDArray[Any] | None = None
    """Those of an output, if `answers_by_reference` is false."""


class Excerpt(Protocol):
    """A few nodes as a model of their own, with the reference's values as its inputs."""

    @property
    def inputs(self) -> Arrays: ...

    def reference(self, inputs: Arrays) -> Arrays: ...

    def engine(self) -> AbstractContextManager[Candidate]: ...

    def save(self, stem: Path) -> list[Path]:
        """Writes the model and its inputs under a name that is not taken."""


class Subject:
    """A model, the reference for its tensors, and its engines. `keep` is always the nodes to add to those in fp32."""

    flow: Flow
    source: str
    """What gives the right answers, as in "onnxruntime"."""
    precision: str
    """A key of DEFAULT_LIMITS."""
    answers_by_reference = True
    """False if `answers` come from elsewhere than the inner tensors do."""
    reference_overlaps = True
    """Whether another thread may run `reference` and `survey` while an engine is built."""
    takes_keep_fp32 = True

    def answers(self, inputs: Arrays) -> Arrays:
        """The right outputs."""
        return self.reference(inputs, self.flow.outputs)

    def reference(self, inputs: Arrays, tensors: Sequence[str]) -> Arrays:
        raise NotImplementedError

    def survey(self, inputs: Arrays) -> Mapping[str, TensorSummary]:
        """The tensors of the reference, without holding them."""
        raise NotImplementedError

    def narrow(self, keep: Collection[Node]) -> set[Node]:
        """The nodes that take or give a 16-bit float."""
        raise NotImplementedError

    def patterns(self, keep: Collection[Node]) -> tuple[str, ...]:
        """These nodes, as `keep_fp32` takes them."""
        raise NotImplementedError

    def can_mark(self, keep: Collection[Node]) -> bool:
        """Whether the engine with these nodes in fp32 still has the flow's tensors."""
        return True

    def engine(
        self, inputs: Sequence[Arrays], tensors: Sequence[str], keep: Collection[Node]
    ) -> AbstractContextManager[Candidate]:
        """The engine with `tensors` as its outputs, and without what they do not need."""
        raise NotImplementedError

    def engine_as_written(self, inputs: Sequence[Arrays]) -> AbstractContextManager[Candidate] | None:
        """The engine of the graph in its own form. None if that is the form that it has."""
        return None

    def excerpt(
        self, inputs: Arrays, nodes: Sequence[Node], tensor: str, keep: Collection[Node] | None
    ) -> Excerpt | None:
        """`nodes`, ending at `tensor`: as the engine has them, or in fp32 if `keep` is None.

        None if the reference is TensorRT's own work too, and so cannot fault it.
        """
        return None
