"""From a model and `dims` to the layout of its generator, or to the reason why it can have none."""

import numbers
from collections.abc import Mapping
from typing import Any

from tensoracle.core import ArgumentError, BuildError
from tensoracle.runtime.arrays.torch_tensors import dtype_of
from tensoracle.runtime.declaring.options import Buckets
from tensoracle.runtime.generation.layout import PART, Heads, Layout, Sizes, Source
from tensoracle.runtime.pytorch.generation.answers import Probe
from tensoracle.runtime.pytorch.generation.calling import cache_keyword, new_cache, own_part

_AXES = ("batch", "tokens", "prompt", "source")
USUAL_TOKENS, USUAL_SOURCE_LENGTHS = 1024, (64, 512)
# Each span has kernels of its own to compile, so each is four times as long as the one before.
_SPAN_RATIO = 4
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_LIMITS = ("max_target_positions", "max_position_embeddings", "max_seq_len")


def has_plain_layers(cache: Any) -> bool:
    """Whether each layer holds keys and values, and nothing else."""
    return all(type(layer).__name__ in _PLAIN_LAYERS for layer in cache.layers)


def refuse_other_caches(model: Any) -> None:
    """Raises BuildError unless the model's state is a KV cache."""
    usual = (
        cache_keyword(model)
        and model._supports_default_dynamic_cache()
        and not getattr(model, "_is_stateful", False)
    )
    if not usual or not has_plain_layers(own_part(new_cache(model))):
        raise BuildError(
            f"{type(model).__name__} keeps a recurrent or other state between tokens, and a generator's steps keep "
            "only attention's keys and values",
            kind="cache",
        )


def feature_shape(model: Any, example: Any = None) -> tuple[int, ...]:
    """That of one row of the encoder's input. It is empty for text, and for a decoder alone. Raises ArgumentError."""
    config, name = model.config, model.main_input_name
    if not config.is_encoder_decoder or name == "input_ids":
        return ()
    if example is not None:
        return tuple(example.shape[1:])
    if config.model_type == "whisper":
        return config.num_mel_bins, 2 * config.max_source_positions
    raise ArgumentError(
        f"{type(model).__name__} encodes {name!r}, whose shape is not known; give one as example="
    )


def position_limit(config: Any) -> int | None:
    return next((limit for name in _LIMITS if (limit := getattr(config, name, None)) and limit > 0), None)


def _sizes_in(dims: Mapping[str, Any], name: str, usual: tuple[int, ...]) -> tuple[int, ...]:
    given = dims.get(name)
    if given is None or isinstance(given, Buckets):
        return usual if given is None else given.sizes
    listed = given if isinstance(given, tuple) and len(given) == 3 else (given,)
    if not all(
        isinstance(size, numbers.Integral) and not isinstance(size, bool) and int(size) > 0 for size in listed
    ):
        raise ArgumentError(
            f"dims gives {name!r} {given!r}; give a positive size, or Buckets such as Buckets(1, 4)"
        )
    return tuple(sorted(set(map(int, listed))))


def parse_sizes(model: Any, dims: Any, *, has_text_source: bool) -> Sizes:
    """Raises ArgumentError."""
    dims, known = {} if dims is None else dims, _AXES[: 3 + has_text_source]
    if not isinstance(dims, Mapping) or not dims.keys() <= set(known):
        raise ArgumentError(
            f"dims is {dims!r}; a generator for {type(model).__name__} takes {', '.join(map(repr, known))}, as in "
            "{'batch': Buckets(1, 4), 'tokens': 2048}"
        )

    def within(name: str, usual: tuple[int, ...], limit: int | None) -> tuple[int, ...]:
        sizes = _sizes_in(dims, name, tuple(sorted({min(size, limit or size) for size in usual})))
        if limit and sizes[-1] > limit:
            raise ArgumentError(
                f"dims gives {name!r} {sizes[-1]}, but it can be at most {limit} for this model"
            )
        return sizes

    config = model.config
    capacity = within("tokens", (USUAL_TOKENS,), position_limit(config.get_text_config(decoder=True)))[-1]
    if capacity < 2:
        raise ArgumentError("dims gives 'tokens' 1; a row needs room for a prompt and a new token")
    # An encoder-decoder's prompt is a few tokens.
    usual = (16,) if config.is_encoder_decoder else (128,) if capacity > 128 else (16,)
    chunks = tuple(sorted({1, *within("prompt", usual, min(capacity, PART))}))
    lengths: tuple[int, ...] = ()
    if has_text_source:
        limit = position_limit(getattr(model.get_encoder(), "config", config))
        lengths = within("source", USUAL_SOURCE_LENGTHS, limit)
    return Sizes(_sizes_in(dims, "batch", (1,)), chunks, capacity, lengths)


def _heads_in(cache: Any) -> tuple[Heads, ...]:
    """A layer that shares another's keys holds none."""
    return tuple(
        Heads(index, kind, getattr(layer, kind).shape[1], getattr(layer, kind).shape[3])
        for index, layer in enumerate(cache.layers)
        if layer.get_seq_length()
        for kind in ("keys", "values")
    )


def _rows_of(table: Any, usual: int) -> int:
    return int(table.weight.shape[0]) if hasattr(table, "weight") else usual


def _rounded_up(positions: int) -> int:
    """To whole parts. TensorRT would pad rows that are not aligned on each step."""
    multiple = PART if positions > PART else 8
    return -(-positions // multiple) * multiple


def layout_of(model: Any, found: Probe, sizes: Sizes, features: tuple[int, ...], dtype: str | None) -> Layout:
    """Raises BuildError."""
    heads, source, decoder = _heads_in(own_part(found.cache)), None, model
    if found.hidden_shape:
        decoder, cross = model.get_decoder(), _heads_in(found.cache.cross_attention_cache)
        vocabulary = (
            0 if features else _rows_of(model.get_encoder().get_input_embeddings(), found.logit_count)
        )
        positions = found.hidden_shape[1] if features else sizes.source_lengths[-1]
        source = Source(features, vocabulary, positions, _rounded_up(positions), found.hidden_shape[2], cross)
    if not heads or (source and not source.heads):
        raise BuildError(f"{type(model).__name__} puts no keys and values in its cache", kind="cache")
    slots, spans = _rounded_up(sizes.capacity), [PART]
    while spans[-1] * _SPAN_RATIO**2 <= slots:
        spans.append(spans[-1] * _SPAN_RATIO)
    return Layout(
        sizes,
        dtype or dtype_of(model),
        (*spans, slots) if slots > 2 * PART else (slots,),
        _rows_of(decoder.get_input_embeddings(), found.logit_count),
        found.logit_count,
        heads,
        source,
    )
