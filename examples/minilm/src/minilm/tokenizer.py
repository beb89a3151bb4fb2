"""Sentences to the engine's inputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer


class BatchTokenizer:
    def __init__(self, path: Path, max_length: int) -> None:
        self._tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8"))
        self._tokenizer.enable_truncation(max_length)
        self._tokenizer.enable_padding()

    def __call__(self, sentences: Sequence[str]) -> dict[str, NDArray[np.int32]]:
        """`ids` and `mask`, as long as the longest sentence."""
        encoded = self._tokenizer.encode_batch(list(sentences))
        columns = {"ids": [item.ids for item in encoded], "mask": [item.attention_mask for item in encoded]}
        return {name: np.array(rows, np.int32) for name, rows in columns.items()}
