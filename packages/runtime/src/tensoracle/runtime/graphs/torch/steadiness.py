"""Refuses a module whose second call does not do what its first did, since an engine's calls all do the same."""

import random
import sys
from typing import Any

import numpy as np
import torch

from tensoracle.core import BuildError
from tensoracle.runtime.graphs.references import SAME_ANSWER, Arrays, distance
from tensoracle.runtime.graphs.torch.answering import Answer, Answerer
from tensoracle.runtime.graphs.torch.effects import STATE_ADVICE, Effects
from tensoracle.runtime.graphs.torch.identity import describe_tensor
from tensoracle.runtime.graphs.torch.places import calling_line
from tensoracle.runtime.graphs.torch.replica import own_tensors
from tensoracle.runtime.graphs.torch.trace import Trace

# Some models draw a number in Python and then ignore it, so a draw is judged by what it changes.
_RUNS_AFTER_A_DRAW = 24
_USES = (
    *("lt", "le", "gt", "ge", "eq", "ne", "bool", "index", "float", "neg", "and", "rand"),
    *("mul", "rmul", "mod", "rmod", "floordiv", "rfloordiv", "truediv", "rtruediv", "pow", "rpow"),
)


def _counter(value: int, places: list[str]) -> int:
    """An integer that adds to `places` each line that does more with it than to count on."""

    def using(method: Any) -> Any:
        def use(self: int, *others: Any) -> Any:
            places.append(calling_line())
            return method(self, *others)

        return use

    def counting(method: Any) -> Any:
        return lambda self, step: (
            _counter(method(self, step), places) if type(step) is int else NotImplemented
        )

    methods = {f"__{name}__": using(getattr(int, f"__{name}__")) for name in _USES}
    methods |= {name: counting(getattr(int, name)) for name in ("__add__", "__radd__", "__sub__")}
    counter: int = type("Counter", (int,), methods | {"__hash__": using(int.__hash__)})(value)
    return counter


def _integers(module: torch.nn.Module) -> dict[tuple[str, str], int]:
    return {
        (path, name): value
        for path, child in module.named_modules()
        for name, value in vars(child).items()
        if type(value) is int
    }


def _generator_states() -> object:
    state: Any = np.random.get_state() if "numpy.random" in sys.modules else None
    return random.getstate(), state and (state[1].tobytes(), state[2])


def _tensor_contents(module: torch.nn.Module) -> dict[str, str]:
    return {name: describe_tensor(tensor) for name, tensor in own_tensors(module).items()}


def steady_answer(
    answerer: Answerer, module: torch.nn.Module, inputs: Arrays
) -> tuple[Answer, Trace, Effects]:
    """The answer and the trace of the module's first call. Raises BuildError."""
    label, replica, effects = type(module).__name__, answerer.replica(module), Effects(answerer.written)

    def run() -> tuple[Answer, Trace]:
        trace = Trace(with_places=True)
        return answerer.answer(replica, inputs, [effects, trace]), trace

    def refuse_other_answer(again: Answer) -> None:
        for name, array in first.outputs.items():
            if name not in again.outputs or distance(again.outputs[name], array) > SAME_ANSWER:
                call = second_trace.difference_from(first_trace.stored())
                raise BuildError(
                    f"{label} gave two different answers in {name!r} to the same inputs, so it is random or keeps "
                    f"state, and an engine does neither{f': {call}' if call else ''}. Make the noise or the state "
                    "an argument.",
                    kind="unsteady",
                )

    first, first_trace = run()
    # The first call may fill caches. From then on nothing may change.
    tensors, integers, generators = _tensor_contents(replica), _integers(replica), _generator_states()
    second, second_trace = run()
    for name, content in _tensor_contents(replica).items():
        if tensors.get(name, content) != content:
            place = f", at {effects.write_places[name]}" if name in effects.write_places else ""
            raise BuildError(
                f"{label} keeps state: each call changes its {name!r}{place}. {STATE_ADVICE}", kind="state"
            )
    refuse_other_answer(second)

    uses: dict[str, list[str]] = {}
    for (path, name), value in _integers(replica).items():
        if integers.get((path, name), value) != value:
            vars(replica.get_submodule(path))[name] = _counter(
                value, uses.setdefault(f"{path}.{name}".lstrip("."), [])
            )
    is_unsure = bool(uses) or second_trace.stored() != first_trace.stored()
    for _ in range(_RUNS_AFTER_A_DRAW if generators != _generator_states() else is_unsure):
        call = run()[1].difference_from(second_trace.stored())
        for name, places in uses.items():
            if places:
                raise BuildError(
                    f"{label} keeps state: it counts its calls in {name!r}, and uses that at {places[0]}. "
                    + STATE_ADVICE.replace("that tensor", "that number a tensor and"),
                    kind="state",
                )
        if call:
            raise BuildError(
                f"{label} does something else each time that it is given the same inputs: {call}. So it is random, "
                "keeps state or reads the clock, and an engine does none of these. Make that value an argument.",
                kind="unsteady",
            )
    return first, first_trace, effects
