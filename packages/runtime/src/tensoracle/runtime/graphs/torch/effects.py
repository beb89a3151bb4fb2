"""What a module does that an engine cannot simply copy: writes, random draws, and tensors kept between calls."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tensoracle.core import BuildError
from tensoracle.runtime.graphs.torch.operators import OperatorMode, arguments_by_name, tensors_in
from tensoracle.runtime.graphs.torch.places import calling_line
from tensoracle.runtime.graphs.torch.replica import own_tensors
from tensoracle.runtime.graphs.torch.structure import Named

STATE_ADVICE = (
    "An engine keeps nothing between calls. Make that tensor an argument of forward, which compile_module then "
    "updates as the module does."
)
# In an operator's name. Its result has other last digits in the engine.
_PRODUCTS = ("mm", "mv", "dot", "conv", "attention", "embedding", "rnn", "linear")
# Their results jump where two values are nearly equal.
_CHOICES = {
    *("argmax", "argmin", "max", "min", "topk", "sort", "kthvalue", "median", "bucketize", "searchsorted"),
    *("gt", "ge", "lt", "le", "round", "floor", "ceil", "trunc", "sign", "floor_divide", "_to_copy"),
}
# If two indices are equal, either write may be the one that stays.
_OVERWRITING = {"index_copy", "index_put", "scatter", "put", "max_unpool2d", "max_unpool3d"}


@dataclass(frozen=True)
class _Origin:
    """What the values in one storage come from."""

    run: int = 0
    """The run that made it; 0 for a tensor that was there before."""
    inputs: int = 0
    """The earliest run whose inputs have a part in it; 0 for none."""
    draw: str = ""
    """A random draw that has."""
    rounded: bool = False
    place: str = ""
    input_names: frozenset[str] = frozenset()


def _storage(tensor: torch.Tensor) -> Hashable:
    """The reference keeps none of the storage's memory, but no later storage can be mistaken for it."""
    return StorageWeakRef(tensor.untyped_storage()) if torch._C._has_storage(tensor) else id(tensor)


def _draws(operator: Any, given: Mapping[str, Any]) -> bool:
    """Attention and recurrent layers have the tag for the sake of their dropout."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    return all(given.get(name, True) for name in ("dropout_p", "dropout", "train", "training"))


class Effects(OperatorMode):
    """Follows values through the runs of one replica, and raises BuildError at what no engine can do.

    With `jitter`, it moves each rounded operand of a choice, such as a top-k, by that share of its usual size.
    """

    def __init__(self, written: set[str], *, jitter: float = 0) -> None:
        """`written` gains the inputs that the module writes to."""
        super().__init__()
        self._written, self._jitter, self._noise = written, jitter, torch.Generator().manual_seed(0)
        self._origins: dict[Hashable, _Origin] = {}
        self._runs = 0
        self.write_places: dict[str, str] = {}
        """By the name of an input, a buffer or an attribute."""
        self.makes_choices = False
        self.write_indices: set[str] = set()
        """The inputs that say where something is written, as positions in a KV cache do."""

    @contextlib.contextmanager
    def observe(self, module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> Iterator[None]:
        self._runs += 1
        self._module, self._shapes = module, {name: (one, one.shape) for name, one in inputs.items()}
        self._inputs = {_storage(tensor): name for name, tensor in inputs.items()}
        self._own = {_storage(tensor): name for name, tensor in own_tensors(module).items()}
        self._origins.update(
            (storage, _Origin(self._runs, self._runs, input_names=frozenset([name])))
            for storage, name in self._inputs.items()
        )
        with super().observe(module, inputs):
            yield

    def _origin(self, tensor: torch.Tensor) -> _Origin:
        return self._origins.get(_storage(tensor), _Origin())

    def _refuse(self, what: str, kind: str) -> BuildError:
        return BuildError(f"{type(self._module).__name__} {what}", kind=kind)

    def _refuse_draw(self, draw: str) -> BuildError:
        return self._refuse(
            f"draws random numbers, with {draw}, and an engine would draw the same ones on every call. Draw them "
            "outside, and pass them as an argument.",
            "random",
        )

    def conclude(self, outputs: Named) -> None:
        for _, tensor in outputs:
            self._read([tensor], "its result")
            if draw := self._origin(tensor).draw:
                raise self._refuse_draw(draw)
        for name, (tensor, shape) in self._shapes.items():
            if tensor.shape != shape:
                raise self._refuse(
                    f"changes the shape of its input {name!r} in place, at {self.write_places.get(name)}. Use that "
                    "method's form without the underscore.",
                    "writes",
                )
        for name, buffer in self._module.named_buffers():
            if (origin := self._origin(buffer)).inputs or origin.draw:
                raise self._refuse(
                    f"keeps state: it sets its buffer {name!r} to a value from {origin.place}. {STATE_ADVICE}",
                    "state",
                )

    def _read(self, tensors: Sequence[torch.Tensor], place: str = "") -> _Origin:
        origins = list(map(self._origin, tensors))
        for origin in origins:
            if origin.run < self._runs and (origin.inputs or origin.draw):
                raise self._refuse(
                    f"keeps state: in {place or calling_line()} it uses a tensor that an earlier call computed, at "
                    f"{origin.place or 'its input'}. {STATE_ADVICE}",
                    "state",
                )
        return _Origin(
            self._runs,
            max((origin.inputs for origin in origins), default=0),
            max((origin.draw for origin in origins), default=""),
            any(origin.rounded for origin in origins),
            input_names=frozenset().union(*(origin.input_names for origin in origins)),
        )

    def _note_write(self, tensor: torch.Tensor, origin: _Origin) -> None:
        """Before it happens, since a weight is shared with the caller's module."""
        storage, place = _storage(tensor), origin.place
        if storage in self._inputs:
            self._written.add(self._inputs[storage])
            self.write_places.setdefault(self._inputs[storage], place)
        elif storage in self._own and not (origin.inputs or origin.draw):
            # It may be filling a table, which the next run will show.
            self.write_places.setdefault(self._own[storage], place)
        elif self._origin(tensor).run != self._runs and (
            origin.inputs or origin.draw or not self._origin(tensor).run
        ):
            weights = {_storage(one): name for name, one in self._module.named_parameters()}
            name = (weights | self._own).get(storage)
            target = f"its {name!r}" if name else "a tensor that outlives the call"
            raise self._refuse(f"keeps state: it writes to {target}, at {place}. {STATE_ADVICE}", "state")

    def _note_write_indices(self, indices: Sequence[torch.Tensor]) -> None:
        for index in indices:
            if index.dtype != torch.bool and not (origin := self._origin(index)).rounded:
                self.write_indices |= origin.input_names

    def _jittered(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.is_floating_point() or not value.numel():
            return value
        if not (self._origin(value).rounded and self._origin(value).inputs):
            return value
        self.makes_choices = True
        if not self._jitter:
            return value
        noise = torch.randn(value.shape, generator=self._noise).to(value)
        # Behind a clamp or a ReLU, most values may be zero.
        sizes = value.abs().nan_to_num(0, 0, 0)
        return value + self._jitter * sizes[sizes > 0].median().nan_to_num() * noise

    def run(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name, given = operator.overloadpacket.__name__, arguments_by_name(operator, args, kwargs)
        operands = tensors_in(given)
        place = calling_line()
        origin = replace(self._read(operands), place=place)
        if _draws(operator, given):
            origin = replace(origin, draw=f"{name} at {place}")
        if any(part in name for part in _PRODUCTS):
            origin = replace(origin, rounded=True)
        if name.rstrip("_") in _OVERWRITING:
            self._note_write_indices(tensors_in([given.get("index"), given.get("indices")]))
        declared = operator._schema.arguments
        targets = tensors_in(
            [given.get(one.name) for one in declared if one.alias_info and one.alias_info.is_write]
        )
        for target in targets:
            self._note_write(target, origin)
        to_integers = isinstance(given.get("dtype"), torch.dtype) and not given["dtype"].is_floating_point
        if name in _CHOICES and not targets and (name != "_to_copy" or to_integers):
            args = [self._jittered(value) for value in args]

        result = operator(*args, **kwargs)

        made = tensors_in(result)
        if origin.draw and isinstance(result, bool | int | float):
            raise self._refuse_draw(origin.draw)
        # lift_fresh is how a tensor that torch.tensor has just made comes here. Other results may be views.
        old = set() if name == "lift_fresh" else set(map(_storage, operands))
        self._origins.update((storage, origin) for storage in map(_storage, made) if storage not in old)
        for target in targets:
            self._origins[_storage(target)] = replace(origin, run=self._origin(target).run)
        return result
