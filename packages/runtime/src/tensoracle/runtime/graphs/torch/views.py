"""The part of a module that an engine is built from. This file can be imported without torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensoracle.core import ArgumentError, _native

_EVERY = ("*",)


def parse_live_weights(given: object) -> tuple[str, ...]:
    """`live_weights=` as patterns. Raises ArgumentError."""
    if given is None or isinstance(given, bool):
        return _EVERY if given else ()
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise ArgumentError(
            f"live_weights is {given!r}; give True, or patterns of the weights' names such as ['*.lora_*']"
        )
    return tuple(map(str, patterns))


def runs_an_engine(value: object) -> bool:
    """Whether it is a CompiledModule, which this layer cannot import."""
    return bool(getattr(type(value), "runs_an_engine", False))


def possible_live_weights(module: Any) -> dict[str, Any]:
    """Its weights and buffers that can be live, under each of their names."""
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {
        name: tensor
        for name, tensor in named
        # A batch norm counts its training steps in an integer.
        if (
            (tensor.is_floating_point() and tensor.itemsize in (2, 4)) or name.endswith("num_batches_tracked")
        )
        and tensor.numel()
        and not hasattr(tensor, "__tensor_flatten__")
        and not tensor.is_sparse
    }


def matching(patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    """The names that a pattern matches. A submodule's path stands for all that it holds."""
    widened = [own for pattern in patterns for own in (pattern, f"{pattern}.*")]
    return [name for name in names if "*" in widened or _native.best_pattern(widened, name) is not None]


@dataclass(frozen=True)
class Viewed:
    module: Any
    live: Mapping[str, Any]
    """The tensors of `module` that the engine reads on each call, each under its first name."""
    paths: Mapping[int, str] = field(default_factory=dict)
    """If `module` is a replica, the paths of the original's submodules by their ids. An attribute may hold one."""


@dataclass(frozen=True)
class View:
    live_weights: tuple[str, ...] = ()
    """Patterns of the weights that stay the module's."""
    forward_only: bool = False
    """Whether the engine replaces `forward`, so that the module's own hooks still run around it."""

    def of(self, module: Any) -> Viewed:
        """It shares the module's tensors."""
        if self == View():
            return Viewed(module, {})
        from tensoracle.runtime.graphs.torch.adapters import number_adapters
        from tensoracle.runtime.graphs.torch.replica import replicate

        replica = replicate(module, shares=True)
        paths = {id(child): path for path, child in module.named_modules()}
        if self.forward_only:
            replica._forward_hooks.clear()
            replica._forward_pre_hooks.clear()
        if not self.live_weights:
            return Viewed(replica, {}, paths)
        tensors = possible_live_weights(module)
        chosen = {id(tensors[name]) for name in matching(self.live_weights, tensors)}
        chosen.update(map(id, number_adapters(replica, chosen)))
        live = {}
        for name, tensor in possible_live_weights(replica).items():
            if id(tensor) in chosen:
                chosen.remove(id(tensor))
                live[name] = tensor
        return Viewed(replica, live, paths)
