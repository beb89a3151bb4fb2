"""How a module is called: which arguments are the engine's inputs, and which are constants of the engine."""

import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any

import numpy as np
import torch

from tensoracle.core import ArgumentError, BuildError
from tensoracle.runtime.arrays.torch_tensors import is_dense
from tensoracle.runtime.graphs.torch.structure import (
    Leaf,
    Named,
    Structure,
    first_difference,
    flatten,
    rebuild,
    summary,
)

_Parameter = inspect.Parameter

_PLAIN_TENSORS = frozenset([torch.Tensor])


def _example(signature: inspect.Signature, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise ArgumentError(f"kwargs is a {type(kwargs).__name__}; give the keyword arguments as a mapping")
    # A tokenizer's result is the keywords, unless the module takes it whole.
    if isinstance(args, Mapping) and kwargs is None and not signature.parameters.keys().isdisjoint(args):
        return (), dict(args)
    if isinstance(args, Mapping) and kwargs is None and not _positional_names(signature):
        return (), dict(args)
    positional = () if args is None else tuple(args) if type(args) in (tuple, list) else (args,)
    return positional, dict(kwargs or {})


def _positional_names(signature: inspect.Signature) -> list[str]:
    kinds = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
    return [name for name, parameter in signature.parameters.items() if parameter.kind in kinds]


def _configured_defaults(
    module: torch.nn.Module, defaults: Mapping[str, Structure]
) -> dict[str, tuple[Structure | None, ...]]:
    """A Hugging Face model takes these arguments from its configuration, if they are left out or None."""
    config, unset = vars(module).get("config"), flatten(None, "", [])
    if not hasattr(module, "base_model_prefix"):
        return {}
    return {
        name: (None, unset, flatten(getattr(config, name), name, []))
        for name in ("return_dict", "output_attentions", "output_hidden_states", "use_cache")
        if hasattr(config, name)
        and defaults.get(name, unset) == unset
        # Where the configuration has a cache, some models still make none unless they are asked to.
        and not (name == "use_cache" and getattr(config, name))
    }


class Call:
    """The form of an example's call. It holds none of the example's tensors."""

    def __init__(
        self, module: torch.nn.Module, args: Any, kwargs: Any, tensors: Named, *, forward_only: bool = False
    ) -> None:
        """Appends the example's tensors to `tensors`. Raises ArgumentError if the module cannot take it."""
        signature = inspect.signature(module.forward)
        args, kwargs = _example(signature, args, kwargs)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(
                f"{type(module).__name__}.forward cannot be called with the example: {error}. "
                "Give the positional arguments as a tuple, and then the keywords as a mapping."
            ) from None
        parameters = signature.parameters.values()
        self._named = _positional_names(signature)
        self._rest = next((one.name for one in parameters if one.kind == _Parameter.VAR_POSITIONAL), "args")
        self._defaults = {
            one.name: flatten(one.default, one.name, [])
            for one in parameters
            if one.default is not _Parameter.empty and not isinstance(one.default, torch.Tensor)
        }
        self._configured = _configured_defaults(module, self._defaults)
        self._forward_only = forward_only
        given = self.by_name(args, kwargs)
        self._positional = list(given)[: len(args)]
        order = {name: index for index, name in enumerate(signature.parameters)}
        self._structures: dict[str, Structure] = {}
        for name in sorted(given, key=lambda name: (order.get(name.partition(".")[0], len(order)), name)):
            if isinstance(given[name], np.ndarray):
                raise ArgumentError(
                    f"the example's {name!r} is a NumPy array; make it a tensor with torch.from_numpy"
                )
            self._structures[name] = flatten(given[name], name, tensors)
        if not tensors:
            raise ArgumentError(
                "the example has no tensor, so the engine would have no input; ask a tokenizer for return_tensors='pt'"
            )
        is_plain = all(own is Leaf.TENSOR for own in self._structures.values())
        self._plain_names: AbstractSet[str] | None = frozenset(self._structures) if is_plain else None

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        if not args:
            return kwargs
        given = dict(zip(self._named, args, strict=False))
        for index, value in enumerate(args[len(self._named) :]):
            given[f"{self._rest}.{index}"] = value
        for name, value in kwargs.items():
            if name in given:
                raise TypeError(f"forward() got multiple values for argument {name!r}")
            given[name] = value
        return given

    def plain_positions(self) -> tuple[str, ...] | None:
        """The interned name of the argument at each position. None unless each of the example's is one tensor."""
        names = self._plain_names
        return None if names is None else tuple(map(sys.intern, self.by_name(range(len(names)), {})))

    def structures(self) -> dict[str, Structure]:
        """Those of the arguments that are not at their defaults."""
        return {name: own for name, own in self._structures.items() if own != self._defaults.get(name)}

    def structure_of(self, argument: str) -> Structure:
        return self._structures[argument]

    def arguments(self, tensors: Iterable[torch.Tensor]) -> dict[str, Any]:
        """The example's by name, with other tensors."""
        remaining = iter(tensors)
        return {name: rebuild(structure, remaining) for name, structure in self._structures.items()}

    def invoke(self, module: torch.nn.Module, arguments: Mapping[str, Any]) -> Any:
        """Passes them by position or by keyword, as the example does."""
        keywords = dict(arguments)
        function = module.forward if self._forward_only else module
        return function(*[keywords.pop(name) for name in self._positional], **keywords)

    def inputs_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The engine's inputs in a call. Raises ArgumentError if it differs from the example in anything else."""
        given = self.by_name(args, kwargs)
        # The usual call, for which the GPU may be waiting.
        if given.keys() == self._plain_names and _PLAIN_TENSORS.issuperset(map(type, given.values())):
            return dict(given)
        tensors: Named = []
        for name, value in given.items():
            expected = self._structures.get(name) or self._defaults.get(name)
            if expected is Leaf.TENSOR and isinstance(value, torch.Tensor):
                tensors.append((name, value))
            elif (found := flatten(value, name, tensors)) != expected:
                self._require_default(name, expected, found)
        if not self._structures.keys() <= given.keys():
            for name, expected in self.structures().items():
                if name not in given:
                    self._require_default(name, expected, None)
        return dict(tensors)

    def _require_default(self, name: str, expected: Structure | None, found: Structure | None) -> None:
        """For an argument that differs from the example's: both must be spellings of its default."""
        spellings = self._configured.get(name, ())
        if expected not in spellings or found not in spellings:
            raise _mismatch(name, expected, found)


def _mismatch(name: str, expected: Structure | None, found: Structure | None) -> ArgumentError:
    argument = name
    if expected is None or found is None:
        before, after = ("absent" if one is None else summary(one) for one in (expected, found))
    else:
        name, before, after = first_difference(expected, found, name)
    error = ArgumentError(
        f"the argument {name!r} is {after}, but in the example it was {before}, and the engine is built for that. "
        "Compile the module again with this call as its example, or pass what varies as a tensor.",
        kind="other_call",
    )
    vars(error)["argument"] = argument
    return error


def flatten_result(result: Any, inputs: Iterable[str]) -> tuple[Structure, Named]:
    """A result's structure, and its tensors under the names of the engine's outputs."""
    tensors: Named = []
    structure = flatten(result, "", tensors)
    taken = set(inputs)
    named = []
    for name, tensor in tensors:
        if not name or name[0].isdigit():
            name = f"output.{name}".rstrip(".")
        if not is_dense(tensor):
            raise BuildError(f"the module's {name!r} is sparse or nested; an engine returns dense tensors")
        while name in taken:
            name = f"output.{name}"
        taken.add(name)
        named.append((name, tensor))
    return structure, named
