"""Whether a module still computes what its engine was built from."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tensoracle.runtime.graphs.torch.functions import follow_variables
from tensoracle.runtime.graphs.torch.identity import describe_tensors
from tensoracle.runtime.graphs.torch.reached_code import ReachedCode
from tensoracle.runtime.graphs.torch.replica import own_tensors
from tensoracle.runtime.graphs.torch.snapshot import CodeSnapshot, ModuleSnapshot
from tensoracle.runtime.graphs.torch.views import View, Viewed
from tensoracle.runtime.graphs.torch.weight_probe import WeightProbe

TensorFacts = Mapping[str, Mapping[str, str]]
"""As `describe_tensors` gives them."""
Repeat = Callable[[torch.nn.Module, bool], str | None]
"""Repeats the stored call on a module, and says how it differs. The flag says that it may have cached tables since."""

_watches: "weakref.WeakSet[ModuleWatch]" = weakref.WeakSet()
_listing = threading.Lock()
os.register_at_fork(
    before=_listing.acquire, after_in_parent=_listing.release, after_in_child=_listing.release
)


def _note_step(optimizer: Any, *arguments: object) -> None:
    """A fused optimiser writes to its weights without raising their versions."""
    if not _watches or torch.compiler.is_dynamo_compiling():
        return
    stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    with _listing:
        watches = list(_watches)
    for watch in watches:
        watch._stepped |= not stepped.isdisjoint(watch._weight_ids)


register_optimizer_step_post_hook(_note_step)


def _changed_tensor(present: TensorFacts, built_from: TensorFacts) -> str | None:
    """The stored call judges one that is new or gone, or a buffer of another shape: it may be unused, or a cache."""
    for kind, texts in present.items():
        for name, text in built_from[kind].items():
            if text.endswith(" live") and texts.get(name) != text:
                return f"its live {kind[:-1]} {name!r} is no longer {text.removesuffix(' live')}"
        for name, text in texts.items():
            earlier = built_from[kind].get(name, text)
            if earlier != text and (
                kind == "weights" or earlier.rpartition(" ")[0] == text.rpartition(" ")[0]
            ):
                return f"its {kind[:-1]} {name!r} has other values"
    return None


def _live_kinds(live: Mapping[str, torch.Tensor]) -> dict[str, object]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in live.items()}


def _tables(module: torch.nn.Module) -> dict[str, torch.Size]:
    """A module that fills or grows a cache, such as of rotary positions, has others afterwards."""
    return {name: tensor.shape for name, tensor in own_tensors(module).items()}


class _Seen(NamedTuple):
    """They are kept as one value, so that no thread pairs the probe of some tensors with a snapshot of others."""

    module: ModuleSnapshot
    code: CodeSnapshot
    weights: WeightProbe


class ModuleWatch:
    """It does not keep the module alive. A quick look suffices while nothing is touched. After that the weights are
    hashed and the entry's stored call is repeated, so that a move or a filled cache counts as no change.
    """

    def __init__(self, module: torch.nn.Module, view: View, built_from: TensorFacts, repeat: Repeat) -> None:
        self._module, self.view = weakref.ref(module), view
        viewed = view.of(module)
        self.live = viewed.live
        """The module's live weights. It is another mapping after anything in the module has been replaced."""
        self._built_from, self._repeat = built_from, repeat
        self._examining = threading.RLock()
        self._change: str | None = None
        self.examinations = 0
        """How often the quick look has not sufficed."""
        self._tensors, self._stepped, self._first_tables = built_from, False, _tables(module)
        self._seen = self._look(module, viewed)
        with _listing:
            _watches.add(self)

    def _look(self, module: torch.nn.Module, viewed: Viewed) -> _Seen:
        live = set(map(id, viewed.live.values()))
        held = [one for one in (*viewed.module.parameters(), *viewed.module.buffers()) if id(one) not in live]
        self._weight_ids = set(map(id, held))
        reached = ReachedCode(module, forward_only=self.view.forward_only)
        snapshot = ModuleSnapshot(module, self._weight_ids, live, reached.named)
        return _Seen(snapshot, CodeSnapshot(reached, snapshot.opened, live), WeightProbe(held))

    def module(self) -> torch.nn.Module | None:
        """None once it has been deleted, or emptied by a move to the meta device."""
        module = self._module()
        return None if module is None or any(weight.is_meta for weight in module.parameters()) else module

    def change(self, *, capturing: bool = False) -> str | None:
        """How the module differs now, if it does. One that is gone has not changed.

        While a CUDA graph is `capturing`, nothing may be read from the GPU.
        """
        module, seen = self._module(), self._seen
        if module is None:
            return self._change
        is_untouched = not self._stepped and seen.module.holds(module) and seen.code.is_current()
        if is_untouched and (capturing or seen.weights.holds()):
            return self._change
        if capturing:
            return "it was touched after its last call, and cannot be examined during a capture"
        with self._examining:
            if self._seen is seen or self._stepped:
                self._examine(module)
            return self._change

    def doubt(self) -> None:
        """Has the next `change` repeat the stored calls, which show what the quick look cannot, such as a file."""
        with self._examining:
            self._seen.code.expire()

    @contextlib.contextmanager
    def overlooking(self) -> Iterator[None]:
        """For adding or removing stand-ins, which would otherwise cost the next call an examination."""
        module = self._module()
        with self._examining:
            was_untouched = module is not None and self._seen.module.holds(module)
            yield
            if module is not None and was_untouched:
                live = set(map(id, self.live.values()))
                snapshot = ModuleSnapshot(module, self._weight_ids, live, self._seen.code.named)
                self._seen = self._seen._replace(module=snapshot)

    def _examine(self, module: torch.nn.Module) -> None:
        before, stepped, self._stepped = self._seen, self._stepped, False
        try:
            follow_variables(module)
            # First, so that a change during the examination shows at the next call.
            viewed = self.view.of(module)
            seen = self._look(module, viewed)
            if self.module() is not None:
                untouched = (
                    not stepped
                    and seen.module.of_weights == before.module.of_weights
                    and before.weights.holds(always=True)
                    # Which adapter is active is an attribute, and decides which live weights there are.
                    and _live_kinds(viewed.live) == _live_kinds(self.live)
                )
                tensors = (
                    self._tensors if untouched else describe_tensors(viewed.module, viewed.live.values())
                )
                if (
                    tensors != self._tensors
                    or seen.module.of_the_rest != before.module.of_the_rest
                    or not (before.module.steps_tell_all() and before.code.is_current())
                ):
                    found = _changed_tensor(tensors, self._built_from)
                    if found is None:
                        found, seen = self._repeat_calls(module, viewed, seen)
                    self._tensors, self._change = tensors, found
                self.live = viewed.live
            self._seen, self.examinations = seen, self.examinations + 1
        except BaseException:
            self._stepped |= stepped
            raise

    def _repeat_calls(self, module: torch.nn.Module, viewed: Viewed, seen: _Seen) -> tuple[str | None, _Seen]:
        """A variable that changes meanwhile may be another thread's doing, so the calls are repeated once more. If it
        changes again, it is taken for the module's own, such as a counter of calls.
        """
        for _ in range(2):
            found = self._repeat(viewed.module, _tables(module) != self._first_tables)
            if seen.code.is_current():
                break
            seen = seen._replace(code=self._look(module, viewed).code)
        return found, seen
