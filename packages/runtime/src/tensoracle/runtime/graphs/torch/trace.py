"""What a module does in one run: its torch calls, with their constant arguments, operands and shapes.

No digest of code can see all that a module reads, and one answer shows little: a limit that moves from 10 to 50
changes no answer below 10. It does change a call. So an entry keeps a digest of each call beside its stored answer.
The trace is the same on every device.

A call's digest covers those of the calls that made its operands, and not its place in the run. So code that loops over
a set, as transformers does over a model's types of layer, has one trace in every process.
"""

import collections
import contextlib
import hashlib
import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensoracle.core import _native
from tensoracle.runtime.graphs.torch.identity import describe_tensor
from tensoracle.runtime.graphs.torch.in_fp32 import is_in_place, name_of
from tensoracle.runtime.graphs.torch.operators import tensors_in
from tensoracle.runtime.graphs.torch.places import calling_line
from tensoracle.runtime.graphs.torch.scripted import ScriptedCall, digest_script, scripts_as_torch_calls
from tensoracle.runtime.graphs.torch.structure import Named

# They copy on one device what they leave in place on another.
_MOVES = {"to", "cpu", "cuda", "contiguous", "pin_memory", "type_as", "as_tensor", "detach", "data"}
_AUGMENTED = {f"__i{name}__" for name in ("and", "or", "xor", "lshift", "rshift", "floordiv", "mod", "pow")}
# The sizes of their results depend on their operands' values.
_SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "nms"}
_PLAIN = (bool, int, float, complex, str, type(None), type(...), torch.dtype, np.generic)
# An operand that a call made, or a constant from outside the module.
_OPERAND = re.compile(r"#(\d+)(\.\d+)?|<[^>]*>")
# An integer among a call's arguments, which may be a size.
_SIZE = re.compile(r"(?<![\w#.])-?\d+(?![\w.])")


@dataclass(frozen=True)
class TracedCall:
    name: str
    arguments: str
    """A tensor that an earlier call made is `#` and that call's number."""
    shapes: str
    place: str
    uses_inputs: bool
    writes: bool = False
    is_sized_by_values: bool = False
    """Its shapes are then no part of its digest, since other live weights would change them."""

    def __str__(self) -> str:
        """Without its arguments, which may be private."""
        return self.name + (f" at {self.place}" if self.place else "")


def _writes(name: str, keywords: Mapping[str, Any]) -> bool:
    name = name.partition(".")[0]
    in_place = is_in_place(name) or name in _AUGMENTED
    return in_place or keywords.get("out") is not None or keywords.get("inplace") is True


def _is_sized_by_values(name: str, args: Sequence[Any]) -> bool:
    name = name.partition(".")[0]
    if name in ("__getitem__", "index"):
        return any(index.dtype == torch.bool for index in tensors_in(args[1:]))
    if name == "where":
        return len(args) == 1
    return name in _SIZED_BY_VALUES or (name == "repeat_interleave" and bool(tensors_in(args[1:])))


def _digests(calls: Mapping[int, TracedCall], other: Callable[[str], str]) -> list[str]:
    """Each one's name and digest. `calls` are by number, and `other` spells an operand that none of them made."""
    found: dict[str, str] = {}
    # A write also reaches other views of its tensor, so it matters which calls come after it.
    writes = 0

    def operand(match: re.Match[str]) -> str:
        return found[match[1]] + (match[2] or "") if match[1] in found else other(match[0])

    for number, call in calls.items():
        shapes = "" if call.is_sized_by_values else call.shapes
        text = f"{writes} {call.name}({_OPERAND.sub(operand, call.arguments)}){shapes}"
        found[str(number)] = f"{call.name}:{hashlib.sha256(text.encode()).hexdigest()[:10]}"
        writes += call.writes
    return list(found.values())


def _digest_in_any_order(digests: Sequence[str]) -> str:
    return hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()[:32]


def _describe_constant(tensor: torch.Tensor) -> str:
    """A tensor from outside the module. Code may have computed it on either device, so floats are only summed up."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_meta:
        return f"<{describe_tensor(tensor)}>"
    values = tensor.detach().double().flatten()
    finite = values.nan_to_num(0, 0, 0)
    weights = torch.arange(1, len(values) + 1, dtype=values.dtype, device=values.device).sqrt()
    sums = ((part * weights).sum() for part in (finite.clamp(min=0), finite.clamp(max=0), finite != values))
    return f"<{tensor.dtype}{list(tensor.shape)} {' '.join(f'{float(one):.5g}' for one in sums)}>"


class Trace(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """An observer of one run. Finding each call's line, `with_places`, takes longer."""

    def __init__(self, *, with_places: bool = False) -> None:
        super().__init__()
        self.calls: list[TracedCall] = []
        self._with_places = with_places
        self._weights: dict[int, str] = {}
        self._from_inputs: set[str] = set()
        self._sized_by_values: set[str] = set()
        # An id may come again once its tensor is gone, and to hold every activation would take too much memory.
        self._labels: dict[int, tuple[weakref.ref[torch.Tensor], str]] = {}

    @contextlib.contextmanager
    def observe(self, module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> Iterator[None]:
        # Held until the end, since the module may drop one.
        named = [*module.named_parameters(), *module.named_buffers(), *inputs.items()]
        self._weights = {id(tensor): name for name, tensor in named}
        self._from_inputs = set(inputs)
        with scripts_as_torch_calls(), self:
            yield

    def conclude(self, outputs: Named) -> None:
        self.calls.append(
            TracedCall("return", self._describe([tensor for _, tensor in outputs]), "", "", True)
        )
        self._labels.clear()

    def _label(self, tensor: torch.Tensor, label: str) -> None:
        if id(tensor) not in self._weights:
            self._labels[id(tensor)] = weakref.ref(tensor), label

    def _has_label(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._labels and self._labels[id(tensor)][0]() is tensor

    def _describe(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            # Within a vmap, as for some of transformers' masks, a tensor wraps the one that holds its values.
            while torch._C._functorch.is_functorch_wrapped_tensor(value) and not self._has_label(value):
                value = torch._C._functorch.get_unwrapped(value)
            if id(value) in self._weights:
                return self._weights[id(value)]
            if not self._has_label(value):
                self._label(value, _describe_constant(value))
            return self._labels[id(value)][1]
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, list | tuple | range):
            return f"[{', '.join(map(self._describe, value))}]"
        if isinstance(value, slice):
            return ":".join(map(self._describe, (value.start, value.stop, value.step)))
        if isinstance(value, np.ndarray):
            return f"<{value.dtype}{list(value.shape)} {_native.digest_bytes(value.tobytes())[:32]}>"
        return type(value).__name__

    def __torch_function__(
        self,
        function: Callable[..., Any],
        kinds: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        # It only hands over a constant, as that of from_numpy, and only under an operator mode.
        if function is torch.ops.aten.lift_fresh.default:
            return result
        name, made = name_of(function), tensors_in(result)
        is_scripted = isinstance(function, ScriptedCall)
        # Questions, as of a size or a device, count through the calls that their answers lead to.
        if not made and name != "__setitem__" and not is_scripted:
            return result
        source = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if name in _MOVES and not is_scripted and source is not None and source.dtype == made[0].dtype:
            self._label(made[0], self._describe(source))
            return result
        keywords = (f"{key}={self._describe(one)}" for key, one in (kwargs or {}).items() if key != "device")
        arguments = ", ".join([*map(self._describe, args), *keywords])
        if isinstance(function, ScriptedCall):
            arguments += f", {digest_script(function.script)}"
        shapes = "".join(str(list(tensor.shape)) for tensor in made if not tensor.is_nested)
        place = calling_line() if self._with_places else ""
        operands = list(map(self._describe, tensors_in([args, kwargs])))
        uses_inputs = not self._from_inputs.isdisjoint(operands)
        by_values = not self._sized_by_values.isdisjoint(operands) or _is_sized_by_values(name, args)
        writes = is_scripted or _writes(name, kwargs or {})
        self.calls.append(
            TracedCall(name.replace(" ", "_"), arguments, shapes, place, uses_inputs, writes, by_values)
        )
        for index, tensor in enumerate(made or tensors_in(source)):
            self._label(tensor, label := f"#{len(self.calls)}" + (f".{index}" if index else ""))
            if uses_inputs:
                self._from_inputs.add(label)
            if by_values:
                self._sized_by_values.add(label)
        return result

    def _digests(self) -> list[str]:
        return _digests(dict(enumerate(self.calls, 1)), str)

    def stored(self) -> str:
        """What an entry keeps: each call's name and digest."""
        return " ".join(self._digests())

    def digest(self) -> str:
        """One for all its calls."""
        return _digest_in_any_order(self._digests())

    def digest_without_tables(self) -> str:
        """That of the calls that use the inputs. It stays the same once the module has cached what the others make."""
        kept = {number: call for number, call in enumerate(self.calls, 1) if call.uses_inputs}
        return _digest_in_any_order(_digests(kept, lambda _: "table"))

    def difference_from(self, stored: str) -> str | None:
        """The first call that is not among the stored ones; or else one of those that is no longer made."""
        earlier = stored.split()
        unmatched = collections.Counter(earlier)
        new = []
        for number, digest in enumerate(self._digests(), 1):
            unmatched[digest] -= 1
            new += [number] * (unmatched[digest] < 0)
        gone = next((digest.rpartition(":")[0] for digest in earlier if unmatched[digest] > 0), None)
        if not new:
            return gone and f"it no longer makes one of its torch calls, {gone}"
        call = self.calls[new[0] - 1]
        change = "is new" if gone is None else "has other arguments" if gone == call.name else f"was {gone}"
        return f"its torch call {new[0]}, {call}, {change}"

    def branch_from(self, other: "Trace") -> TracedCall | None:
        """The first call that differs from the other run's in more than sizes. One that has a place is preferred."""
        pairs = list(itertools.zip_longest(self.calls, other.calls))
        for pair in pairs:
            if len({call and (call.name, _SIZE.sub("", call.arguments)) for call in pair}) > 1:
                return next((call for call in pair if call and call.place), None)
        sizes = [set(_SIZE.findall(" ".join(call.shapes for call in run.calls))) for run in (self, other)]
        for own, others in pairs:
            numbers = zip(_SIZE.findall(own.arguments), _SIZE.findall(others.arguments), strict=True)
            if any(one != two and not (one in sizes[0] and two in sizes[1]) for one, two in numbers):
                return own
        return None
