"""On a miss: studies what a module does, and takes the answers that its entry will store."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from tensoracle.core import BuildError
from tensoracle.runtime.graphs.checked_shapes import USUAL_SAMPLES, answer_each, plan_shapes
from tensoracle.runtime.graphs.made_up import MadeUp, make_up
from tensoracle.runtime.graphs.references import (
    DEFAULT_LIMITS,
    JITTER_SHARE,
    Arrays,
    Reference,
    References,
    distance,
    shapes_of,
    values_like,
)
from tensoracle.runtime.graphs.rows import examine_rows
from tensoracle.runtime.graphs.torch.answering import Answer, Answerer, CallLayout
from tensoracle.runtime.graphs.torch.counters import find_counters
from tensoracle.runtime.graphs.torch.effects import Effects
from tensoracle.runtime.graphs.torch.like_example import choose_values
from tensoracle.runtime.graphs.torch.steadiness import steady_answer
from tensoracle.runtime.graphs.torch.structure import first_difference
from tensoracle.runtime.graphs.torch.trace import Trace
from tensoracle.runtime.graphs.varying import Shapes, VaryingSizes

# An output may be off by so many times as much as jitter moves it.
_SLACK = 3


class ModuleSampler:
    def __init__(
        self,
        module: torch.nn.Module,
        answerer: Answerer,
        sizes: VaryingSizes,
        example: Arrays,
        verify: Sequence[Arrays],
    ) -> None:
        """`example` has shapes that the engine takes. Raises BuildError for a module that no engine can stand for."""
        self._module, self._answerer, self._sizes, self._verify = module, answerer, sizes, verify
        self._label, self._shapes = type(module).__name__, shapes_of(example)
        self.makes_choices, self._write_indices = False, set[str]()
        try:
            self.example_answer = self._run(example)
        except BuildError:
            raise
        except Exception as error:
            error.add_note(f"tensoracle called {self._label} on its example, with the shapes {self._shapes}")
            raise
        if not self.example_answer.outputs:
            raise BuildError(f"{self._label} returns no tensor, so the engine would have no output")
        values = choose_values(
            lambda inputs: self._run(inputs).outputs,
            example,
            self.example_answer.outputs,
            self._write_indices,
        )
        if values is None and not verify:
            raise BuildError(
                f"{self._label} fails on every made-up input that was tried, and an entry does not store the "
                "example, which may be private. Give inputs that it may store, as in verify=[{'x': x}].",
                kind="reference",
            )
        self.values = values or {name: values_like(array) for name, array in verify[0].items()}
        answerer.counters = find_counters(
            self.example_answer.layout.result,
            self._shapes,
            sizes,
            lambda shapes: self._run(self.made_up(shapes).inputs).layout.result,
        )
        if answerer.counters:
            self.example_answer = self._run(example)
        made = self.made_up(self._shapes)
        first, self.trace, self.effects = steady_answer(answerer, module, made.inputs)
        self.layout = first.layout
        self._first = Reference(made.inputs, first.outputs, draws=made.draws)
        self._require_layout(self.example_answer.layout)

    def made_up(self, shapes: Shapes, seed: int = 0) -> MadeUp:
        return make_up(self.values, shapes, seed, len(self._sizes.profiles) + USUAL_SAMPLES)

    def _run(self, inputs: Arrays, jitter: float = 0) -> Answer:
        effects = Effects(self._answerer.written, jitter=jitter)
        answer = self._answerer.answer(self._answerer.replica(self._module), inputs, [effects])
        self._answerer.has_native_calls |= effects.saw_native_call
        self.makes_choices |= effects.makes_choices
        self._write_indices |= effects.write_indices
        return answer

    def _require_layout(self, layout: CallLayout) -> None:
        if layout.result != self.layout.result:
            raise BuildError(
                "the module's {} is {} for the example and {} for other inputs, but only tensors can vary in an "
                "engine's result. Return it as a tensor, or leave it out.".format(
                    *first_difference(self.layout.result, layout.result, "result")
                ),
                kind="unsteady",
            )
        structures = ({name: own[0] for name, own in one.updated.items()} for one in (layout, self.layout))
        if layout.written.keys() != self.layout.written.keys() or next(structures) != next(structures):
            names = {*layout.written, *layout.updated, *self.layout.written, *self.layout.updated}
            raise BuildError(
                f"{self._label} changes its arguments {sorted(names)} in one way for the example and in another for "
                "other inputs, but only tensors' values can vary in an engine. Return what it changes as a tensor.",
                kind="unsteady",
            )

    def outputs(self, inputs: Arrays) -> Arrays:
        """Raises what the module raises, and BuildError if its answer has another structure than the first."""
        answer = self._run(inputs)
        self._require_layout(answer.layout)
        return answer.outputs

    def trace_at(self, shapes: Shapes) -> Trace:
        trace, inputs = Trace(with_places=True), self.made_up(shapes).inputs
        self._answerer.answer(self._answerer.replica(self._module), inputs, [Effects(set()), trace])
        return trace

    def _slack(self, sample: Reference, precision: str) -> Mapping[str, float]:
        """Made-up inputs can bring scores so close that rounding decides which of them wins."""
        moved = self._run(sample.inputs, JITTER_SHARE * DEFAULT_LIMITS[precision]).outputs
        return {name: _SLACK * distance(moved[name], array) for name, array in sample.outputs.items()}

    def references(self, precision: str, suspects: Sequence[Shapes]) -> References:
        """Raises BuildError."""
        seeds = iter(range(1, 1 << 20))

        def answer_at(shapes: Shapes) -> Reference:
            made = self.made_up(shapes, next(seeds))
            return Reference(made.inputs, self.outputs(made.inputs), draws=made.draws)

        choices = plan_shapes(self._sizes, self._shapes, suspects)
        samples = [self._first, *answer_each(answer_at, choices, [self._shapes])]
        rows = examine_rows(self.outputs, self._sizes, samples)
        if self.makes_choices:
            samples = [replace(sample, slack=self._slack(sample, precision)) for sample in samples]
        samples[1:1] = (Reference(inputs, self.outputs(inputs)) for inputs in self._verify)
        return References(samples, "the module in fp32", precision, rows)
