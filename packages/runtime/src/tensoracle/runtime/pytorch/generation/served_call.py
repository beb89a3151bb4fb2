"""One call of a model's `generate`, which runs as it is written, on a stand-in for the model.

The stand-in shares the model's attributes. Its class overrides the encoder, `forward` and the token loops, so that
everything around them stays transformers' own: the config, the prompt, Whisper's segments and its fallbacks.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import GenerationMixin, LogitsProcessorList
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from tensoracle.core import ExecutionError
from tensoracle.runtime.generation.layout import next_size
from tensoracle.runtime.generation.sampler import Sampler
from tensoracle.runtime.generation.steps import Steps
from tensoracle.runtime.pytorch.generation.buffers import Buffers
from tensoracle.runtime.pytorch.generation.calling import (
    cache_keyword,
    cross_attention_of,
    new_cache,
    own_part,
)
from tensoracle.runtime.pytorch.generation.job import Job, Unserved, is_given, prompt_from, prompt_in
from tensoracle.runtime.pytorch.generation.own_loop import OwnLoop, Replay, rules_for
from tensoracle.runtime.pytorch.generation.their_loop import StepForward

_LOOP_METHODS = ("_sample", "_prefill", "_update_model_kwargs_for_generation")


class _Encoder:
    """The model's own, except when it is called."""

    def __init__(self, module: Any, encode: Callable[..., Any]) -> None:
        self._module, self._encode = module, encode

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (None if args else self._encode(kwargs)) or self._module(*args, **kwargs)


@functools.cache
def _stand_in_class(kind: Any) -> Any:
    def loop(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(kind, name))
        def run(self: Any, input_ids: torch.Tensor, **arguments: Any) -> Any:
            return self._served.decode(name, input_ids, arguments)

        return run

    members = {
        "__slots__": ("_served",),
        "__module__": kind.__module__,
        "__call__": lambda self, *args, **kwargs: self._served.forward(*args, **kwargs),
        "get_encoder": lambda self, *args, **kwargs: self._served.encoder(*args, **kwargs),
    }
    return type(kind)(
        kind.__name__, (kind,), members | {name: loop(name) for name in ("_sample", "_beam_search")}
    )


class ServedCall:
    """Use it inside the scope of the steps' queue, on the caller's stream."""

    def __init__(self, model: Any, steps: Steps, sampler: Sampler, buffers: Buffers) -> None:
        self._model, self._steps, self._sampler, self._buffers = model, steps, sampler, buffers
        self._layout = steps.layout
        self._encoded: tuple[object, int] = (None, 0)
        self._forward: StepForward | None = None
        self.loops = 0
        self.reason: str | None = None
        """Why PyTorch has run a part of it, if it has."""

    def _stand_in(self) -> Any:
        kind: Any = type(self._model)
        stand_in = object.__new__(_stand_in_class(kind))
        object.__setattr__(stand_in, "__dict__", vars(self._model))
        object.__setattr__(stand_in, "_served", self)
        return stand_in

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return type(self._model).generate(self._stand_in(), *args, **kwargs)

    def encoder(self, *args: Any, **kwargs: Any) -> Any:
        module = self._model.get_encoder(*args, **kwargs)
        return module if args or kwargs or not self._layout.source else _Encoder(module, self._encode)

    def _encode(self, arguments: dict[str, Any]) -> Any:
        """None for a call that the encoder's engine does not take."""
        source, name, sizes = self._layout.source, self._model.main_input_name, self._layout.sizes
        given, mask = arguments.get(name), arguments.get("attention_mask")
        others = {own for own, value in arguments.items() if is_given(value)} - {
            name,
            "attention_mask",
            "return_dict",
        }
        if (
            source is None
            or others
            or not isinstance(given, torch.Tensor)
            or not 0 < len(given) <= sizes.batches[-1]
        ):
            return None
        rows, length = len(given), source.positions
        if source.shape:
            if given.shape[1:] != source.shape or self._masks_features(mask):
                return None
            self._buffers.features[:rows] = given
            self._steps.run_encoder(next_size(sizes.batches, rows))
        else:
            if given.ndim != 2 or (length := given.shape[1]) > source.positions:
                return None
            try:
                text = prompt_from(given, mask, None, 0, source.vocabulary)
            except Unserved:
                return None
            self._steps.encode(text.ids, text.mask)
        hidden = self._buffers.hidden[:rows, :length]
        if not hidden.isfinite().all():
            return None
        self._encoded = BaseModelOutput(hidden.to(self._model.device, self._model.dtype, copy=True)), rows
        return self._encoded[0]

    def _masks_features(self, mask: torch.Tensor | None) -> bool:
        """Whisper takes a mask only to find the end of long audio."""
        return mask is not None and self._model.config.model_type != "whisper" and not mask.all()

    def _set_source(self, job: Job) -> None:
        """Raises Unserved."""
        source, buffers = self._layout.source, self._buffers
        assert source is not None
        outputs, mask, (encoded, rows) = (
            job.arguments["encoder_outputs"],
            job.arguments.get("attention_mask"),
            self._encoded,
        )
        count, length = outputs[0].shape[:2]
        fits = (
            length == source.positions and not self._masks_features(mask)
            if source.shape
            else length <= source.positions
        )
        if not fits or count != len(job.ids):
            raise Unserved(f"its source does not fit the encoder's {source.positions} positions")
        self._encoded = (None, 0)
        if outputs is not encoded:
            buffers.take_source(cross_attention_of(self._model, outputs[0]))
        elif count > rows:
            buffers.spread_source(rows, count // rows)
        if not source.shape:
            buffers.cross_mask[:count, :length] = 1 if mask is None else mask != 0
            buffers.cross_mask[:count, length:] = 0

    def forward(self, *args: Any, **arguments: Any) -> Any:
        if self._forward is not None and not args:
            return self._forward(**arguments)
        return (None if args else self._first_logits(arguments)) or self._model(*args, **arguments)

    def _first_logits(self, arguments: dict[str, Any]) -> Any:
        """Whisper detects the language by such a call. None for any other."""
        name, ids = self._model.main_input_name, arguments.get("decoder_input_ids")
        alone = (
            arguments.keys() == {name, "decoder_input_ids", "use_cache"} and arguments["use_cache"] is False
        )
        if not alone or ids is None or ids.shape[1] != 1 or not self._encode({name: arguments[name]}):
            return None
        tokens = ids.cpu().numpy()
        self._steps.begin(len(ids))
        self._steps.set_mask(np.ones_like(tokens))
        self._steps.feed(tokens, np.zeros_like(tokens), 0)
        logits = self._buffers.logits[: len(ids), None].to(ids.device, copy=True)
        return Seq2SeqLMOutput(logits=logits) if logits.max() < float("inf") else None

    def decode(self, name: str, ids: torch.Tensor, arguments: dict[str, Any]) -> Any:
        """`name` is that of transformers' loop, and the rest are its arguments."""
        model, self.loops = self._model, self.loops + 1
        loop, rest = getattr(type(model), name), dict(arguments)
        settings = (rest.pop(own) for own in ("logits_processor", "stopping_criteria", "generation_config"))
        job = Job(ids, *settings, rest, rest.get(str(cache_keyword(model))))  # type: ignore[call-arg]
        try:
            job.refuse_unless_served(model, self._layout)
            if name == "_beam_search" and hasattr(model, "_reorder_cache"):
                raise Unserved("the model reorders its cache in a way of its own")
            self._steps.begin(len(ids))
            if self._layout.source:
                self._set_source(job)
            if job.cached:
                self._buffers.take_cache(job.cache, job.cached)
            result = self._in_own_loop(job, arguments) if name == "_sample" else None
        except Unserved as why:
            self.reason = self.reason or str(why)
            return loop(model, ids, **arguments)
        return self._in_their_loop(loop, job, arguments) if result is None else result

    def _fill(self, job: Job, cache: Any, length: int) -> Any:
        """Brings transformers' `cache` up to `length`, and returns it."""
        like, rows = torch.empty(0, dtype=self._model.dtype, device=self._model.device), len(job.ids)
        if length > job.cached:
            self._buffers.extend(own_part(cache), rows, slice(job.cached, length), like)
        if self._layout.source and length:
            positions = slice(job.arguments["encoder_outputs"][0].shape[1])
            self._buffers.extend(cache.cross_attention_cache, rows, positions, like, cross=True)
            cache.is_updated = dict.fromkeys(range(len(cache.cross_attention_cache)), True)
        return cache

    def _in_own_loop(self, job: Job, arguments: dict[str, Any]) -> Any:
        """None if the job needs transformers' loop. Raises Unserved."""
        model, layout = self._model, self._layout
        usual = all(getattr(type(model), own) is getattr(GenerationMixin, own) for own in _LOOP_METHODS)
        if not usual or not job.repeats_cached(model) or job.cached >= job.ids.shape[1]:
            return None
        # The model may number the positions in a way of its own, as Whisper does.
        given = {
            name: own for name, own in job.arguments.items() if name not in ("streamer", cache_keyword(model))
        }
        first = model.prepare_inputs_for_generation(job.ids, is_first_iteration=True, **given)
        prompt = prompt_in(model, first, 0, layout.vocabulary)
        if (rules := rules_for(job, prompt, layout.vocabulary)) is None:
            return None
        loop = OwnLoop(job, self._buffers)
        try:
            loop.run(self._steps, self._sampler, prompt, rules)
        except ExecutionError as error:
            if error.kind != "not_finite":
                raise
            self.reason = self.reason or f"a logit is not finite in {layout.dtype}"
            replay = Replay(job, loop.tokens)
            changed = {"logits_processor": LogitsProcessorList([*job.processors, replay]), "streamer": replay}
            return type(model)._sample(model, job.ids, **arguments | changed)
        if (streamer := job.arguments.get("streamer")) is not None:
            streamer.end()
        sequences = loop.sequences()
        cache = self._fill(job, job.cache, sequences.shape[1] - 1) if job.returns_cache else None
        if not job.config.return_dict_in_generate:
            return sequences
        kind = GenerateEncoderDecoderOutput if layout.source else GenerateDecoderOnlyOutput
        return kind(sequences, loop.kept("scores"), loop.kept("logits"), **{str(cache_keyword(model)): cache})

    def _in_their_loop(self, loop: Callable[..., Any], job: Job, arguments: dict[str, Any]) -> Any:
        keyword = str(cache_keyword(self._model))

        def leave(why: str, length: int) -> Any:
            self.reason = self.reason or why
            return self._fill(
                job, job.cache if job.returns_cache or job.cached else new_cache(self._model), length
            )

        forward = self._forward = StepForward(self._model, self._steps, self._buffers, job.cached, leave)
        try:
            result = loop(
                self._stand_in(), job.ids, **arguments | {keyword: forward.cache, "use_cache": True}
            )
        finally:
            self._forward = None
        if job.returns_cache and not forward.has_left:
            self._fill(job, job.cache, forward.cache.length)
        if job.config.return_dict_in_generate:
            return type(result)(**{**result, keyword: job.cache})
        return result
