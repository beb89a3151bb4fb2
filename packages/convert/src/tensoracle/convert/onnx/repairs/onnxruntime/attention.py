"""Formulas for onnxruntime's attention operators. Within them q, k and v are [B, H, T, D]."""

import itertools

import numpy as np

from tensoracle.convert.onnx.graph.editing import TO_THE_END
from tensoracle.convert.onnx.graph.layout import (
    Size,
    clamp,
    concat,
    count_to,
    cut,
    integers,
    length,
    reshape,
    take,
    transpose,
    unsqueeze,
    vector,
)
from tensoracle.convert.onnx.graph.matching import constant, rank, size
from tensoracle.convert.onnx.graph.replacing import Formula, Replacement
from tensoracle.convert.onnx.graph.resampling import real
from tensoracle.convert.onnx.graph.terms import INT64, Term, where
from tensoracle.convert.onnx.repairs.onnxruntime.layers import Unsupported, known_rank, plus, refuse_results


def _refuse(new: Replacement, attributes: str, operands: range) -> None:
    for name in (name for name in attributes.split() if new.attribute(name, 0) not in (0, -1, "NONE")):
        raise Unsupported(f"the attribute {name}")
    for term in filter(None, map(new.optional, operands)):
        raise Unsupported(f"the further operand {term.value.name!r}")


def _part(x: Term, axis: int, start: int, end: int) -> Term:
    """A part of a constant is a constant, so that the later passes see a linear layer."""
    known = constant(x.value)
    return cut(x, axis, start, end) if known is None else x.like(np.take(known, range(start, end), axis))


def _heads(x: Term, count: int) -> Term:
    width = size(x.value, -1)
    return transpose(reshape(x, 0, 0, count, width // count if width else -1), 0, 2, 1, 3)


def _scores(new: Replacement, query: Term, key: Term) -> Term:
    width = length(query, 3)
    usual = (
        width**-0.5 if isinstance(width, int) else (1 / real(query, width).apply("Sqrt")).cast(query.dtype)
    )
    return (query * (new.attribute("scale") or usual)).apply("MatMul", transpose(key, 0, 1, 3, 2))


def _merged(result: Term) -> Term:
    heads, width = size(result.value, 1), size(result.value, 3)
    return reshape(transpose(result, 0, 2, 1, 3), 0, 0, heads * width if heads and width else -1)


def _is_padding(mask: Term, query: Term, key: Term) -> Term:
    """From a mask [B, keys] or [B, T, keys], or from each row's end followed, optionally, by each row's start."""
    count = known_rank(mask)
    if count > 3:
        raise Unsupported("a mask of four axes")
    if count > 1:
        return unsqueeze(mask < 1, *((1, 2) if count == 2 else (1,)))
    batch, places = length(query, 0), count_to(key, length(key, 2))
    both = concat([mask, mask * 0], 0).cast(INT64)
    ends, starts = (unsqueeze(cut(both, 0, batch * own, batch * (own + 1)), 1, 2, 3) for own in (0, 1))
    return ~(places < ends) | (places < starts)


def _attend(new: Replacement, query: Term, key: Term, value: Term, mask: Term | None, past: Size) -> Term:
    """The bias of the scores is operand 5 of both operators."""
    scores = plus(_scores(new, query, key), new.optional(5))
    if mask:
        hidden = query.like(max(new.attribute("mask_filter_value", -10000), query.dtype.min))
        scores = scores + where(_is_padding(mask, query, key), hidden, 0)
    if new.attribute("unidirectional"):
        rows = unsqueeze(count_to(query, length(query, 2)), 1) + past
        scores = scores + where(rows < count_to(key, length(key, 2)), query.like(-np.inf), 0)
    return _merged(scores.apply("Softmax", axis=3).apply("MatMul", value))


def _attention(new: Replacement) -> list[Term | None]:
    """It holds the projections too. Its cache is [2, B, H, T, D]."""
    _refuse(new, "do_rotary past_present_share_buffer", range(6, 7))
    x, weights, bias, past = new[0], new[1], new.optional(2), new.optional(4)
    if (total := size(weights.value, 1)) is None:
        raise Unsupported("weights of an unknown width")
    ends = np.cumsum([0, *new.attribute("qkv_hidden_sizes", [total // 3] * 3)]).tolist()
    query, key, value = (
        _heads(
            plus(x.apply("MatMul", _part(weights, 1, *span)), bias and _part(bias, 0, *span)),
            new.attribute("num_heads"),
        )
        for span in itertools.pairwise(ends)
    )
    if past:
        key, value = (
            concat([take(past, integers(x, side), 0), own], 2) for side, own in enumerate((key, value))
        )
    result = _attend(new, query, key, value, new.optional(3), length(past, 3) if past else 0)
    return [result, concat([unsqueeze(key, 0), unsqueeze(value, 0)], 0)]


def _multi_head_attention(new: Replacement) -> list[Term | None]:
    _refuse(new, "", range(8, 10))
    refuse_results(new, 3)
    given, heads = [own for own in map(new.optional, range(3)) if own], new.attribute("num_heads")
    if len(given) < 3:
        # The last is packed, as [B, T, H, 2 or 3, D].
        packed = given.pop()
        given += [reshape(cut(packed, 3, own, own + 1), 0, 0, -1) for own in range(3 - len(given))]
    bias, start = new.optional(3), 0
    for index, own in enumerate(given):
        # Keys and values that come in heads have their bias already.
        if rank(own.value) != 4:
            width = size(own.value, -1) or (size(bias.value, 0) or 0) // 3 if bias else 0
            given[index] = _heads(plus(own, bias and _part(bias, 0, start, start + width)), heads)
            start += width
    query, key, value = given
    if past := new.optional(6):
        key, value = concat([past, key], 2), concat([new[7], value], 2)
    return [_attend(new, query, key, value, new.optional(4), length(past, 2) if past else 0), key, value]


def _rotated(x: Term, places: Term, cosines: Term, sines: Term, *, interleaved: bool, width: int = 0) -> Term:
    """`places` are [B, T]. The first `width` of each head turn; by default as many as the tables have pairs for."""
    half = width // 2 or length(cosines, 1)
    cos, sin = (unsqueeze(cut(table.apply("Gather", places), -1, 0, half), 1) for table in (cosines, sines))
    if interleaved:
        first, second = cut(x, 3, 0, half * 2, 2), cut(x, 3, 1, half * 2, 2)
    else:
        first, second = cut(x, 3, 0, half), cut(x, 3, half, half * 2)
    parts = [first * cos - second * sin, second * cos + first * sin]
    if interleaved:
        parts = [reshape(concat([unsqueeze(part, 4) for part in parts], 4), 0, 0, 0, -1)]
    is_whole = isinstance(half, int) and size(x.value, 3) == 2 * half
    return concat(parts if is_whole else [*parts, cut(x, 3, half * 2, TO_THE_END)], 3)


def _rotary_embedding(new: Replacement) -> Term:
    _refuse(new, "is_packed_batching", range(0))
    x, places, width = new[0], new[1], new.attribute("rotary_embedding_dim", 0)
    in_heads = rank(x.value) == 4
    if not in_heads and new.attribute("num_heads"):
        x = _heads(x, new.attribute("num_heads"))
    elif not in_heads:
        x = transpose(reshape(x, 0, 0, -1, length(new[2], 1) * 2), 0, 2, 1, 3)
    if rank(places.value) in (0, 1):
        places = reshape(places, 1, 1) + count_to(x, length(x, 2))
    result = _rotated(x, places, new[2], new[3], interleaved=new.attribute("interleaved"), width=width)
    return result if in_heads else _merged(result)


def _appended(cache: Term | None, own: Term, starts: Term, places: Term) -> Term:
    """Each row has `own` from its start on, its part of the cache before that, and zeros behind."""
    if cache is None:
        return own
    joined, offset = concat([cache, own], 2), places - starts
    sources = clamp(where(offset < 0, places, offset + length(cache, 2)), 0, length(joined, 2) - 1)
    shape = vector(own, [1, length(own, 1), 1, length(own, 3)])
    found = take(joined, unsqueeze(sources, 1, 3).apply("Expand", shape), 2, "GatherElements")
    return where(unsqueeze(offset < length(own, 2), 1, 3), found, 0)


def _group_query_attention(new: Replacement) -> list[Term | None]:
    """Operand 5 has each row's number of keys less one, and operand 6 the greatest such number of keys."""
    _refuse(new, "qk_output k_quant_type v_quant_type", range(12, len(new.old.inputs)))
    heads, groups, cache = new.attribute("num_heads"), new.attribute("kv_num_heads"), new.optional(3)
    if new.optional(1):
        query, key, value = _heads(new[0], heads), _heads(new[1], groups), _heads(new[2], groups)
    else:
        packed, ends = _heads(new[0], heads + 2 * groups), [0, heads, heads + groups, heads + 2 * groups]
        query, key, value = (cut(packed, 1, *span) for span in itertools.pairwise(ends))
    tokens, counts = length(query, 2), reshape(new[5].cast(INT64), -1, 1) + 1
    starts = (counts - tokens).apply("Max", 0)
    rows = starts + count_to(query, tokens)
    if new.attribute("do_rotary"):
        interleaved, places = new.attribute("rotary_interleaved"), new.optional(9) or rows
        query, key = (_rotated(own, places, new[7], new[8], interleaved=interleaved) for own in (query, key))
    columns = count_to(query, reshape(new[6].cast(INT64)).apply("Max", length(cache, 2)) if cache else tokens)
    key, value = _appended(cache, key, starts, columns), _appended(new.optional(4), value, starts, columns)

    def for_each_head(shared: Term) -> Term:
        return (
            take(shared, integers(shared, np.arange(heads) // (heads // groups)), 1)
            if heads > groups
            else shared
        )

    scores = _scores(new, query, for_each_head(key))
    if cap := new.attribute("softcap"):
        scores = (scores / cap).apply("Tanh") * cap
    distance, window = unsqueeze(rows, 1, 3) - columns, new.attribute("local_window_size", -1)
    hidden = (distance < 0) | ~(columns < unsqueeze(counts, 1, 3))
    hidden = hidden | ~(distance < window) if window > 0 else hidden
    scores = plus(scores, new.optional(10)) + where(hidden, query.like(query.dtype.min), 0)
    sink = new.optional(11)
    if sink or new.attribute("smooth_softmax", 0) == 1:
        # One more key, with no value, takes a share of each softmax.
        column = reshape(sink, -1, 1, 1) if sink else query.like(0)
        column = column.apply("Expand", cut(scores, 3, 0, 1).shape())
        weights = cut(concat([scores, column], 3).apply("Softmax", axis=3), 3, 0, -1)
    else:
        weights = scores.apply("Softmax", axis=3)
    return [_merged(weights.apply("MatMul", for_each_head(value))), key, value]


FORMULAS: dict[str, Formula] = {
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "RotaryEmbedding": _rotary_embedding,
    "GroupQueryAttention": _group_query_attention,
}
