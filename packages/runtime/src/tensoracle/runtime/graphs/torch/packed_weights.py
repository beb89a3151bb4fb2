"""torchao's int4 weights, which are packed for one kernel that no engine has."""

import logging

import torch

_log = logging.getLogger("tensoracle")


def _is_packed(weight: torch.Tensor) -> bool:
    kind = type(weight)
    rounds_inputs = getattr(weight, "activation_dtype", torch.bfloat16) != torch.bfloat16
    return kind.__module__.startswith("torchao.") and kind.__name__.startswith("Int4") and not rounds_inputs


def unpack_weights(replica: torch.nn.Module, *, tells: bool) -> None:
    """Gives each such linear layer of a replica the plain weights that its own kernel makes of an identity matrix."""
    layers = [
        own
        for own in replica.modules()
        if isinstance(own, torch.nn.Linear) and _is_packed(own._parameters.get("weight"))
    ]
    for layer in layers:
        identity = torch.eye(layer.in_features, dtype=layer.weight.dtype, device=layer.weight.device)
        plain = torch.nn.functional.linear(identity, layer.weight).T.contiguous()
        layer.weight = torch.nn.Parameter(plain, requires_grad=False)
    if layers and tells:
        _log.warning(
            "the packed int4 weights of %d layers are widened to floats, so the engine is larger than the module.",
            len(layers),
        )
