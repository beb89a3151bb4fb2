"""A module as the source of an engine that is running: it answers shapes that are new to the engine."""

import logging
from collections.abc import Mapping

from tensoracle.runtime.graphs.made_up import Values, make_up
from tensoracle.runtime.graphs.references import Arrays, Reference
from tensoracle.runtime.graphs.torch.answering import Answerer
from tensoracle.runtime.graphs.torch.bound_weights import BoundWeights
from tensoracle.runtime.graphs.torch.effects import Effects
from tensoracle.runtime.graphs.torch.like_example import choose_values
from tensoracle.runtime.graphs.torch.operators import OperatorMode
from tensoracle.runtime.graphs.torch.watch import ModuleWatch
from tensoracle.runtime.graphs.varying import Shapes

_log = logging.getLogger("tensoracle")


class ModuleSource:
    """A LiveSource. It has no answer once the module is gone, or is no longer the engine's."""

    def __init__(
        self,
        watch: ModuleWatch,
        answerer: Answerer,
        example: Arrays,
        values: Mapping[str, Values] | None,
        bound: BoundWeights | None,
    ) -> None:
        """`values` are chosen when they are first needed, unless a build has done so."""
        self._watch, self._answerer, self._example, self._values = watch, answerer, example, values
        self._bound = bound

    def _has_changed(self) -> bool:
        return bool(self._watch.change()) or (
            self._bound is not None and self._bound.source is not self._watch.live
        )

    def __call__(self, shapes: Shapes, seed: int, has_stored_rows: bool) -> Reference | None:
        module = self._watch.module()
        if module is None or self._has_changed():
            return None
        if self._bound is not None:
            self._bound.refresh()
        module = self._watch.view.of(module).module

        def run(inputs: Arrays, observer: OperatorMode | None = None) -> Arrays:
            replica = self._answerer.replica(module)
            return self._answerer.answer(replica, inputs, [observer or OperatorMode()]).outputs

        try:
            if not self._values:
                answer = run(self._example, effects := Effects(set()))
                self._values = choose_values(run, self._example, answer, effects.write_indices)
            if not self._values:
                return None
            inputs = make_up(self._values, shapes, seed).inputs
            reference = Reference(inputs, run(inputs))
        # The module is the caller's code. It need not take made-up inputs of every shape.
        except Exception as error:
            _log.info("%s gave no answer to made-up inputs of %s: %s", type(module).__name__, shapes, error)
            return None
        # Another thread may have changed it meanwhile.
        return None if self._has_changed() else reference
