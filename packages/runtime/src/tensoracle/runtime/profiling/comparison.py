"""Two profiles side by side, as text."""

from collections.abc import Sequence

from tensoracle.core.text_table import abridged, table
from tensoracle.runtime.profiling.layers import TOP, LayerProfile, describe_call
from tensoracle.runtime.profiling.pairing import pair_layers


def comparison_lines(
    one: LayerProfile, other: LayerProfile, names: Sequence[str], top: int | None = TOP
) -> list[str]:
    def row(label: str, first: float, second: float) -> tuple[str, ...]:
        return f"{first:,.1f}", f"{second:,.1f}", f"{first - second:+,.1f}", label

    heading = (*(f"{name}, us" for name in names), "difference")
    pairs = [
        row(abridged(pair.sources), pair.microseconds, pair.other_microseconds)
        for pair in pair_layers(one, other)[:top]
    ]
    kinds = [row(kind, one.kinds.get(kind, 0), other.kinds.get(kind, 0)) for kind in one.kinds | other.kinds]
    totals = [
        row("all layers, each timed alone", one.microseconds, other.microseconds),
        row(
            describe_call(one) if one.replayed == other.replayed else "one call",
            one.call_microseconds,
            other.call_microseconds,
        ),
    ]
    gap = [("",) * 4]
    return table(">>><", [(*heading, "made of"), *pairs, *gap, *kinds, *gap, *totals])
