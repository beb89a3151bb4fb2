"""What `torch.compile(model, backend="tensoracle")` calls."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tensoracle.core import ArgumentError, NoGpuError, describe_gpu
from tensoracle.runtime.graphs.onnx.rewrites import AUTO, Rewrites
from tensoracle.runtime.pytorch.declarations import NAMED_AXES, check_dims
from tensoracle.runtime.pytorch.dynamo.cutting import Analysis
from tensoracle.runtime.pytorch.dynamo.nodes import needs_gradients, reshapes_in_place
from tensoracle.runtime.pytorch.dynamo.pieces import BackendOptions, with_pieces
from tensoracle.runtime.pytorch.serving import Settings

_log = logging.getLogger("tensoracle")
# Fewer operators take PyTorch less time than an engine's call does.
_LEAST_SIZE = 3


def _parse(given: Mapping[str, Any]) -> BackendOptions:
    """Raises ArgumentError, and TypeError for an unknown option."""
    options = {"name": "torch.compile", **given}
    flags = {name: options.pop(name, False) for name in ("frozen", "strict")}
    flags["live_weights"] = options.pop("live_weights", not flags["frozen"])
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise ArgumentError(f"the option {name} is {flag!r}; for torch.compile it must be True or False")
    if flags["frozen"] and flags["live_weights"]:
        raise ArgumentError(
            "frozen keeps today's weights, and live_weights follows the module's; give one of them"
        )
    least = options.pop("min_piece_size", _LEAST_SIZE)
    if type(least) is not int or least < 1:
        raise ArgumentError(f"min_piece_size is {least!r}; give a number of operators, 1 or more")
    dims = check_dims(options.pop("dims", None) or {}, NAMED_AXES)
    rewrites = Rewrites.parse(*(options.pop(name, None) for name in ("dtype", "keep_fp32", "accumulate")))
    if flags["live_weights"] and (AUTO in rewrites.keep_fp32 or options.get("refittable")):
        raise ArgumentError(
            "keep_fp32='auto' and refittable=True need the option frozen=True or live_weights=False"
        )
    settings = Settings(rewrites, options, flags["frozen"])
    settings.check("torch.compile")
    return BackendOptions(settings, dims, flags["live_weights"], flags["strict"], least)


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Each piece is built, or found in the cache, in its first call. `mode` is Inductor's, and has no effect."""
    parsed = _parse(options or {})
    in_pytorch: Callable[..., Any] = graph.forward
    if any(map(needs_gradients, graph.graph.nodes)):
        _log.warning(
            "PyTorch runs a graph that needs gradients; call it under torch.no_grad() if it does not"
        )
        return in_pytorch
    if node := next(filter(reshapes_in_place, graph.graph.nodes), None):
        _log.warning("PyTorch runs a graph that changes a tensor's shape in place, with %s", node.target)
        return in_pytorch
    analysis = Analysis(graph, custom=bool(parsed.settings.options.get("kernels")))
    try:
        describe_gpu(analysis.device.index)
    except NoGpuError as error:
        if parsed.strict:
            raise
        _log.warning("PyTorch runs the graph, since %s", error)
        return in_pytorch
    return with_pieces(analysis, analysis.whole, parsed, ())
