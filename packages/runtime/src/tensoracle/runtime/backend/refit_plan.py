"""Whether a plan can be given another network's constants, and which of them. It does not touch TensorRT."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tensoracle.core import RefitError

Constants = Sequence[Mapping[str, Any]]
"""As tensoracle_request_find_donors lists them."""
Layers = Sequence[Mapping[str, Any]]
"""Those of a network's record, which point to its constants."""
Slot = tuple[str, str]
"""A layer's name, and a member of trt.WeightsRole."""

_ROLES = {"weights": "CONSTANT", "kernel": "KERNEL", "bias": "BIAS", "shift": "SHIFT", "scale": "SCALE"}


def plan_refit(
    held: Constants, wanted: Constants, layers: Layers, refittable: Collection[Slot]
) -> dict[Slot, Mapping[str, Any]]:
    """The values for each slot that TensorRT offers. It may have combined any of them, so all are given.

    `held` are the plan's constants, and `wanted` those of `layers`, a network of the same structure.
    Raises RefitError if the plan would be left with a mixture of the two.
    """
    weights: dict[int, list[tuple[Mapping[str, Any], Mapping[str, Any]]]] = {}
    for old, new in zip(held, wanted, strict=True):
        weights.setdefault(old["memory"], []).append((old, new))
    values: dict[Slot, Mapping[str, Any]] = {}
    for uses in weights.values():
        slots = [(layers[new["layer"]]["name"], _ROLES.get(new["field"], "")) for _, new in uses]
        labels = [f"the {new['field']} of layer {layers[new['layer']]['name']!r}" for _, new in uses]
        old, new = uses[0]
        for label, (_, other) in zip(labels, uses, strict=True):
            if other["digest"] != new["digest"]:
                raise RefitError(
                    f"{labels[0]} and {label} are one weight in the engine, and now differ", kind="tied"
                )
        offered = [slot for slot in slots if slot in refittable]
        if old["digest"] != new["digest"] and not (offered and all(role for _, role in slots)):
            raise RefitError(f"{labels[0]} changed, and TensorRT cannot refit that", kind="fixed")
        values |= dict.fromkeys(offered, layers[new["layer"]][new["field"]])
    return values
