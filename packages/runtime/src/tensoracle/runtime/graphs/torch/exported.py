"""Modules that come from `ExportedProgram.module()`. Their mode was fixed by the export, and their `eval` raises."""

from typing import Any

import torch

from tensoracle.core import ArgumentError
from tensoracle.runtime.graphs.torch.operators import arguments_by_name


def _trains(node: Any) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    given = arguments_by_name(node.target, node.args, node.kwargs)
    drops = "dropout" in node.target.__name__ and given.get("p")
    has_effect = drops or given.get("dropout") or given.get("running_mean") is not None
    return bool(given.get("dropout_p") or (has_effect and (given.get("train") or given.get("training"))))


def in_training_mode(module: torch.nn.Module) -> list[str]:
    """The paths of the submodules on which `eval` should have been called.

    Raises ArgumentError for a program that was exported in training mode.
    """
    exported: set[int] = set()
    for path, child in module.named_modules():
        if isinstance(child, torch.fx.GraphModule) and "eval" in vars(child):
            exported.update(map(id, child.modules()))
        if id(child) in exported and isinstance(child, torch.fx.GraphModule):
            for node in filter(_trains, child.graph.nodes):
                raise ArgumentError(
                    f"{repr(path) if path else 'the program'} was exported in training mode, which is built into its "
                    f"{node.target}. Call .eval() on the module that it was made from, and export it again."
                )
    return [path for path, child in module.named_modules() if child.training and id(child) not in exported]
