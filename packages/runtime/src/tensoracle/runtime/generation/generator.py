"""A model's token loop on one GPU."""

import dataclasses
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar, Unpack

import numpy as np

from tensoracle.core import ArgumentError, StateError
from tensoracle.runtime.generation import speech
from tensoracle.runtime.generation.decoding import Decoding, Prompt
from tensoracle.runtime.generation.request import (
    GenerateOptions,
    Request,
    Settings,
    parse_rows,
    parse_source,
    prompt_of,
)
from tensoracle.runtime.generation.sampler import Sampler
from tensoracle.runtime.generation.steps import Steps
from tensoracle.runtime.running.entry import Entry

Tokens = list[int | None]
_Result = TypeVar("_Result")


class _Turn:
    """A request that has the cache, and its tokens that nobody has asked for yet."""

    def __init__(self, decoding: Decoding) -> None:
        self.decoding = decoding
        self.waiting: deque[Tokens] = deque()
        self.failure: Exception | None = None

    def advance(self) -> None:
        # An exception may come between a launch and its count, so the loop cannot go on after one.
        self.failure = StateError("this stream was interrupted; start another", kind="interrupted")
        try:
            self.waiting.append(self.decoding.next())
        except Exception as error:
            self.failure = error
        else:
            self.failure = None

    @property
    def can_advance(self) -> bool:
        return self.failure is None and not self.decoding.is_over

    def take(self) -> Tokens | None:
        """None after the last."""
        if not self.waiting and self.can_advance:
            self.advance()
        if not self.waiting and self.failure is not None:
            raise self.failure
        return self.waiting.popleft() if self.waiting else None


class Generator:
    """A model that generates tokens, from `load_generator`. Threads may share it, and take turns."""

    def __init__(self, steps: Steps, sampler: Sampler, config: Mapping[str, Any]) -> None:
        self._steps, self._sampler, self._layout = steps, sampler, steps.layout
        self._lock, self._process = threading.RLock(), os.getpid()
        self._is_busy = self._is_closed = False
        self._unfinished: weakref.ref[_Turn] | None = None
        self._last: tuple[Decoding, Prompt] | None = None
        self.config = config
        """The model's generation config, which has the defaults of `generate`."""

    @property
    def entry(self) -> Entry:
        """That of the steps."""
        return self._steps.engines[0].entry

    @property
    def capacity(self) -> int:
        """The most tokens in a row, with its prompt."""
        return self._layout.sizes.capacity

    @property
    def max_batch(self) -> int:
        return self._layout.sizes.batches[-1]

    def generate(self, inputs: Any, /, **options: Unpack[GenerateOptions]) -> Any:
        """The new tokens, as a list; for a batch, a list for each row. A row ends with its end-of-sequence token.

        `inputs` is a prompt's ids, or a batch of prompts of any lengths. For an encoder-decoder it is the source: ids,
        or features such as Whisper's spectrogram. See GenerateOptions for the keywords.

        Raises ArgumentError before anything runs, and ExecutionError if the logits overflow.
        """
        request = self._parse(inputs, options)
        with self._lock:
            steps = list(self._tokens(request))
        rows = [[own[row] for own in steps if own[row] is not None] for row in range(len(request.prompt.ids))]
        return rows[0] if request.is_single else rows

    def stream(self, inputs: Any, /, **options: Unpack[GenerateOptions]) -> Iterator[Any]:
        """As `generate`, but yields each token as it comes. For a batch it yields lists, with None for a row that has
        ended.

        To stop early, drop or close it. If another request comes while it is open, its remaining tokens are made
        first, and kept for it.
        """
        request = self._parse(inputs, options)
        return (tokens[0] if request.is_single else tokens for tokens in self._tokens(request))

    def _parse(self, inputs: Any, options: Mapping[str, Any]) -> Request:
        self._check_open()
        if isinstance(inputs, Mapping) and (
            names := [n for n in ("input_ids", "input_features") if n in inputs]
        ):
            inputs, options = inputs[names[0]], {"attention_mask": inputs.get("attention_mask"), **options}
        layout, settings = self._layout, Settings(options, self.config, self._layout)
        unfit = [
            *speech.OPTIONS * (not speech.is_whisper(self.config)),
            *["decoder_input_ids"] * (not layout.source),
        ]
        if wrong := [name for name in unfit if name in settings.given]:
            kind = "Whisper" if wrong[0] in speech.OPTIONS else "an encoder-decoder"
            raise ArgumentError(f"{wrong[0]} is for {kind}, which {self.entry.name!r} is not")
        mask, source, source_mask = settings.given.get("attention_mask"), None, None
        if layout.source is None:
            rows, is_single = parse_rows(inputs, mask, layout.vocabulary, "the prompt")
        else:
            source, source_mask, is_single = parse_source(inputs, mask, layout.source)
            rows = self._decoder_prompts(settings, len(source))
        if len(rows) > self.max_batch:
            raise ArgumentError(
                f"the batch has {len(rows)} rows, and this generator takes {self.max_batch}; split it, or build the "
                "generator with a larger 'batch' in dims",
                kind="capacity",
            )
        length = max(map(len, rows))
        most = settings.most_tokens(length)
        rules = settings.rules(length, most, speech.timestamps_of(settings.all, self.config))
        detects = "decoder_input_ids" not in settings.given and speech.detects_language(settings.all)
        return Request(prompt_of(rows), rules, most, is_single, source, source_mask, detects)

    def _decoder_prompts(self, settings: Settings, count: int) -> list[list[int]]:
        given = settings.given.get("decoder_input_ids")
        if given is None and speech.is_whisper(self.config):
            given = speech.whisper_prompt(settings.all)
        elif given is None:
            given = (settings.tokens("decoder_start_token_id") or settings.tokens("bos_token_id"))[:1]
        rows, is_single = parse_rows(given, None, self._layout.vocabulary, "decoder_input_ids")
        if not is_single and (len(rows) != count or len(set(map(len, rows))) > 1):
            raise ArgumentError(f"decoder_input_ids must be one row, or {count} rows of one length")
        return rows * count if is_single else rows

    def _check_open(self) -> None:
        if self._is_closed:
            raise StateError("this generator is closed", kind="closed")
        if self._process != os.getpid():
            raise StateError(
                "this generator was loaded before a fork; load it in the child instead", kind="forked"
            )

    def _on_gpu(self, work: Callable[[], _Result]) -> _Result:
        """It is no context manager, since Ctrl-C could come between entering one and its body."""
        self._check_open()
        with self._lock:
            self._check_open()
            if self._is_busy:
                raise StateError("this thread is in the middle of the generator's call", kind="busy")
            try:
                self._is_busy = True
                with self._steps.queue.scope():
                    return work()
            finally:
                self._is_busy = False
                if self._is_closed:
                    self._steps.close()

    def _tokens(self, request: Request) -> Iterator[Tokens]:
        if not request.most_tokens:
            return
        turn = self._on_gpu(lambda: self._start(request))
        try:
            while (tokens := self._on_gpu(turn.take)) is not None:
                yield tokens
        finally:
            # A traceback may keep it alive, and the next request must not finish it.
            turn.failure = StateError("this stream is closed", kind="closed")

    def _start(self, request: Request) -> _Turn:
        earlier = self._unfinished and self._unfinished()
        while earlier and earlier.can_advance:
            earlier.advance()
        steps, prompt = self._steps, request.prompt
        steps.queue.switch_to(None)
        cached, self._last = self._cached_part(request), None
        if not cached:
            steps.begin(len(prompt.ids))
        if request.source is not None:
            steps.encode(request.source, request.source_mask)
        if request.detects_language:
            prompt = self._with_languages(prompt)
        turn = _Turn(
            Decoding(steps, self._sampler, prompt, request.rules, request.most_tokens, cached=cached)
        )
        self._unfinished, self._last = weakref.ref(turn), (turn.decoding, prompt)
        return turn

    def _cached_part(self, request: Request) -> int:
        """How much of the prompt is in the cache, if it continues the last request, as a chat's next turn does."""
        if self._last is None or request.source is not None:
            return 0
        (decoding, before), prompt = self._last, request.prompt
        length = before.ids.shape[1]
        if prompt.ids.shape[1] <= length or not decoding.count or decoding.has_failed:
            return 0
        if not all(
            np.array_equal(a[:, :length], b)
            for a, b in ((prompt.ids, before.ids), (prompt.mask, before.mask))
        ):
            return 0
        # The last token that was chosen may not have been fed, and the prompt's last must be, for its logits.
        end = min(length + decoding.count, prompt.ids.shape[1]) - 1
        same = (prompt.ids[:, length:end] == self._sampler.chosen[: len(prompt.ids), length:end]).all(0)
        return int(length + np.append(same, False).argmin())

    def _with_languages(self, prompt: Prompt) -> Prompt:
        """Whisper names the language as the token after the first."""
        steps, tokens = self._steps, np.array(list(speech.languages_of(self.config).values()))
        steps.set_mask(prompt.mask)
        steps.feed(prompt.ids[:, :1], prompt.positions[:, :1], 0)
        ids = prompt.ids.copy()
        ids[:, 1] = tokens[steps.logits()[: len(ids), tokens].argmax(1)]
        return dataclasses.replace(prompt, ids=ids)

    def close(self) -> None:
        """Waits for a running call, and frees the engines and the cache. Closing again does nothing."""
        with self._lock:
            self._is_closed = True
            if not self._is_busy:
                self._steps.close()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Generator {self.entry.name!r} {self.entry.key[:12]}: {self.max_batch} x {self.capacity} tokens>"
