"""Sentences to the engine's inputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

_SHORTEST = 16


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class BatchTokenizer:
    def __init__(self, path: Path, max_length: int) -> None:
        self._tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8"))
        self._tokenizer.enable_truncation(max_length)
        self._tokenizer.enable_padding()
        self._max_length = max_length

    def __call__(self, sentences: Sequence[str]) -> dict[str, NDArray[np.int32]]:
        """`ids` and `mask`, padded to powers of two: TensorRT-RTX may compile kernels for each new shape.

        The added rows repeat the last sentence, and the added tokens are masked.
        """
        encoded = self._tokenizer.encode_batch(list(sentences))
        encoded += encoded[-1:] * (_power_of_two(len(encoded)) - len(encoded))
        longest = len(encoded[0])
        added = min(max(_power_of_two(longest), _SHORTEST), self._max_length) - longest
        columns = {"ids": [item.ids for item in encoded], "mask": [item.attention_mask for item in encoded]}
        return {
            name: np.pad(np.array(rows, np.int32), ((0, 0), (0, added))) for name, rows in columns.items()
        }
