"""Hashing weights, beside hashlib. It needs no GPU."""

import functools
import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tensoracle.core import digest_file

SIZE = 1 << 30


def measure_hashing(folder: Path) -> dict[str, float]:
    """GB/s on a file in the page cache: the best of three turns."""
    path = folder / "random.bin"
    path.write_bytes(np.random.default_rng(0).bytes(SIZE))
    # Otherwise the kernel would write the file back during the first turns.
    os.sync()

    def with_hashlib() -> None:
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")

    cores = len(os.sched_getaffinity(0))
    contenders: dict[str, Callable[[], object]] = {"hashlib": with_hashlib}
    for threads in sorted({min(count, cores) for count in (1, 2, 4, 8, cores)}):
        contenders[f"{threads} thread{'s' * (threads > 1)}"] = functools.partial(digest_file, path, threads)
    rates = dict.fromkeys(contenders, 0.0)
    for _ in range(3):
        for name, call in contenders.items():
            start = time.perf_counter()
            call()
            rates[name] = max(rates[name], SIZE / 1e9 / (time.perf_counter() - start))
    path.unlink()
    return rates
