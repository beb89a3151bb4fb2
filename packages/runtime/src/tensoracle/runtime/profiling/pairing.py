"""The same work in two engines, which need not have fused it alike."""

from dataclasses import dataclass

from tensoracle.runtime.profiling.layers import LayerProfile


@dataclass(frozen=True)
class Pair:
    """Layers that share nodes. A side with none of them has 0."""

    sources: tuple[str, ...]
    microseconds: float
    other_microseconds: float


def pair_layers(one: LayerProfile, other: LayerProfile) -> list[Pair]:
    """The greatest difference first. Layers that name no node are paired by their kind."""
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while parents.setdefault(name, name) != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    # Two exports number their nodes apart, and agree on their modules.
    nodes = [{node for layer in profile.layers for node in layer.named_nodes} for profile in (one, other)]
    by_nodes = 2 * len(nodes[0] & nodes[1]) > len(nodes[0] | nodes[1])
    named = [
        (
            side,
            layer,
            (layer.named_nodes if by_nodes else layer.modules or layer.named_nodes) or (f"({layer.kind})",),
        )
        for side, profile in enumerate((one, other))
        for layer in profile.layers
    ]
    for _, _, names in named:
        for name in names:
            parents[root(name)] = root(names[0])
    groups: dict[str, tuple[dict[str, None], list[float]]] = {}
    for side, layer, names in named:
        sources, times = groups.setdefault(root(names[0]), ({}, [0.0, 0.0]))
        sources |= dict.fromkeys(layer.modules or names)
        times[side] += layer.microseconds
    pairs = [Pair(tuple(sources), *times) for sources, times in groups.values()]
    return sorted(pairs, key=lambda pair: -abs(pair.microseconds - pair.other_microseconds))
