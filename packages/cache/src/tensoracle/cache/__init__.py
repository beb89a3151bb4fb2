"""Operate engine caches, with no GPU and no TensorRT."""

from tensoracle.cache.cache import Cache
from tensoracle.cache.entries import CachedEntry, Difference, EntryDetails, SampleVerdict, Verification
from tensoracle.cache.prune import PruneItem, PrunePlan, PruneReport, parse_size

__all__ = [
    "Cache",
    "CachedEntry",
    "Difference",
    "EntryDetails",
    "PruneItem",
    "PrunePlan",
    "PruneReport",
    "SampleVerdict",
    "Verification",
    "parse_size",
]
