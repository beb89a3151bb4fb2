"""An engine that answers the calls which it can, and declines the others with the reason."""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tensoracle.core import ArgumentError, BuildError, SampleCheckError, StaleGraphError, TensoracleError
from tensoracle.runtime.arrays.torch_tensors import as_tensor, dtype_of, to_array, to_tensor
from tensoracle.runtime.declaring.options import check_keywords
from tensoracle.runtime.graphs.onnx.forms import parse_tune
from tensoracle.runtime.graphs.onnx.rewrites import Rewrites
from tensoracle.runtime.graphs.references import parse_tolerance, resized
from tensoracle.runtime.graphs.torch.graph import module_graph
from tensoracle.runtime.graphs.torch.views import View
from tensoracle.runtime.pytorch.call_forms import Calls, autocast_type, call_shapes
from tensoracle.runtime.pytorch.compiling import gpu_of
from tensoracle.runtime.pytorch.declarations import CallShapes, Declaration
from tensoracle.runtime.pytorch.module_engine import ModuleEngine, Running
from tensoracle.runtime.resolving.expected import ExpectedEngines
from tensoracle.runtime.running.engine import ActivationMemory

_log = logging.getLogger("tensoracle")
_MOST_REMEMBERED = 4096
# They describe one engine's tensors.
_FOR_ONE_ENGINE = ("inputs", "io", "samples", "verify", "weights")
# They say where entries are kept, and not what is decided.
_NOT_DECIDING = (
    *("name", "cache_dir", "cache_layers", "remote", "push", "lock_timeout", "device"),
    *("no_build", "force_rebuild", "check_graph", "graph_files", "params"),
)

ResultLayout = tuple[str, Sequence[int] | None]
"""A result's type, and its axes from the outermost in memory, if they are not in order."""


def layout_of(tensor: torch.Tensor) -> ResultLayout:
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
    is_permuted = not tensor.is_contiguous() and tensor.permute(order).is_contiguous()
    return dtype_of(tensor), order if is_permuted else None


class Declined(Exception):
    def __init__(self, kind: str, reason: str, *, can_be_learnt: bool = False) -> None:
        """`can_be_learnt` says that another engine could serve this call."""
        self.kind, self.reason, self.can_be_learnt = kind, reason, can_be_learnt


@dataclass
class Tally:
    """Who has answered a module's calls."""

    label: str
    by_engine: int = 0
    by_pytorch: int = 0
    reasons: "Counter[str]" = field(default_factory=Counter)
    """Why calls went to PyTorch although the module has an engine: the first reason of each kind, with its count."""
    _first: dict[str, str] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def note_engine(self) -> None:
        with self._lock:
            self.by_engine += 1

    def note_pytorch(self, reason: str | None = None, kind: str | None = None) -> None:
        """A reason is logged the first time that there is one of its kind."""
        with self._lock:
            self.by_pytorch += 1
            if reason is None:
                return
            is_first = (kind or reason) not in self._first
            self.reasons[self._first.setdefault(kind or reason, reason)] += 1
        if is_first:
            _log.warning("PyTorch answers a call of %s, since %s", self.label, reason)


@dataclass(frozen=True)
class Settings:
    """What every engine of one pipeline, or of one compiled graph, is built with."""

    rewrites: Rewrites
    options: Mapping[str, Any]
    frozen: bool = False
    activations: MutableMapping[str, ActivationMemory] = field(default_factory=dict)

    def check(self, caller: str) -> None:
        """Raises TypeError and ArgumentError now, since later each would only leave a module to PyTorch."""
        check_keywords(self.options)
        parse_tolerance(self.options.get("tolerance"))
        parse_tune(self.options.get("tune"))
        if own := [name for name in _FOR_ONE_ENGINE if name in self.options]:
            raise ArgumentError(
                f"{caller} makes several engines, so it takes no {own[0]}; compile_module does"
            )

    def deciding(self) -> dict[str, str]:
        """Those that a decision may depend on."""
        options = {name: value for name, value in self.options.items() if name not in _NOT_DECIDING}
        return {name: repr(value) for name, value in sorted((options | self.rewrites.declared()).items())}


def _widens(calls: Calls) -> bool:
    """Under autocast a module of fp32 weights may be given 16 bits, which it could not be exported with."""
    weight = next(calls.module.parameters(), None)
    return calls.form.autocast is not None and (weight is None or weight.dtype == torch.float32)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def example_at(calls: Calls, shapes: CallShapes) -> list[torch.Tensor]:
    """An example's tensors, cut or repeated if none has these shapes."""
    for number, example in enumerate(calls.examples):
        if call_shapes(example) == shapes:
            return calls.tensors(number)
    parts = zip(calls.examples[0], shapes, calls.form.tensors, strict=True)
    return [to_tensor(resized(to_array(tensor), shape), device) for tensor, shape, (_, _, device) in parts]


class ServingEngine:
    def __init__(
        self,
        calls: Calls,
        declaration: Declaration,
        view: View,
        results: Sequence[ResultLayout],
        settings: Settings,
        *,
        shares_memory: bool = False,
        expected: ExpectedEngines | None = None,
    ) -> None:
        """`results` are as PyTorch gives them. Raises what `compile_module` raises."""
        self.declaration, self.view, self._form = declaration, view, calls.form
        self.names, self._widens = calls.input_names(), _widens(calls)
        usual = {name: bounds[1] for profile in declaration.profiles[:1] for name, bounds in profile.items()}
        seen = (*map(call_shapes, calls.examples), *calls.shapes)
        taken = [shapes for shapes in seen if declaration.takes(shapes)]
        self.shapes = taken[0] if taken else declaration.shapes_at(usual)
        """Those of its example."""
        tensors = example_at(calls, self.shapes)
        args, kwargs = calls.arguments(list(map(_widened, tensors)) if self._widens else tensors)
        axes = {
            name: [axis if isinstance(axis, str) else None for axis in shape]
            for name, shape in zip(self.names, declaration.shapes, strict=True)
        }
        rewrites = settings.rewrites
        if calls.form.autocast is not None and rewrites.dtype is None:
            rewrites = Rewrites.parse(calls.form.autocast, rewrites.keep_fp32, rewrites.accumulate)
        graph = module_graph(calls.module, args, kwargs, axes, rewrites, view)
        if not self._widens:
            calls.share_example([as_tensor(graph._example[name]) for name in self.names])
        gpu = gpu_of(graph)
        options = {**settings.options, "dims": list(declaration.profiles) or None}
        running = Running(
            declaration.pad, True, settings.frozen, settings.activations if shares_memory else None
        )
        self.engine = ModuleEngine(
            graph, options | ({} if gpu is None else {"device": gpu}), running, expected
        )
        if self._widens and self.engine.layout.written:
            self.engine.close()
            raise BuildError(f"{self.engine.label} writes to an argument under autocast", kind="writes")
        self._results = [
            (name, getattr(torch, dtype), order)
            for name, (dtype, order) in zip(self.engine.layout.returned, results, strict=True)
            if order is not None or calls.form.autocast is not None
        ]
        self._verdicts: dict[object, Declined | None] = {}
        self._was_stale, self._examinations = False, 0

    def describe(self) -> str:
        """Such as `batch 1 to 64, length 1 to 256, padded`."""
        traits = ["padded"] * self.engine.pads + ["live weights"] * bool(self.view.live_weights)
        return ", ".join([self.declaration.describe(), *traits])

    def is_current(self) -> bool:
        """Whether the module is still the one that it was built from."""
        with contextlib.suppress(StaleGraphError):
            self.engine.require_unchanged()
            return True
        return False

    def _judge(self, inputs: Mapping[str, torch.Tensor]) -> Declined | None:
        tensors = [inputs[name] for name in self.names]
        for name, tensor, (dtype, rank, device) in zip(self.names, tensors, self._form.tensors, strict=True):
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                return Declined("type", f"{name!r} is a {type(tensor).__name__}")
            if (tensor.dtype, tensor.ndim, tensor.device) != (dtype, rank, device):
                found = f"{dtype_of(tensor)}{list(tensor.shape)} on {tensor.device}"
                return Declined("type", f"{name!r} is {found}, unlike the recorded calls", can_be_learnt=True)
        if self.declaration.takes(call_shapes(tensors)):
            return None
        found = ", ".join(f"{name!r} {tuple(inputs[name].shape)}" for name in self.names[:3])
        words = f"the shapes {found} are outside its engine's ({self.declaration.describe()})"
        return Declined("shape", words, can_be_learnt=True)

    def inputs_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Raises Declined for a call that the engine was not built for."""
        try:
            inputs = self.engine.call.inputs_of(args, kwargs)
            key = tuple([(name, type(one), one.dtype, one.shape, one.device) for name, one in inputs.items()])
        except ArgumentError as error:
            # Not the message, which has the argument's value.
            name = getattr(error, "argument", None)
            raise Declined(
                "argument", f"the argument {name!r} differs from the recorded calls", can_be_learnt=True
            ) from None
        # A nested tensor has no shape.
        except (TypeError, RuntimeError) as error:
            raise Declined(
                "argument", f"its arguments are of a kind that no engine takes ({error})"
            ) from None
        if autocast_type() != self._form.autocast:
            raise Declined("autocast", "autocast is not as it was for the recorded calls", can_be_learnt=True)
        if key not in self._verdicts:
            if len(self._verdicts) >= _MOST_REMEMBERED:
                self._verdicts.clear()
            self._verdicts[key] = self._judge(inputs)
        if declined := self._verdicts.get(key):
            raise Declined(declined.kind, declined.reason, can_be_learnt=declined.can_be_learnt)
        return inputs

    def _as_pytorch_lays_out(self, outputs: dict[str, torch.Tensor]) -> None:
        """The code after the module may take a view that only its strides allow."""
        for name, dtype, order in self._results:
            if order is None:
                outputs[name] = outputs[name].to(dtype)
            else:
                laid_out = torch.empty_permuted(
                    outputs[name].shape, order, dtype=dtype, device=outputs[name].device
                )
                outputs[name] = laid_out.copy_(outputs[name])

    def run(
        self,
        inputs: dict[str, torch.Tensor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        look_again: Callable[[], None] | None = None,
    ) -> Any:
        """`look_again` is called if something in the module has been replaced, although it still computes the same.

        Raises Declined, as `look_again` may. The arguments are unchanged then.
        """

        def finish(outputs: dict[str, torch.Tensor]) -> None:
            if (count := self.engine.watch.examinations) != self._examinations:
                self._examinations = count
                if look_again is not None:
                    look_again()
            self._as_pytorch_lays_out(outputs)

        if self._widens:
            inputs = {name: _widened(tensor) for name, tensor in inputs.items()}
        try:
            # A call looks at the module only after it has launched the engine, which would be wasted.
            if self._was_stale:
                self.engine.require_unchanged()
                self._was_stale = False
            return self.engine.run_inputs(inputs, args, kwargs, finish)
        except StaleGraphError as error:
            self._was_stale = True
            raise Declined("changed", f"{vars(error).get('change')}; update() takes that up") from None
        except SampleCheckError as error:
            raise Declined("wrong", str(error).partition(". Other shapes")[0]) from None
        except (TensoracleError, torch.OutOfMemoryError) as error:
            raise Declined("error", f"its engine could not run it: {error}") from None


def first_that_takes(
    engines: Sequence[ServingEngine], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[ServingEngine, dict[str, torch.Tensor]]:
    """With its inputs. Raises Declined, with the reason of the engine that came nearest."""
    nearest = Declined("none", "it has no engine", can_be_learnt=True)
    for engine in engines:
        try:
            return engine, engine.inputs_of(args, kwargs)
        except Declined as declined:
            nearest = declined if nearest.kind in ("none", "argument") else nearest
    raise nearest
