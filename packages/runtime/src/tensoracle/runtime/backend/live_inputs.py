"""Weights that a plan takes as inputs. The core never sees them: each context gets their addresses when it is made."""

from collections.abc import Mapping
from dataclasses import dataclass, field

LIVE_PREFIX = "tensoracle.live:"
"""The name of such an input is this, and then the weight's own."""


@dataclass(frozen=True)
class LiveInputs:
    addresses: Mapping[str, int]
    """On the GPU, by the input's name. The plan need not use them all."""
    owners: object = field(repr=False)
    """What keeps that memory alive. The loaded engine holds it."""
