"""`compile_module`. This file does not import torch: a program that has a module to compile has it."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tensoracle.core import ArgumentError
from tensoracle.runtime.graphs.torch.axes import NamedAxes
from tensoracle.runtime.graphs.torch.graph import TorchGraph, from_torch
from tensoracle.runtime.graphs.torch.views import View, matching, parse_live_weights, possible_live_weights
from tensoracle.runtime.running.execution import Pad

if TYPE_CHECKING:
    from tensoracle.runtime.pytorch.compiled_module import CompiledModule


def gpu_of(graph: TorchGraph) -> int | None:
    """The one that the module or its example is on."""
    devices = [*(tensor.device for tensor in graph.module.parameters()), *graph._devices.values()]
    return next((device.index for device in devices if device.type == "cuda"), None)


def require_matches(patterns: Iterable[str], names: list[str]) -> None:
    """Raises ArgumentError for a pattern of `live_weights` that matches no name."""
    for pattern in patterns:
        if pattern != "*" and not matching([pattern], names):
            raise ArgumentError(
                f"live_weights has {pattern!r}, which matches none of the weights' names, such as {names[:3]}"
            )


def compile_module(
    module: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    axes: NamedAxes | None = None,
    dtype: object = None,
    keep_fp32: str | Iterable[str] | None = None,
    accumulate: object = None,
    pad: Pad | None = None,
    frozen: bool = False,
    live_weights: bool | str | Iterable[str] = False,
    **options: Any,
) -> "CompiledModule":
    """`module`, or a function of tensors, as a cached engine that has been checked against it. It is never changed.

    It takes what `from_torch` takes, and the options of `open_engine`, such as `dims` and `tolerance`. `name` is by
    default the class's, and `device` the GPU that the module or its example is on. With `Buckets` in `dims`, `pad`
    gives the values that fill a call up to the next bucket, as for `create_execution`. Once the module changes, a
    call raises until `update`; with `frozen` it goes on answering as the module did. With `live_weights`, True or
    patterns of names, the engine reads those weights from the module on each call, and holds no copy of them.

    Raises BuildError for what cannot be exported or built, and SampleCheckError if the answers differ.
    """
    if not isinstance(frozen, bool):
        raise ArgumentError(f"frozen is {frozen!r}; it must be True or False")
    patterns = parse_live_weights(live_weights)
    if patterns and frozen:
        raise ArgumentError(
            "frozen keeps today's weights, and live_weights follows the module's; give one of them"
        )
    graph = from_torch(
        module, args, kwargs, axes=axes, dtype=dtype, keep_fp32=keep_fp32, accumulate=accumulate
    )
    if patterns:
        require_matches(patterns, list(possible_live_weights(graph.module)))
        graph = dataclasses.replace(graph, _view=View(patterns))
    from tensoracle.runtime.pytorch.compiled_module import CompiledModule
    from tensoracle.runtime.pytorch.module_engine import Running

    defaults = {"name": type(graph.module).__name__, "device": gpu_of(graph)}
    return CompiledModule(graph, defaults | options, Running(pad, frozen=frozen))
