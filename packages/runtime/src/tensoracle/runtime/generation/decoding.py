"""The token loop. The GPU is always one step ahead of the host, so it never waits to be told a token."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensoracle.core import ExecutionError
from tensoracle.runtime.generation.sampler import NOT_FINITE, Rules, Sampler
from tensoracle.runtime.generation.steps import Ints, Steps


@dataclass(frozen=True)
class Prompt:
    """Each array is [rows, length]. Rows are padded at their start."""

    ids: Ints
    mask: Ints
    positions: Ints


def positions_of(mask: Ints) -> Ints:
    """As transformers numbers them: padding is not counted."""
    return np.where(mask != 0, (mask != 0).cumsum(1) - 1, 0)


Around = Callable[[], contextlib.AbstractContextManager[object]]


class Decoding:
    """One request. `steps.begin` has been called for it, and any encoder has run."""

    def __init__(
        self,
        steps: Steps,
        sampler: Sampler,
        prompt: Prompt,
        rules: Rules,
        most_tokens: int,
        *,
        cached: int = 0,
        around: Around = contextlib.nullcontext,
    ) -> None:
        """The cache has the prompt's first `cached` tokens. The queueing of each choice happens inside `around()`."""
        self._steps, self._sampler, self._rules, self._around = steps, sampler, rules, around
        self._most, self._queued = most_tokens, 0
        self._rows, self._length = prompt.ids.shape
        self.count = 0
        """The tokens that `next` has given for each row."""
        self.ended, self.has_failed = [False] * self._rows, False
        steps.set_mask(prompt.mask)
        steps.feed(prompt.ids[:, cached:], prompt.positions[:, cached:], cached)
        sampler.prepare(rules, prompt.ids, prompt.mask, prompt.positions)

    @property
    def is_over(self) -> bool:
        return self.count == self._most or all(self.ended)

    def _queue_choice(self) -> None:
        with self._around():
            if self._queued:
                self._sampler.step_and_choose(self._length + self._queued - 1)
            else:
                self._sampler.choose()
        self._steps.queue.record(self._sampler.events[self._queued % 2])
        self._queued += 1

    def next(self) -> list[int | None]:
        """Each row's next token, or None if it has ended. Raises ExecutionError for logits that are not finite."""
        while self._queued < min(self.count + 2, self._most):
            self._queue_choice()
        self._steps.queue.wait_for(self._sampler.events[self.count % 2])
        chosen = self._sampler.chosen[: self._rows, self._length + self.count].tolist()
        tokens = [None if ended else token for token, ended in zip(chosen, self.ended, strict=True)]
        if NOT_FINITE in tokens:
            self.has_failed = True
            raise ExecutionError(
                f"the logits of row {tokens.index(NOT_FINITE)} are not finite at new token {self.count + 1}. If a "
                f"value overflowed {self._steps.layout.dtype}, build the generator with dtype='bfloat16'.",
                kind="not_finite",
            )
        self.count += 1
        self.ended = [token is None or token in self._rules.end_tokens for token in tokens]
        return tokens
