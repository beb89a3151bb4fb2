"""One open of a model's generator: what enters its key, and what its entries note."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import torch

from tensoracle.core import BuildError, TensoracleError, WeightsError, _native
from tensoracle.runtime.arrays.torch_tensors import dtype_of
from tensoracle.runtime.backend.live_inputs import LIVE_PREFIX
from tensoracle.runtime.generation import check, sampler, speech
from tensoracle.runtime.generation.layout import FORMAT, generator_notes
from tensoracle.runtime.graphs.onnx.rewrites import Rewrites
from tensoracle.runtime.graphs.references import SAME_ANSWER, distance, limits_of
from tensoracle.runtime.graphs.torch.identity import describe_tensors, identify_module
from tensoracle.runtime.graphs.torch.replica import start_libraries
from tensoracle.runtime.graphs.torch.views import View
from tensoracle.runtime.graphs.torch.watch import ModuleWatch
from tensoracle.runtime.pytorch.generation.answers import Probe, probe
from tensoracle.runtime.pytorch.generation.conditioning import Reference, steady_reference
from tensoracle.runtime.pytorch.generation.study import (
    feature_shape,
    layout_of,
    parse_sizes,
    refuse_other_caches,
)

_ALIGNMENT = 256
# The compared logits lack their mean, which may be most of their size.
_SAME_LOGITS = 10 * SAME_ANSWER


def _probe_difference(found: Probe, notes: Mapping[str, Any], *, may_have_cached: bool) -> str | None:
    difference = found.trace.difference_from(notes["trace"])
    if difference and not (
        may_have_cached and found.trace.digest_without_tables() == notes["without_tables"]
    ):
        return difference
    changed = (
        notes["probe"] and distance(found.logits.ravel(), check.decode_answer(notes["probe"])) > _SAME_LOGITS
    )
    return "its answer to the stored inputs has changed" if changed else None


def _repeat_probe(
    notes: Mapping[str, Any], features: tuple[int, ...], model: Any, may_have_cached: bool = False
) -> str | None:
    """How the model differs from what it did for the entry that has these notes, if it does."""
    try:
        found = probe(model, features, with_places=True)
    # The model is the caller's code.
    except Exception as error:
        return f"it now fails on the stored inputs, with {type(error).__name__}"
    return _probe_difference(found, notes, may_have_cached=may_have_cached)


def view_for(model: Any, rewrites: Rewrites, device: int) -> View:
    """With live weights if the steps can read the model's own as they are, and so need no copy."""
    view, own = View(("*.weight", "*.bias")), set(map(id, model.parameters()))
    if model.config.is_encoder_decoder or rewrites.keep_fp32 or rewrites.dtype not in (None, dtype_of(model)):
        return View()
    fits = (
        id(weight) in own
        and (weight.device, weight.dtype) == (torch.device("cuda", device), model.dtype)
        and weight.is_contiguous()
        and not weight.data_ptr() % _ALIGNMENT
        for weight in view.of(model).live.values()
    )
    return view if all(fits) else View()


class Subject:
    def __init__(
        self, model: Any, view: View, dims: Any, rewrites: Rewrites, limits: Mapping[str, float], example: Any
    ) -> None:
        """Raises ArgumentError, and BuildError for a model that can have no generator."""
        self.model, self.label, self.rewrites = model, type(model).__name__, rewrites
        self._view, self._viewed = view, view.of(model)
        refuse_other_caches(model)
        self._features = feature_shape(model, example)
        sizes = parse_sizes(
            model, dims, has_text_source=model.config.is_encoder_decoder and not self._features
        )
        start_libraries(model)
        self.facts: dict[str, Any] = identify_module(self._viewed, {})
        self.facts |= rewrites.identify() | {"sizes": asdict(sizes), "features": self._features}
        with self._calling():
            self._probe = probe(model, self._features)
        self.layout = layout_of(model, self._probe, sizes, self._features, rewrites.dtype)
        self._limit = limits_of(["logits"], limits, self.layout.dtype)["logits"]

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except (TensoracleError, torch.OutOfMemoryError):
            raise
        # The model is the caller's code.
        except Exception as error:
            raise BuildError(
                f"{self.label} fails on a prompt of ids with a mask and a cache, which is all that a generator gives "
                f"it: {type(error).__name__}: {error}",
                kind="reference",
            ) from error

    def live_weights(self) -> dict[str, torch.Tensor]:
        """By the name of their input. A tied weight has one for each use, or TensorRT would copy it on each step."""
        live = set(map(id, self._viewed.live.values()))
        named = self.model.named_parameters(remove_duplicate=False)
        return {LIVE_PREFIX + name: weight for name, weight in named if id(weight) in live}

    def difference_from(self, entry: _native.Entry) -> str | None:
        notes = generator_notes(entry)
        # A process's first call may fill a cache outside the model, which the stored trace found full.
        first = _probe_difference(self._probe, notes, may_have_cached=False)
        return first and _repeat_probe(notes, self._features, self.model)

    def watch(self, entry: _native.Entry) -> ModuleWatch:
        notes = {name: generator_notes(entry)[name] for name in ("trace", "without_tables", "probe")}
        repeat = functools.partial(_repeat_probe, notes, self._features)
        return ModuleWatch(self.model, self._view, self._tensor_facts(), repeat)

    def _tensor_facts(self) -> dict[str, dict[str, str]]:
        return {kind: self.facts[kind] for kind in ("weights", "buffers")}

    def notes(self) -> dict[str, Any]:
        """With live weights they have no answer, since any weights may come."""
        found, live = probe(self.model, self._features), self._viewed.live
        if describe_tensors(self.model, live.values()) != self._tensor_facts():
            raise WeightsError(f"the weights of {self.label} changed while it was exported", kind="changed")
        traces = {"trace": found.trace.stored(), "without_tables": found.trace.digest_without_tables()}
        return {"format": FORMAT, "probe": None if live else check.encode_answer(found.logits)} | traces

    def _config(self) -> dict[str, Any]:
        given = self.model.generation_config.to_dict()
        wanted = {name: value for name, value in given.items() if name[0] != "_" and value is not None}
        wanted.pop("transformers_version", None)
        if speech.is_whisper(wanted):
            from transformers.models.whisper.generation_whisper import TO_LANGUAGE_CODE

            wanted[speech.LANGUAGE_NAMES] = TO_LANGUAGE_CODE
        return dict(json.loads(json.dumps(wanted, default=str, sort_keys=True)))

    def loop_facts(self) -> dict[str, Any]:
        """What the key of the steps has beyond the encoder's."""
        texts = {
            "sampler": sampler.SOURCE.read_bytes(),
            "generation_config": json.dumps(self._config()).encode(),
        }
        return {name: _native.digest_bytes(text)[:32] for name, text in texts.items()} | {
            "tolerance": self._limit
        }

    @functools.cached_property
    def answers(self) -> list[Reference]:
        """One for each script of the check."""
        scripts = range(check.script_count(self.layout))
        with self._calling():
            return [steady_reference(self.model, self.layout, index, self._limit) for index in scripts]

    def encoded_answers(self) -> list[check.Answer]:
        return [(own.draw, check.encode_answer(own.logits)) for own in self.answers]

    def loop_notes(self) -> dict[str, Any]:
        return {
            "layout": self.layout.stored(),
            "config": self._config(),
            "sampler": sampler.compile_sampler(),
            "limit": self._limit,
            "answers": None if self._viewed.live else self.encoded_answers(),
        }
