"""What stands in place of a module's `forward`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensoracle.runtime.pytorch.methods import MethodStandIn, is_being_traced
from tensoracle.runtime.pytorch.module_engine import is_capturing
from tensoracle.runtime.pytorch.obstacles import CallGuard
from tensoracle.runtime.pytorch.serving import Declined, ServingEngine, Tally, first_that_takes


class Site(MethodStandIn):
    """It gives each call to an engine if it can, and otherwise to the module's own `forward`."""

    def __init__(self, module: torch.nn.Module, label: str, note_missed: Callable[..., None]) -> None:
        self.tally, self._note_missed = Tally(label), note_missed
        self.engines: Sequence[ServingEngine] = ()
        self._guard: CallGuard | None = None
        self._captured: list[ServingEngine] = []
        super().__init__(module)

    def serve_with(self, engines: Sequence[ServingEngine], *, learns: bool = True) -> None:
        """With no engines, it `learns` the calls that one could serve later, or else only counts them."""
        self._captured += [one for one in self.engines if one.engine.captured and one not in engines]
        self._guard = CallGuard(self.module) if engines or learns else None
        self.engines = tuple(engines)

    def _serve(self, guard: CallGuard, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            engine, inputs = first_that_takes(self.engines, args, kwargs)
        except Declined as declined:
            obstacle = guard.obstacle(())
            if obstacle is None and declined.can_be_learnt and not is_capturing():
                self._note_missed(self.module, args, kwargs)
                declined.reason += "; update() takes that up"
            raise declined if obstacle is None else Declined(obstacle, obstacle) from None

        def require_no_obstacle(guard: CallGuard) -> None:
            if obstacle := guard.obstacle(inputs.values()):
                raise Declined(obstacle, obstacle)

        def look_again() -> None:
            self._guard = CallGuard(self.module)
            require_no_obstacle(self._guard)

        require_no_obstacle(guard)
        return engine.run(inputs, args, kwargs, look_again)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_being_traced():
            return self.original(*args, **kwargs)
        guard = self._guard
        if guard is None:
            self.tally.note_pytorch()
            return self.original(*args, **kwargs)
        try:
            result = self._serve(guard, args, kwargs)
        except Declined as declined:
            self.tally.note_pytorch(declined.reason, declined.kind)
        else:
            self.tally.note_engine()
            return result
        return self.original(*args, **kwargs)

    def close(self) -> None:
        self.remove()
        engines = [*self.engines, *self._captured]
        self._guard, self.engines, self._captured = None, (), []
        for engine in engines:
            engine.engine.close()
