"""The rules that choose each token, and the kernel that applies them on the GPU. sampler.cu is its source."""

import base64
import functools
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensoracle.core import _native
from tensoracle.core.scratch import scratch_folder
from tensoracle.runtime.declaring.extras import needs_extra
from tensoracle.runtime.generation.steps import Ints, Steps, fill_rows

SOURCE = Path(__file__).with_name("sampler.cu")
NOT_FINITE = -1
"""Stands for the token of a row whose logits hold a NaN or have overflowed."""

_KERNEL, _THREADS = "choose_tokens", 1024
_TARGETS = ("sm75", "sm80", "sm90", "sm100", "sm120")
_SIGNATURE = {
    "logits": "*fp32",
    "scores": "*fp32",
    "flags": "*u8",
    "noise": "*fp32",
    "settings": "*void",
    "rows": "*void",
    **dict.fromkeys(("history", "chosen", "ids", "positions", "start", "last"), "*i32"),
    "count": "i32",
    "capacity": "i32",
}
_SEEN, _SUPPRESSED, _SUPPRESSED_FIRST, _END, _ENDS_TOO_EARLY = 1, 2, 4, 8, 16
_NONE = -1
_SETTINGS = struct.Struct("<15i2I4f")


@dataclass(frozen=True)
class Timestamps:
    """Whisper's rules for them."""

    first: int
    """The token of time 0. The one before it asks for no timestamps."""
    end_of_text: int
    most_at_first: int | None
    """How many steps past time 0 the first may be."""


@dataclass(frozen=True)
class Rules:
    """As transformers' logits processors of these names. Lengths count the prompt and its padding."""

    end_tokens: tuple[int, ...] = ()
    pad_token: int = 0
    """What a row is fed once it has ended."""
    samples: bool = False
    seed: int | None = 0
    """With None, the caller fills the noise before each token."""
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    penalises_padding: bool = False
    no_repeat_ngram_size: int = 0
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    begin_suppress_at: int = _NONE
    min_length: int = 0
    forced_first: int | None = None
    """The token that follows a prompt of one token."""
    forced_last: int | None = None
    forced_last_at: int = _NONE
    timestamps: Timestamps | None = None


def _settings(rules: Rules, prompt_length: int) -> bytes:
    def or_none(value: int | None) -> int:
        return _NONE if value is None else value

    stamps, seed = rules.timestamps or Timestamps(_NONE, _NONE, None), rules.seed or 0
    return _SETTINGS.pack(
        *(prompt_length, rules.begin_suppress_at, rules.min_length, rules.pad_token),
        *(or_none(rules.forced_first), or_none(rules.forced_last), rules.forced_last_at),
        rules.no_repeat_ngram_size,
        *(stamps.first, prompt_length, or_none(stamps.most_at_first), stamps.end_of_text),
        *(rules.samples, rules.seed is None, rules.top_k, seed & 0xFFFFFFFF, seed >> 32),
        *(rules.repetition_penalty, rules.temperature, rules.top_p, rules.min_p),
    )


@functools.cache
def compile_sampler() -> dict[str, str]:
    """The files of the kernel's bundle, as an entry stores them. It needs no GPU."""
    with needs_extra("kernels", "building a generator"):
        from tensoracle.producer import KernelSpec, compile_bundle

    with scratch_folder() as folder:
        root = Path(folder, "bundle")
        compile_bundle(KernelSpec(_KERNEL, SOURCE, _SIGNATURE), root, _TARGETS, ptx=True)
        files = (file for file in sorted(root.iterdir()) if file.suffix in (".json", ".cubin", ".ptx"))
        return {file.name: base64.b64encode(zlib.compress(file.read_bytes(), 9)).decode() for file in files}


def open_sampler(files: Mapping[str, str]) -> _native.Kernel:
    def read(name: str, limit: int) -> bytes | None:
        return zlib.decompress(base64.b64decode(files[name])) if name in files else None

    return _native.read_bundle(read, "the generator's sampler").kernel(_KERNEL)


class Sampler:
    """Turns the steps' logits into their next inputs, without the host. Use it as `steps` is used."""

    def __init__(self, steps: Steps, kernel: _native.Kernel) -> None:
        self._steps, self._kernel = steps, kernel
        self._graphs: dict[int, int] = {}
        sizes, count = steps.layout.sizes, steps.layout.logits
        rows = sizes.batches[-1]
        wanted = {"scores": 4 * rows * count, "noise": 4 * rows * count, "flags": rows * count}
        wanted |= {"settings": _SETTINGS.size, "rows": 16 * rows, "history": 4 * rows * sizes.capacity}
        with steps.queue.scope():
            self.addresses = {name: steps.allocate(size) for name, size in wanted.items()}
            self.chosen = steps.queue.allocate_on_host((rows, sizes.capacity))
            """Each row's tokens by their place in it. The kernel writes them here."""
            self.events = steps.queue.create_event(), steps.queue.create_event()

    def prepare(self, rules: Rules, ids: Ints, mask: Ints, positions: Ints) -> None:
        """For the tokens that follow this prompt. Each array is [rows, length]."""
        steps, (count, length) = self._steps, ids.shape
        flags = np.zeros((steps.batch, steps.layout.logits), np.uint8)
        for tokens, flag in (
            (rules.suppress_tokens, _SUPPRESSED),
            (rules.begin_suppress_tokens, _SUPPRESSED_FIRST),
            (rules.end_tokens, _END | _ENDS_TOO_EARLY),
        ):
            flags[:, [token for token in tokens if 0 <= token < flags.shape[1]]] |= flag
        for row in range(count) if rules.repetition_penalty != 1 else ():
            seen = ids[row, 0 if rules.penalises_padding else mask[row].argmax() :]
            flags[row, seen[seen < flags.shape[1]]] |= _SEEN
        rows = np.full((steps.batch, 4), (length, 0, False, _NONE), np.int32)
        rows[:, 1], rows[count:, 2] = fill_rows(positions[:, -1] + 1, steps.batch), True
        history = np.zeros((steps.batch, steps.layout.sizes.capacity), np.int32)
        history[:count, :length] = ids
        settings = np.frombuffer(_settings(rules, length), np.uint8)
        arrays: dict[str, Ints] = {"flags": flags, "rows": rows, "history": history, "settings": settings}
        for name, array in arrays.items():
            steps.queue.upload(self.addresses[name], array)

    def _launch(self, stream: int) -> None:
        layout = self._steps.layout
        known = self._steps.addresses | self.addresses
        known |= {
            "chosen": self.chosen.ctypes.data,
            "count": layout.logits,
            "capacity": layout.sizes.capacity,
        }
        self._kernel.launch(
            *(known[name] for name in _SIGNATURE),
            grid=self._steps.batch,
            block=_THREADS,
            stream=stream,
            device=self._steps.queue.device,
        )

    def choose(self) -> None:
        """From the logits that are in place."""
        self._launch(self._steps.queue.stream)

    def step_and_choose(self, place: int) -> None:
        """Feeds the tokens that were chosen last into this place of the cache, and chooses the next, as one graph."""
        batch = self._steps.batch
        if batch not in self._graphs:
            self._graphs[batch] = self._steps.queue.capture(self._launch)
        self._steps.run(place, then=self._graphs[batch])
