"""Sizes at which a model builds. A file does not state them, so they are guessed by name and then tried."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence

from tensoracle.runtime.declaring.dims import Axes, Bounds, axis_name, size_of, terms_of

Sizes = Mapping[str, int]
_MAX_TRIES = 300
# For each kind of axis: the sizes to try first, and those to widen it to.
_KINDS: dict[str, tuple[Sequence[int], Sequence[tuple[int, int]]]] = {
    "batch": ((1, 2), ((8, 32),)),
    "channels": ((3, 1, 80, 4), ()),
    "image": ((224, 256, 384, 512, 640, 128, 64, 32), ()),
    "length": ((1, 16, 64, 512, 3000, 16000), ((128, 512), (64, 128), (16, 32), (4, 8))),
}


def key_of(name: str, axes: Sequence[int | str], index: int) -> str:
    """The name of an axis that varies, or for one that has none its place."""
    return axis_name(axes, index) or f"{name}[{index}]"


def _kind(term: str, index: int, rank: int) -> str:
    if re.search("batch", term, re.I) or (index == 0 and not re.search("seq|len", term, re.I)):
        return "batch"
    if re.search("chan|feature_size", term, re.I):
        return "channels"
    spatial = rank > 3 and not re.search("seq|len|past", term, re.I)
    return "length" if not spatial else "channels" if index == 1 and rank == 4 and "[" in term else "image"


def shapes_at(axes: Axes, sizes: Sizes) -> dict[str, tuple[int, ...]]:
    """Those of the inputs that vary."""
    return {
        name: tuple(
            size if isinstance(size, int) else size_of(key_of(name, own, index), sizes) or 0
            for index, size in enumerate(own)
        )
        for name, own in axes.items()
        if any(isinstance(size, str) for size in own)
    }


def suggest_sizes(axes: Axes, fits: Callable[[Sizes], bool]) -> tuple[dict[str, Bounds], bool]:
    """Bounds for each name that `key_of` gives, and whether `fits` accepts their smallest and largest sizes."""
    kinds: dict[str, str] = {}
    for name, own in axes.items():
        for index in (index for index, size in enumerate(own) if isinstance(size, str)):
            for term in terms_of(key_of(name, own, index)):
                kinds.setdefault(term, _kind(term, index, len(own)))
    # An image's sides go together. The other axes may not, as a mask is as long as the past and the new tokens.
    groups = {term: "" if kind == "image" else term for term, kind in kinds.items()}
    choices = {group: _KINDS[kinds[term]][0] for term, group in groups.items()}

    def candidates(ranks: Sequence[int]) -> dict[str, int]:
        chosen = {group: sizes[rank] for (group, sizes), rank in zip(choices.items(), ranks, strict=True)}
        return _with_totals({term: chosen[group] for term, group in groups.items()})

    every = itertools.islice(itertools.product(*(range(len(sizes)) for sizes in choices.values())), 100_000)
    tries = [candidates(ranks) for ranks in sorted(every, key=sum)[:_MAX_TRIES]]
    found = next(filter(fits, tries), None)
    low = tuned = high = tries[0] if found is None else found
    for term, kind in kinds.items():
        for opt, most in _KINDS[kind][1]:
            if most > low[term] and fits(_with_totals(high | {term: most})):
                tuned, high = (
                    _with_totals(tuned | {term: max(opt, low[term])}),
                    _with_totals(high | {term: most}),
                )
                break
    return {term: (low[term], tuned[term], high[term]) for term in kinds}, found is not None


def _with_totals(sizes: dict[str, int]) -> dict[str, int]:
    """A decoder's `total_sequence_length` is its past and its new tokens."""
    parts = [size for term, size in sizes.items() if re.fullmatch("(past_)?seq(uence)?_len(gth)?", term)]
    return sizes | {term: sum(parts) for term in sizes if term.startswith("total_seq") and len(parts) == 2}
