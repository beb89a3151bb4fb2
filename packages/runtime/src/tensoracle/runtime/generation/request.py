"""From a caller's prompts and options to a request that is known to fit. Nothing here touches the GPU."""

import math
import numbers
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import ArgumentError
from tensoracle.runtime.arrays.on_device import to_host
from tensoracle.runtime.generation.decoding import Prompt, positions_of
from tensoracle.runtime.generation.layout import Layout, Source
from tensoracle.runtime.generation.sampler import Rules, Timestamps
from tensoracle.runtime.generation.steps import Ints

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_SMALLEST, _LARGEST = 1e-20, 1e20


class GenerateOptions(TypedDict, total=False):
    """The keywords of `generate` and `stream`. docs/generation.md describes each."""

    attention_mask: Any
    max_new_tokens: int | None
    min_new_tokens: int | None
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    suppress_tokens: Iterable[int] | None
    begin_suppress_tokens: Iterable[int] | None
    eos_token_id: int | Iterable[int] | None
    decoder_input_ids: Any
    language: str | None
    task: str | None
    return_timestamps: bool | None


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    rules: Rules
    most_tokens: int
    is_single: bool
    """Whether the caller gave one row, and not a batch."""
    source: NDArray[Any] | None = None
    source_mask: Ints | None = None
    detects_language: bool = False


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _plain(value: Any) -> Any:
    value = to_host(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def parse_rows(given: Any, mask: Any, vocabulary: int, what: str) -> tuple[list[list[int]], bool]:
    """Each row's ids without its padding, and whether it was one row. Raises ArgumentError."""
    rows = _plain(given)
    if not _is_list(rows):
        advice = "; tokenize it first" if isinstance(rows, str) else ""
        raise ArgumentError(f"{what} is a {type(given).__name__}; give token ids, or a batch of them{advice}")
    is_single = not len(rows) or not _is_list(_plain(rows[0]))
    rows = [rows] if is_single else [_plain(row) for row in rows]
    if not all(map(_is_list, rows)):
        raise ArgumentError(f"{what} mixes ids and rows of ids")
    if mask is not None:
        flags = _plain(mask)
        flags = [_plain(row) for row in ([flags] if is_single or not _is_list(flags) else flags)]
        if [len(row) if _is_list(row) else None for row in flags] != [len(row) for row in rows]:
            raise ArgumentError(f"attention_mask does not have the shape of {what}")
        rows = [
            [one for one, kept in zip(*pair, strict=True) if kept] for pair in zip(rows, flags, strict=True)
        ]
    for index, row in enumerate(rows):
        label = what if is_single else f"row {index} of {what}"
        if not len(row):
            raise ArgumentError(
                f"{label} is empty; give at least one token, such as the model's first special one"
            )
        for token in row:
            if not (type(token) is int or _is_integer(_plain(token))) or not 0 <= token < vocabulary:
                raise ArgumentError(f"{label} has {token!r}; the vocabulary's ids are 0 to {vocabulary - 1}")
    return [list(map(int, row)) for row in rows], is_single


def padded(rows: Sequence[Sequence[int]], *, at_start: bool) -> tuple[Ints, Ints]:
    """The ids, and their mask."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    mask = mask[:, ::-1] if at_start else mask
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = np.concatenate(rows)
    return ids, mask.astype(np.int32)


def parse_source(given: Any, mask: Any, source: Source) -> tuple[NDArray[Any], Ints | None, bool]:
    """An encoder's input, its mask if it is text, and whether it was one row. Raises ArgumentError."""
    if not source.shape:
        rows, is_single = parse_rows(given, mask, source.vocabulary, "the source")
        if (longest := max(map(len, rows))) > source.positions:
            raise ArgumentError(
                f"the source has {longest} tokens, and the encoder takes {source.positions}; shorten it, or build the "
                "generator with a larger 'source' in dims",
                kind="capacity",
            )
        return *padded(rows, at_start=False), is_single
    try:
        features = np.asarray(to_host(given), np.float32)
    except (TypeError, ValueError):
        raise ArgumentError(
            f"the source is a {type(given).__name__}; give an array of {source.shape}"
        ) from None
    if source.shape not in (features.shape, features.shape[1:]) or not features.size:
        raise ArgumentError(
            f"the source has shape {features.shape}; give {source.shape}, or a batch of those"
        )
    if not np.isfinite(features).all():
        raise ArgumentError("the source holds a NaN or an infinity")
    return features.reshape(-1, *source.shape), None, features.shape == source.shape


class Settings:
    """The caller's options, over the model's generation config."""

    def __init__(self, options: Mapping[str, Any], config: Mapping[str, Any], layout: Layout) -> None:
        if unknown := options.keys() - GenerateOptions.__annotations__.keys():
            known = ", ".join(GenerateOptions.__annotations__)
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}; the options are {known}")
        self.given = {name: value for name, value in options.items() if value is not None}
        self.all, self._layout = {**config, **self.given}, layout

    def number(self, name: str, usual: float, least: float, most: float) -> Any:
        """It is an integer if `usual` is."""
        value, whole = self.all.get(name, usual), isinstance(usual, int)
        is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(
            value, bool
        )
        if not is_number or not least <= value <= most:
            low = "above 0" if least == _SMALLEST else f"from {least}"
            span = low if most in (math.inf, _LARGEST) else f"{low} to {most}"
            raise ArgumentError(f"{name} is {value!r}; give {'an integer' if whole else 'a number'} {span}")
        return int(value) if whole else float(value)

    def tokens(self, name: str) -> tuple[int, ...]:
        value, count = _plain(self.all.get(name, ())), self._layout.logits
        tokens = tuple(value) if isinstance(value, Iterable) else (value,)
        if name in self.given and not all(_is_integer(token) and 0 <= token < count for token in tokens):
            raise ArgumentError(f"{name} is {value!r}; give ids from 0 to {count - 1}")
        return tuple(int(token) for token in tokens if 0 <= token < count)

    def most_tokens(self, length: int) -> int:
        """A length that the caller asks for must fit. That of the config is cut to the room that is left."""
        capacity = self._layout.sizes.capacity
        usual = max(self.all.get("max_length", 0) - length, 0) or capacity
        wanted: int = self.number("max_new_tokens", usual, 0, math.inf)
        needed = wanted if "max_new_tokens" in self.given else 1
        if length + needed > capacity:
            raise ArgumentError(
                f"the prompt has {length} tokens, and with {needed} more that is past the capacity of {capacity}; ask "
                "for fewer, or build the generator with more 'tokens' in dims",
                kind="capacity",
            )
        return min(wanted, capacity - length)

    def rules(self, length: int, most_tokens: int, timestamps: Timestamps | None) -> Rules:
        temperature = self.number("temperature", 1.0, 0, _LARGEST)
        asks = not self.given.keys().isdisjoint(_SAMPLING)
        samples = self.given.get("do_sample", asks or self.all.get("do_sample", False))
        first, last = (next(iter(self.tokens(f"forced_{end}_token_id")), None) for end in ("bos", "eos"))
        single_words = (words[0] for words in self.all.get("bad_words_ids", ()) if len(words) == 1)
        ends, capacity = self.tokens("eos_token_id"), self._layout.sizes.capacity
        least = length + self.number("min_new_tokens", 0, 0, math.inf)
        return Rules(
            end_tokens=ends,
            samples=bool(samples) and temperature >= _SMALLEST,
            seed=self.number("seed", secrets.randbits(64), 0, 2**64 - 1),
            temperature=temperature,
            top_k=min(self.number("top_k", 0, 0, math.inf), self._layout.logits),
            top_p=self.number("top_p", 1.0, 0, 1),
            min_p=self.number("min_p", 0.0, 0, 1),
            repetition_penalty=self.number("repetition_penalty", 1.0, _SMALLEST, _LARGEST),
            no_repeat_ngram_size=min(self.number("no_repeat_ngram_size", 0, 0, math.inf), capacity + 1),
            suppress_tokens=(
                *self.tokens("suppress_tokens"),
                *(word for word in single_words if word not in ends),
            ),
            begin_suppress_tokens=self.tokens("begin_suppress_tokens"),
            begin_suppress_at=length + (length == 1 and first is not None),
            min_length=min(
                least if "min_new_tokens" in self.all else self.all.get("min_length", 0), capacity
            ),
            forced_first=first,
            forced_last=last,
            forced_last_at=-1 if last is None else length + most_tokens - 1,
            timestamps=timestamps,
        )


def prompt_of(rows: Sequence[Sequence[int]]) -> Prompt:
    ids, mask = padded(rows, at_start=True)
    return Prompt(ids, mask, positions_of(mask))
