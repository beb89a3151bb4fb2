"""peft's LoRA layers, written so that one engine serves every adapter of the same shapes, at every scale.

A layer keeps its adapters in dictionaries by name, and each one's scale as a Python number, which an export would
build in. Here the active adapters are numbered instead, and the scale becomes a buffer.
"""

from collections.abc import Container
from typing import Any

import torch

SCALE = "lora_scale"
"""The name of that buffer."""


def _apply_scale(projection: torch.nn.Module, inputs: object, result: torch.Tensor) -> torch.Tensor:
    return result * getattr(projection, SCALE)


def _is_plain_lora(layer: Any) -> bool:
    """DoRA and its kin read the scale in other ways, and a merged adapter is part of the base weight."""
    attributes = vars(layer)
    return (
        isinstance(layer._modules.get("lora_B"), torch.nn.ModuleDict)
        and {"scaling", "_active_adapter", "lora_alpha", "r"} <= attributes.keys()
        and attributes["scaling"].keys() == layer.lora_B.keys()
        and not attributes.get("merged_adapters")
        and not attributes.get("lora_variant")
        and not any(attributes.get("use_dora", {}).values())
    )


def number_adapters(replica: torch.nn.Module, live: Container[int]) -> list[torch.Tensor]:
    """Changes each LoRA layer of `replica` that has a tensor whose id is in `live`. Returns the new scales."""
    scales = []
    for layer in list(filter(_is_plain_lora, replica.modules())):
        if not any(id(weight) in live for weight in layer.lora_B.parameters()):
            continue
        names = set(layer.scaling)
        active = [name for name in layer.active_adapters if name in names]
        children = (child._modules for child in layer.children() if isinstance(child, torch.nn.ModuleDict))
        for table in (*children, *vars(layer).values()):
            if isinstance(table, dict) and table.keys() <= names:
                numbered = {str(number): table[name] for number, name in enumerate(active) if name in table}
                table.clear()
                table.update(numbered)
        vars(layer)["_active_adapter"] = list(layer.scaling)
        for name, projection in layer.lora_B.items():
            scales.append(torch.full((), layer.scaling[name], device=projection.weight.device))
            projection.register_buffer(SCALE, scales[-1])
            projection.register_forward_hook(_apply_scale)
            layer.scaling[name], layer.lora_alpha[name] = 1.0, layer.r[name]
    return scales
