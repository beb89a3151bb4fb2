"""Sentences to the engine's inputs."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer


class BatchTokenizer:
    def __init__(self, path: Path, max_length: int) -> None:
        # Set in the file's own terms, which tokenizers 0.x and 1.x both read; their methods differ.
        truncation = {"max_length": max_length, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
        settings = json.loads(path.read_bytes()) | {"truncation": truncation, "padding": None}
        self._tokenizer = Tokenizer.from_str(json.dumps(settings))

    def __call__(self, sentences: Sequence[str]) -> dict[str, NDArray[np.int32]]:
        """`ids` and `mask`, padded to the longest sentence."""
        rows = [self._tokenizer.encode(sentence).ids for sentence in sentences]
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int32)
        ids[mask] = np.concatenate(rows)
        return {"ids": ids, "mask": mask.astype(np.int32)}
