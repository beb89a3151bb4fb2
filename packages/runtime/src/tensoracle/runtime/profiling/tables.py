"""Profiles as text."""

from collections.abc import Sequence

from tensoracle.core.text_table import abridged, table
from tensoracle.runtime.profiling.layers import LayerProfile
from tensoracle.runtime.profiling.pairing import pair_layers

TOP = 15


def _call(profile: LayerProfile) -> str:
    return "one call, replayed as a CUDA graph" if profile.replayed else "one call, with no CUDA graph"


def profile_lines(profile: LayerProfile, top: int | None = TOP) -> list[str]:
    def cost(microseconds: float) -> tuple[str, str]:
        return f"{microseconds:,.1f}", f"{microseconds / (profile.microseconds or 1):.1%}"

    shown = profile.slowest(top)
    rows = [
        (*cost(layer.microseconds), layer.kind, "".join(map(str, layer.outputs[:1])), abridged(layer.sources))
        for layer in shown
    ]
    if rest := len(profile.layers) - len(shown):
        left = profile.microseconds - sum(layer.microseconds for layer in shown)
        rows.append((*cost(max(left, 0)), "", "", f"{rest} more layer{'s' * (rest > 1)}"))
    kinds = [(*cost(time), kind, str(profile.counts[kind])) for kind, time in profile.kinds.items()]
    lines = [
        *table(">><<<", [("us", "share", "kind", "result", "made of"), *rows]),
        "",
        *table(">><>", [("us", "share", "kind", "layers"), *kinds]),
        "",
        f"{profile.microseconds:,.1f} us in {len(profile.layers)} layers, each timed alone; "
        f"{profile.call_microseconds:,.1f} us for {_call(profile)}",
    ]
    if not any(layer.inputs or layer.outputs for layer in profile.layers):
        lines.append(
            "This plan holds no details of its layers. Rebuild it to see their types, shapes and nodes."
        )
    return lines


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
            _call(one) if one.replayed == other.replayed else "one call",
            one.call_microseconds,
            other.call_microseconds,
        ),
    ]
    gap = [("",) * 4]
    return table(">>><", [(*heading, "made of"), *pairs, *gap, *kinds, *gap, *totals])
