"""The check of a generator: made-up prompts and forced steps, whose logits the entry has from the module in fp32.

Each bucket is given a padded prompt, and then jumps over hidden positions to each span, and to the cache's end.
"""

import base64
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import _native
from tensoracle.runtime.generation.decoding import Prompt
from tensoracle.runtime.generation.layout import Layout
from tensoracle.runtime.generation.steps import Ints, Steps
from tensoracle.runtime.graphs.made_up import Draw
from tensoracle.runtime.graphs.references import distance, host_tensors

# The module answers two rows. A larger bucket repeats them, in an order that shows rows that are swapped.
ROWS = 2
_FORCED_STEPS = 3
# One row of one step is too few values for the limit itself, but shows what the others would hide.
_STEP_MARGIN = 4
_MOST_COLUMNS = 1024
_FEATURES = np.linspace(-1, 1, 256, dtype=np.float32)

Answer = tuple[int, str]
"""A script's draw, and the encoded logits."""


@dataclass(frozen=True)
class Script:
    """It follows from the layout and the number of a draw, so an entry stores only that and the answers."""

    prompt: Prompt
    """As long as the cache."""
    pieces: Sequence[tuple[int, int]]
    """The start and the end of each run of tokens that is fed. The logits after each are compared."""
    source: NDArray[Any] | None
    source_mask: Ints | None


def _drawn_ids(vocabulary: int, length: int, seed: int) -> Ints:
    """The first and last ids tend to be special tokens, or rows that were never trained."""
    pool = np.linspace(vocabulary // 16, vocabulary * 3 // 4, 4096).astype(np.int32)
    return Draw(pool, seed).tensor((ROWS, length))


def _pieces(layout: Layout, chunk: int) -> list[tuple[int, int]]:
    """In each span this chunk, and then single tokens. The last span has those at its very end."""
    capacity, filled = layout.sizes.capacity, 0
    pieces: list[tuple[int, int]] = []
    # A length just over the next smaller chunk takes this one, with padding.
    length = min(max((size for size in layout.sizes.chunks if size < chunk), default=0) + 5, chunk)
    for begin, end in itertools.pairwise((0, *layout.spans[:-1], capacity)):
        start = max(filled, min(begin, end - chunk))
        edges = [start, *range(start + length, min(start + length + _FORCED_STEPS, end) + 1)]
        pieces += itertools.pairwise(edges)
        filled = edges[-1]
    return [
        *pieces,
        *((place, place + 1) for place in range(max(filled, capacity - _FORCED_STEPS), capacity)),
    ]


def script_count(layout: Layout) -> int:
    """Between them the scripts have every chunk, and every length of the source."""
    return max(len(layout.sizes.chunks) - 1, len(layout.sizes.source_lengths), 1)


def script_of(layout: Layout, index: int, draw: int) -> Script:
    """Each `draw` has other tokens."""
    chunks, lengths = layout.sizes.chunks[1:] or (1,), layout.sizes.source_lengths or (0,)
    pieces, length = _pieces(layout, chunks[index % len(chunks)]), lengths[index % len(lengths)]
    mask = np.zeros((ROWS, layout.sizes.capacity), np.int32)
    for start, end in pieces:
        mask[:, start:end] = 1
    mask[0, : pieces[0][1] // 2] = 0
    positions = np.maximum(np.arange(mask.shape[1]) - mask.argmax(1)[:, None], 0)
    prompt = Prompt(_drawn_ids(layout.vocabulary, mask.shape[1], 2 * draw + 1), mask, positions)
    source, seed = layout.source, 2 * draw + 2
    if source is None:
        return Script(prompt, pieces, None, None)
    if source.shape:
        return Script(prompt, pieces, Draw(_FEATURES, seed).tensor((ROWS, *source.shape)), None)
    source_mask = np.ones((ROWS, max(length - 1, 1)), np.int32)
    source_mask[0, length // 2 + 1 :] = 0
    return Script(prompt, pieces, _drawn_ids(source.vocabulary, source_mask.shape[1], seed), source_mask)


def compared_part(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Evenly spaced columns, less their mean: an offset changes no probability, and would hide an error."""
    kept = logits[..., :: -(-logits.shape[-1] // _MOST_COLUMNS)]
    # Some models rule tokens out with a huge negative logit.
    usual = np.abs(kept) < 1e4
    mean = np.where(usual, kept, 0).sum(-1, keepdims=True) / np.maximum(usual.sum(-1, keepdims=True), 1)
    return np.where(kept <= -1e4, 0, kept - mean).astype(np.float32)


def encode_answer(compared: NDArray[np.float32]) -> str:
    return base64.b64encode(compared.astype("<f4").tobytes()).decode()


def decode_answer(text: str) -> NDArray[np.float32]:
    """It has lost its shape."""
    return np.frombuffer(base64.b64decode(text), "<f4")


def judge(found: NDArray[np.float32], expected: NDArray[np.float32], limit: float) -> tuple[bool, str]:
    """Whether the compared parts agree, by the rule for every engine; and in words, how well."""
    rule = {"source": "the module in fp32", "advice": "", "outputs": {"logits": {"limit": limit, "scale": 0}}}
    ours, theirs = (host_tensors({"logits": np.ascontiguousarray(own)}) for own in (found, expected))
    verdict = json.loads(_native.judge_outputs(ours, theirs, json.dumps(rule)))
    return verdict["passed"], verdict["words"]


def least_limit(found: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    """The one that the check would need to pass `found` at any batch. Each is [pieces, ROWS, columns]."""
    by_row = [distance(found[:, row], expected[:, row]) for row in range(ROWS)]
    by_step = [distance(found[place], expected[place]) for place in np.ndindex(found.shape[:2])]
    return max(*by_row, max(by_step) / _STEP_MARGIN)


def _run(steps: Steps, script: Script, rows: Ints) -> NDArray[np.float32]:
    steps.begin(len(rows))
    if script.source is not None:
        steps.encode(script.source[rows], None if script.source_mask is None else script.source_mask[rows])
    steps.set_mask(script.prompt.mask[rows])
    found = []
    for start, end in script.pieces:
        steps.feed(script.prompt.ids[rows, start:end], script.prompt.positions[rows, start:end], start)
        logits = steps.logits()
        found.append(compared_part(logits if (logits < np.inf).all() else logits * np.nan))
    return np.stack(found)


def _failure_at(steps: Steps, batch: int, script: Script, answer: str, limit: float) -> str:
    rows = np.array([index.bit_count() % ROWS for index in range(batch)])
    found, expected = _run(steps, script, rows), decode_answer(answer).reshape(len(script.pieces), ROWS, -1)
    parts = [("", ..., 1)] + [
        (f", in row {row} after the tokens {start} to {end - 1}", (index, row), _STEP_MARGIN)
        for index, (start, end) in enumerate(script.pieces)
        for row in range(batch)
    ]
    for place, part, margin in parts:
        passed, words = judge(found[part], expected[:, rows][part], margin * limit)
        if not passed:
            return f"at a batch of {batch}{place}, {words}"
    return ""


def first_failure(steps: Steps, answers: Sequence[Answer], limit: float) -> str:
    """Runs every shape that the generator has, once. Empty if each gives the answers."""
    with steps.queue.scope():
        for index, (draw, answer) in enumerate(answers):
            script = script_of(steps.layout, index, draw)
            for batch in steps.layout.sizes.batches:
                if failure := _failure_at(steps, batch, script, answer, limit):
                    return failure
    return ""
