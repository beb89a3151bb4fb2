"""transformers' logits processors and stopping criteria, as the rules that the GPU applies."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensoracle.runtime.generation.decoding import Prompt
from tensoracle.runtime.generation.sampler import Rules, Timestamps

Fields = dict[str, Any]


def _ids(tokens: Any) -> tuple[int, ...]:
    return tuple(torch.as_tensor(tokens).flatten().tolist())


def _is_own(value: object, name: str) -> bool:
    """A subclass may do anything."""
    return type(value).__name__ == name and type(value).__module__.startswith("transformers.generation.")


def _repetition(given: Any, rules: Rules, prompt: Prompt) -> Fields | None:
    ignored = given.prompt_ignore_length
    if ignored is not None and _ids(ignored) != tuple(prompt.mask.argmax(1).tolist()):
        return None
    return {"repetition_penalty": given.penalty, "penalises_padding": ignored is None}


def _least_length(length: int, given: Any, rules: Rules) -> Fields | None:
    same_ends = set(_ids(given.eos_token_id)) == set(rules.end_tokens)
    return {"min_length": max(rules.min_length, min(length, 1 << 30))} if same_ends else None


def _bad_words(given: Any, rules: Rules, prompt: Prompt) -> Fields | None:
    words = list(given.sequence_bias)
    if any(len(word) != 1 for word in words):
        return None
    return {"suppress_tokens": (*rules.suppress_tokens, *(word[0] for word in words))}


def _forced_last(given: Any, rules: Rules, prompt: Prompt) -> Fields | None:
    first, *others = _ids(given.eos_token_id)
    return None if others else {"forced_last": first, "forced_last_at": given.max_length - 1}


def _suppress_first(given: Any, rules: Rules, prompt: Prompt) -> Fields | None:
    if rules.begin_suppress_at not in (-1, given.begin_index):
        return None
    tokens = (*rules.begin_suppress_tokens, *_ids(given.begin_suppress_tokens))
    return {"begin_suppress_tokens": tokens, "begin_suppress_at": given.begin_index}


def _timestamps(given: Any, rules: Rules, prompt: Prompt) -> Fields | None:
    usual = given._detect_timestamp_from_logprob and isinstance(given.eos_token_id, int)
    if not usual or given.begin_index != prompt.ids.shape[1]:
        return None
    return {
        "timestamps": Timestamps(given.timestamp_begin, given.eos_token_id, given.max_initial_timestamp_index)
    }


def _filter(name: str) -> Callable[[Any, Rules, Prompt], Fields | None]:
    def fields(given: Any, rules: Rules, prompt: Prompt) -> Fields | None:
        usual = given.filter_value == -float("inf") and getattr(given, "min_tokens_to_keep", 1) == 1
        return {name: min(getattr(given, name), 1 << 30)} if usual and rules.samples else None

    return fields


# In the kernel's order. Those of one stage give the same scores in any order.
_STAGES: Sequence[dict[str, Callable[[Any, Rules, Prompt], Fields | None]]] = (
    {"RepetitionPenaltyLogitsProcessor": _repetition},
    {
        "NoRepeatNGramLogitsProcessor": lambda given, *_: {
            "no_repeat_ngram_size": min(given.ngram_size, 1 << 30)
        }
    },
    {
        "NoBadWordsLogitsProcessor": _bad_words,
        "MinLengthLogitsProcessor": lambda given, rules, _: _least_length(given.min_length, given, rules),
        "MinNewTokensLengthLogitsProcessor": lambda given, rules, _: _least_length(
            given.prompt_length_to_skip + given.min_new_tokens, given, rules
        ),
    },
    {"ForcedBOSTokenLogitsProcessor": lambda given, *_: {"forced_first": given.bos_token_id}},
    {"ForcedEOSTokenLogitsProcessor": _forced_last},
    {
        "SuppressTokensLogitsProcessor": lambda given, rules, _: {
            "suppress_tokens": (*rules.suppress_tokens, *_ids(given.suppress_tokens))
        },
        "SuppressTokensAtBeginLogitsProcessor": _suppress_first,
    },
    {"WhisperTimeStampLogitsProcessor": _timestamps},
    {
        "TemperatureLogitsWarper": lambda given, rules, _: (
            {"temperature": given.temperature} if rules.samples else None
        )
    },
    {"TopKLogitsWarper": _filter("top_k")},
    {"TopPLogitsWarper": _filter("top_p")},
    {"MinPLogitsWarper": _filter("min_p")},
)


def with_processors(rules: Rules, processors: Sequence[Any], prompt: Prompt) -> Rules | None:
    """None if the kernel lacks one of them, or would apply them in another order."""
    reached = -1
    for given in processors:
        name = type(given).__name__
        stage = next((index for index, known in enumerate(_STAGES) if name in known), -1)
        may_repeat = stage >= 0 and len(_STAGES[stage]) > 1
        if stage < 0 or stage + may_repeat <= reached or not _is_own(given, name):
            return None
        if (fields := _STAGES[stage][name](given, rules, prompt)) is None:
            return None
        rules, reached = dataclasses.replace(rules, **fields), stage
    # The kernel suppresses after it forces, and transformers bans bad words before.
    return None if {rules.forced_first, rules.forced_last} & set(rules.suppress_tokens) else rules


def sort_criteria(criteria: Sequence[Any]) -> tuple[int | None, tuple[int, ...], list[Any]]:
    """The most tokens in a row, the tokens that end one, and the criteria that must run on the host."""
    lengths = [given.max_length for given in criteria if _is_own(given, "MaxLengthCriteria")]
    ends = [
        token
        for given in criteria
        if _is_own(given, "EosTokenCriteria")
        for token in _ids(given.eos_token_id)
    ]
    others = [
        own for own in criteria if not (_is_own(own, "MaxLengthCriteria") or _is_own(own, "EosTokenCriteria"))
    ]
    return min(lengths, default=None), tuple(ends), others
