"""Which operators keep a piece from building: each kind is built alone."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Interpreter, Node

from tensoracle.core.scratch import scratch_folder
from tensoracle.runtime.graphs.torch.functions import as_module
from tensoracle.runtime.graphs.torch.graph import module_graph
from tensoracle.runtime.graphs.torch.in_fp32 import plain_inference
from tensoracle.runtime.graphs.torch.structure import flatten, rebuild
from tensoracle.runtime.graphs.torch.views import View
from tensoracle.runtime.opening.engines import build_engine
from tensoracle.runtime.pytorch.dynamo.cutting import Analysis, Region, cut
from tensoracle.runtime.pytorch.dynamo.nodes import name_of, operator_kind
from tensoracle.runtime.pytorch.refusals import is_lasting
from tensoracle.runtime.pytorch.serving import Settings

_log = logging.getLogger("tensoracle")
# Most of any model. They build, so trying them would only take time.
_COMMON = {
    *("linear", "conv1d", "conv2d", "matmul", "bmm", "embedding", "layer_norm", "group_norm", "softmax"),
    *(
        "relu",
        "gelu",
        "silu",
        "tanh",
        "sigmoid",
        "add",
        "iadd",
        "sub",
        "mul",
        "truediv",
        "neg",
        "cat",
        "mean",
    ),
    *(
        "view",
        "reshape",
        "transpose",
        "permute",
        "contiguous",
        "unsqueeze",
        "expand",
        "flatten",
        "to",
        "float",
    ),
}


def _builds_alone(node: Node, args: Any, kwargs: Any, settings: Settings) -> bool:
    named: list[tuple[str, torch.Tensor]] = []
    structure = flatten((args, dict(kwargs)), "", named)
    is_method, target = node.op == "call_method", node.target

    def alone(*tensors: torch.Tensor) -> Any:
        own, keywords = rebuild(structure, (tensor.clone() for tensor in tensors))
        result = getattr(own[0], target)(*own[1:], **keywords) if is_method else target(*own, **keywords)
        return own[0] if result is None else result

    if not named:
        return True
    kept = {
        name: settings.options[name] for name in ("plugins", "kernels", "tf32") if name in settings.options
    }
    try:
        graph = module_graph(
            as_module(alone), tuple(tensor for _, tensor in named), {}, None, settings.rewrites, View()
        )
        with scratch_folder() as folder:
            build_engine(
                graph, name="trial", cache_dir=folder, cache_layers=(), remote=False, push=False, **kept
            )
    # An exporter may raise anything.
    except Exception as error:
        if not is_lasting(error):
            raise
        _log.info("%s stays in PyTorch: %s", operator_kind(node), error)
        return False
    return True


def find_culprits(
    analysis: Analysis, region: Region, arguments: Sequence[Any], settings: Settings
) -> list[str]:
    """The kinds of operator that do not build. `arguments` are a real call's, and are not changed."""
    originals = {node.name: node for node in region.nodes}
    builds: dict[str, bool] = {}

    class Trying(Interpreter):  # type: ignore[misc]
        def run_node(self, node: Node) -> Any:
            original = originals.get(node.name)
            if (
                original is not None
                and name_of(original) not in _COMMON
                and operator_kind(original) not in builds
            ):
                args, kwargs = self.fetch_args_kwargs_from_env(node)
                builds[operator_kind(original)] = _builds_alone(node, args, kwargs, settings)
            return super().run_node(node)

    with plain_inference():
        pairs = zip(arguments, [*region.inputs, *region.symbols], strict=True)
        copies = [
            one.clone() if isinstance(one, torch.Tensor) and node not in analysis.weights else one
            for one, node in pairs
        ]
        Trying(cut(analysis, region, (), 0, None)).run(*copies)
    return [kind for kind, does in builds.items() if not does]
