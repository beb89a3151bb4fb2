"""What a generator's entry says of its steps: their sizes, and the tensors that they keep on the GPU."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from tensoracle.core import IncompatibleEngineError, _native

# The version of all that an entry notes of its generator, and of the sampler's arguments.
FORMAT = 2
# A generator's entries have one name. The identity's `model.part` tells them apart.
STEPS, ENCODER = "steps", "encoder"
# Attention splits a longer cache into parts of so many positions.
PART = 256


@dataclass(frozen=True)
class Sizes:
    """Each tuple is in ascending order."""

    batches: tuple[int, ...]
    chunks: tuple[int, ...]
    """The numbers of tokens that one step can take. The first is 1."""
    capacity: int
    """The most tokens in a row, with its prompt and padding."""
    source_lengths: tuple[int, ...] = ()
    """Those that an encoder of text runs at."""


@dataclass(frozen=True)
class Heads:
    """One layer's keys or values. They are [batch, count, positions, width]."""

    layer: int
    kind: str
    count: int
    width: int

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.kind}"


@dataclass(frozen=True)
class Source:
    """What an encoder takes, and gives."""

    shape: tuple[int, ...]
    """That of one row of features, such as a spectrogram. It is empty for text."""
    vocabulary: int
    """0 for features."""
    positions: int
    """Those of the encoder's result. A shorter text's are padded."""
    slots: int
    """Those of cross-attention's keys and values: the positions, rounded up."""
    width: int
    heads: tuple[Heads, ...]
    """Cross-attention's."""


@dataclass(frozen=True)
class Layout:
    sizes: Sizes
    dtype: str
    """That of the keys and values."""
    spans: tuple[int, ...]
    """A step reads the shortest of these beginnings of the KV cache that holds all that is filled."""
    vocabulary: int
    """The ids that the model takes."""
    logits: int
    """The ids that it scores."""
    heads: tuple[Heads, ...]
    source: Source | None

    @property
    def slots(self) -> int:
        """The KV cache's positions: the capacity, rounded up."""
        return self.spans[-1]

    @property
    def part(self) -> int:
        """The mask is [parts, batch, part], so that each span's is a beginning of the whole."""
        return self.spans[0]

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        def fields(own: Mapping[str, Any]) -> dict[str, Any]:
            plain = {name: tuple(value) if isinstance(value, list) else value for name, value in own.items()}
            return plain | ({"heads": tuple(Heads(**one) for one in own["heads"])} if "heads" in own else {})

        source = stored["source"] and Source(**fields(stored["source"]))
        return cls(**fields({**stored, "sizes": Sizes(**fields(stored["sizes"])), "source": source}))


def next_size(sizes: tuple[int, ...], size: int) -> int:
    """The smallest that holds `size`, or else the largest."""
    return next((own for own in sizes if own >= size), sizes[-1])


def generator_notes(entry: _native.Entry) -> dict[str, Any]:
    """Raises IncompatibleEngineError for those of a later release."""
    facts = json.loads(entry.describe())
    notes: dict[str, Any] = facts["build"]["notes"]["generator"]
    if notes["format"] > FORMAT:
        raise IncompatibleEngineError(
            f"the generator {facts['identity']['name']!r} has format {notes['format']}, and this release reads up "
            f"to {FORMAT}; upgrade tensoracle-runtime"
        )
    if notes["format"] == 1 and notes.get("answers"):
        # It has three draws of each script.
        notes["answers"] = [(0, answer) for answer in notes["answers"][::3]]
    return notes
