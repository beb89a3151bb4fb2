"""Operate engine caches, with no GPU and no TensorRT."""

from tensoracle.cache.cache import Cache
from tensoracle.cache.entries import CachedEntry, Difference, EntryDetails, SampleVerdict, Verification
from tensoracle.cache.prune import PruneItem, PrunePlan, PruneReport, parse_size
from tensoracle.cache.remote import Remote, RemoteEntry, Transfer
from tensoracle.cache.remote_files import RemoteError
from tensoracle.cache.triton import TritonModel

__all__ = [
    "Cache",
    "CachedEntry",
    "Difference",
    "EntryDetails",
    "PruneItem",
    "PrunePlan",
    "PruneReport",
    "Remote",
    "RemoteEntry",
    "RemoteError",
    "SampleVerdict",
    "Transfer",
    "TritonModel",
    "Verification",
    "parse_size",
]
