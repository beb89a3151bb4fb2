"""Trying one module: timing it in PyTorch, building its engines, and timing those."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tensoracle.core import BuildError, CacheMissError
from tensoracle.runtime.graphs.references import DEFAULT_LIMITS, JITTER_SHARE
from tensoracle.runtime.graphs.torch.effects import Effects
from tensoracle.runtime.graphs.torch.export_lock import export_lock
from tensoracle.runtime.graphs.torch.in_fp32 import in_fp32, plain_inference
from tensoracle.runtime.graphs.torch.operators import OperatorMode
from tensoracle.runtime.graphs.torch.replica import own_tensors, replicate
from tensoracle.runtime.graphs.torch.structure import Named, flatten
from tensoracle.runtime.pytorch import timing
from tensoracle.runtime.pytorch.call_forms import Calls
from tensoracle.runtime.pytorch.declarations import (
    MOST_FIXED,
    CallShapes,
    Declaration,
    Declarer,
    Seen,
    fixed_at,
    name_axes,
)
from tensoracle.runtime.pytorch.refusals import is_lasting, is_shortage, may_depend_on_sizes
from tensoracle.runtime.pytorch.serving import Declined, ResultLayout, ServingEngine, example_at, layout_of

_log = logging.getLogger("tensoracle")
# A shape has its own kernels and CUDA graph after so many calls.
_ENGINE_WARM_UPS = 6
# The share of an integer output that noise may change, if it has enough elements to tell.
_MOST_TIED, _LEAST_CHOICES = 0.15, 16

Opener = Callable[[Declaration], ServingEngine]


@dataclass(frozen=True)
class InPyTorch:
    results: list[ResultLayout]
    output_elements: int
    seconds: float = 0


def _call_of(calls: Calls, function: Callable[..., Any], shapes: CallShapes) -> Callable[[], Any]:
    args, kwargs = calls.arguments(example_at(calls, shapes))
    return functools.partial(function, *args, **kwargs)


def _runnable_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A replica that runs as fast as the module: cuDNN wants a recurrent layer's weights in one buffer."""
    replica = replicate(module)
    for child in replica.modules():
        if isinstance(child, torch.nn.RNNBase):
            del child.flatten_parameters
            child._init_flat_weights()
    return replica


def _left_behind(before: Mapping[str, torch.Tensor], after: Mapping[str, torch.Tensor]) -> str | None:
    """weight_norm and its kin set a `weight` in each call, which nothing outside reads."""
    names = (name for name, tensor in after.items() if before.get(name) is not tensor)
    return next((name for name in names if not name.rpartition(".")[2].startswith("weight")), None)


@contextlib.contextmanager
def same_random_numbers(device: int | None) -> Iterator[None]:
    """Trying a module that draws numbers must not change those that the caller draws next."""
    with torch.random.fork_rng([device] if torch.cuda.is_initialized() and device is not None else []):
        yield


def run_once(calls: Calls, shapes: CallShapes, replica: torch.nn.Module | None = None) -> InPyTorch:
    """On a replica. Raises what the module raises."""
    results: Named = []
    with plain_inference(), timing.autocast_as(calls.form):
        replica = _runnable_copy(calls.module) if replica is None else replica
        flatten(_call_of(calls, replica.forward, shapes)(), "", results)
    tensors = [tensor for _, tensor in results]
    return InPyTorch(list(map(layout_of, tensors)), sum(tensor.numel() for tensor in tensors))


def time_in_pytorch(calls: Calls, device: int) -> InPyTorch:
    """Raises BuildError if each call leaves a tensor in the module, and what the module raises."""
    shapes = next(iter(calls.shapes))
    with plain_inference(), timing.autocast_as(calls.form):
        replica = _runnable_copy(calls.module)
        found = run_once(calls, shapes, replica)
        # The first call may have filled caches.
        filled = own_tensors(replica)
        seconds = timing.seconds_of(lambda: _call_of(calls, replica.forward, shapes), device, warm_ups=0)
    if name := _left_behind(filled, own_tensors(replica)):
        raise BuildError(
            f"{type(calls.module).__name__} keeps state: each call sets its {name!r}, and an engine would not",
            kind="state",
        )
    return dataclasses.replace(found, seconds=seconds)


def refuse_near_ties(calls: Calls, dtype: str | None) -> None:
    """The check allows for choices, such as an argmax, that rounding may decide. Where most are so, it shows little,
    and it is better to leave the choosing to PyTorch. Raises BuildError.
    """

    def integers(jitter: float) -> list[torch.Tensor]:
        results: Named = []
        with export_lock(), in_fp32():
            replica = replicate(calls.module, for_answers=True)
            tensors = calls.tensors()
            args, kwargs = calls.arguments(tensors)
            with Effects(set(), jitter=jitter).observe(
                replica, dict(zip(calls.input_names(), tensors, strict=True))
            ):
                flatten(replica.forward(*args, **kwargs), "", results)
        return [tensor for _, tensor in results if not tensor.is_floating_point()]

    halves = (weight.dtype for weight in calls.module.parameters() if weight.itemsize == 2)
    precision = dtype or str(calls.form.autocast or next(halves, torch.float32)).removeprefix("torch.")
    moved = integers(JITTER_SHARE * DEFAULT_LIMITS.get(precision, 0))
    for one, other in zip(moved, integers(0), strict=False):
        if (
            one.shape == other.shape
            and one.numel() >= _LEAST_CHOICES
            and (one != other).float().mean() > _MOST_TIED
        ):
            raise BuildError(
                f"most of the choices of {type(calls.module).__name__} are near ties", kind="ties"
            )


def seen_in(calls: Calls, lengths: Collection[int], dims: Mapping[str, Any] | None = None) -> Seen:
    """Raises ArgumentError for calls that no engine can take."""
    is_floating = [dtype.is_floating_point for dtype, _, _ in calls.form.tensors]
    weights = sum(weight.numel() for weight in calls.module.parameters())
    return Seen(
        calls.input_names(), is_floating, calls.shapes.copy(), lengths, given=dims or {}, weights=weights
    )


def answers(calls: Calls, shapes: CallShapes) -> bool:
    with plain_inference(), timing.autocast_as(calls.form), export_lock():
        replica = _runnable_copy(calls.module)
        call = _call_of(calls, replica.forward, shapes)
        try:
            with OperatorMode().observe(replica, {}):
                call()
        # The module is the caller's code.
        except Exception:
            return False
    return True


def _open_those_that_build(
    calls: Calls, declarations: Sequence[Declaration], open_one: Opener
) -> list[ServingEngine]:
    engines = []
    for declaration in declarations:
        try:
            engines.append(open_one(declaration))
        # An exporter may raise anything.
        except Exception as error:
            if not is_lasting(error):
                raise
            _log.info("%r has no engine for %s: %s", calls.path, declaration.describe(), error)
    return engines


def open_engines(
    calls: Calls, seen: Seen, found: InPyTorch, open_one: Opener, earlier: Sequence[Declaration]
) -> list[ServingEngine]:
    """One engine with room beyond the seen sizes. If the module does not allow that, the `earlier` ones, and engines
    of just the other sizes.
    """
    seen = dataclasses.replace(seen, output_elements=found.output_elements)
    declarer = Declarer(seen, name_axes(seen), functools.partial(answers, calls))
    if (roomy := declarer.with_room()).profiles:
        try:
            return [open_one(roomy)]
        except Exception as error:
            if not may_depend_on_sizes(error) or is_shortage(error) or isinstance(error, CacheMissError):
                raise
            _log.info("%r is tried at fixed sizes, since with %s: %s", calls.path, roomy.describe(), error)
    engines = _open_those_that_build(calls, earlier, open_one)

    def left() -> list[Declaration]:
        """For each shape that no engine takes, from the commonest."""
        common = (shapes for shapes, _ in seen.shapes.most_common())
        return [
            fixed_at(shapes) for shapes in common if not any(one.declaration.takes(shapes) for one in engines)
        ]

    engines = engines or [open_one(left()[0])]
    if len(left()) >= MOST_FIXED:
        engines += _open_those_that_build(calls, [declarer.as_seen()], open_one)
    return engines + _open_those_that_build(calls, left()[: max(MOST_FIXED - len(engines), 0)], open_one)


def time_engines(calls: Calls, engines: list[ServingEngine], found: InPyTorch, device: int) -> float:
    """PyTorch's time over the engine's."""
    engine = engines[0]

    def run(*args: Any, **kwargs: Any) -> Any:
        return engine.run(engine.inputs_of(args, kwargs), args, kwargs)

    # Where no shape recurs and none is padded, each call is a first one, for which TensorRT-RTX compiles kernels.
    unseen = [
        shapes for shapes in calls.shapes if shapes != engine.shapes and engine.declaration.takes(shapes)
    ]
    never_recurs = (
        len(calls.shapes) > MOST_FIXED and max(calls.shapes.values()) == 1 and not engine.engine.pads
    )
    shapes, warm_ups, most = (
        (unseen[-1], 0, 1) if never_recurs and unseen else (engine.shapes, _ENGINE_WARM_UPS, 9)
    )
    with plain_inference(), timing.autocast_as(calls.form):
        try:
            seconds = timing.seconds_of(
                lambda: _call_of(calls, run, shapes), device, warm_ups=warm_ups, most=most
            )
        except Declined as declined:
            raise BuildError(declined.reason, kind="unsteady") from None
        if shapes == next(iter(calls.shapes)):
            return found.seconds / seconds
        replica = _runnable_copy(calls.module)
        return (
            timing.seconds_of(lambda: _call_of(calls, replica.forward, shapes), device, warm_ups=1) / seconds
        )
