"""Whisper's prompt: the tokens that say which language to expect, what to do, and whether to give times."""

from collections.abc import Mapping
from typing import Any

from tensoracle.core import ArgumentError
from tensoracle.runtime.generation.sampler import Timestamps

OPTIONS = ("language", "task", "return_timestamps")
# Where an entry's generation config has the code of each language's name.
LANGUAGE_NAMES = "language_to_code"


def is_whisper(config: Mapping[str, Any]) -> bool:
    return "no_timestamps_token_id" in config


def languages_of(config: Mapping[str, Any]) -> dict[str, int]:
    """The token of each code, such as "en". An English-only model has none."""
    known = config.get("lang_to_id", {}) if config.get("is_multilingual", True) else {}
    return {name.strip("<|>"): token for name, token in known.items()}


def _forced(settings: Mapping[str, Any], place: int, known: Mapping[str, int]) -> str | None:
    """An older config names the language and the task by their tokens."""
    tokens = dict(map(tuple, settings.get("forced_decoder_ids") or ()))
    return next((name for name, token in known.items() if token == tokens.get(place)), None)


def _language(settings: Mapping[str, Any]) -> Any:
    return settings.get("language", _forced(settings, 1, languages_of(settings)))


def detects_language(settings: Mapping[str, Any]) -> bool:
    """Whether the second token of the prompt is still to be chosen."""
    return bool(languages_of(settings)) and _language(settings) is None


def _token(name: str, value: object, known: Mapping[str, int], spellings: Mapping[str, str]) -> int:
    word = value.strip("<|>").lower() if isinstance(value, str) else ""
    if spellings.get(word, word) not in known:
        raise ArgumentError(f"{name} is {value!r}; this model has {', '.join(sorted(known))}")
    return known[spellings.get(word, word)]


def whisper_prompt(settings: Mapping[str, Any]) -> list[int]:
    """`settings` are the caller's options over the generation config. Raises ArgumentError."""
    is_multilingual = bool(languages_of(settings))
    languages, tasks = (
        (languages_of(settings), settings["task_to_id"])
        if is_multilingual
        else ({"en": 0}, {"transcribe": 0})
    )
    language = min(languages) if _language(settings) is None else _language(settings)
    task = settings.get("task", _forced(settings, 2, tasks) or "transcribe")
    chosen = [
        _token("language", language, languages, settings.get(LANGUAGE_NAMES, {})),
        _token("task", task, tasks, {}),
    ]
    plain = [] if settings.get("return_timestamps") else [settings["no_timestamps_token_id"]]
    return [settings["decoder_start_token_id"], *(chosen if is_multilingual else ()), *plain]


def timestamps_of(settings: Mapping[str, Any], config: Mapping[str, Any]) -> Timestamps | None:
    if not is_whisper(config) or not settings.get("return_timestamps"):
        return None
    end = config["eos_token_id"]
    first, most = config["no_timestamps_token_id"] + 1, config.get("max_initial_timestamp_index")
    return Timestamps(first, end[0] if isinstance(end, list) else end, most)
