"""Getting the entries of a model's generator."""

import logging
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from tensoracle.core import ArgumentError, CudaError, IncompatibleEngineError, LoadError, NoGpuError, _native
from tensoracle.runtime.backend.live_inputs import LiveInputs
from tensoracle.runtime.declaring.options import EngineOptions, check_keywords
from tensoracle.runtime.generation.loading import LiveModel, open_steps
from tensoracle.runtime.generation.sampler import Sampler
from tensoracle.runtime.generation.steps import Steps
from tensoracle.runtime.graphs.onnx.rewrites import AUTO, Rewrites
from tensoracle.runtime.graphs.references import parse_tolerance
from tensoracle.runtime.graphs.torch.views import View
from tensoracle.runtime.resolving import entries, loading
from tensoracle.runtime.resolving.remote import RemoteTier, remote_tier
from tensoracle.runtime.running.entry import Entry, describe_entry

if TYPE_CHECKING:
    from tensoracle.runtime.pytorch.generation.subject import Subject

_log = logging.getLogger("tensoracle")
_NOT_FOR_GENERATORS = ("inputs", "io", "samples", "tune", "refittable", "weights", "plugins")
# What a generation config may ask for, and only transformers' own loop does.
_NOT_APPLIED = {"num_beams": 1, "typical_p": 1, "encoder_no_repeat_ngram_size": 0, "sequence_bias": None}


@dataclass(frozen=True)
class Resolved:
    subject: "Subject"
    steps: _native.Entry
    encoder: _native.Entry | None
    remote: RemoteTier | None

    def to_push(self) -> list[Entry]:
        found = [describe_entry(own) for own in (self.encoder, self.steps) if own is not None]
        # Steps are of no use without their encoder.
        return found if self.remote is not None and any(map(self.remote.will_push, found)) else []

    def push(self) -> None:
        for entry in self.to_push():
            assert self.remote is not None
            self.remote.push(entry)

    def open(self, device: int | None) -> tuple[Steps, Sampler]:
        weights = {name: weight.detach() for name, weight in self.subject.live_weights().items()}
        inputs = LiveInputs({name: weight.data_ptr() for name, weight in weights.items()}, weights)
        live = LiveModel(inputs, self.subject.encoded_answers) if weights else None
        return open_steps(self.steps, self.encoder, loading.start_cuda(device), live)


def resolve_generator(
    model: Any,
    options: Mapping[str, Any],
    dtype: object,
    keep_fp32: object,
    example: Any,
    *,
    in_pipeline: bool,
) -> Resolved:
    """From the cache, from the remote, or built. In a pipeline the steps may read the model's own weights.

    Raises ArgumentError and BuildError.
    """
    from tensoracle.runtime.pytorch.generation.graphs import EncoderGraph, StepGraph
    from tensoracle.runtime.pytorch.generation.subject import Subject, view_for

    given: Any = {"name": type(model).__name__, **options}
    check_keywords(given)
    rewrites = Rewrites.parse(dtype, keep_fp32, None)
    unfit = [name for name in _NOT_FOR_GENERATORS if given.get(name)] + ["keep_fp32='auto'"] * (
        AUTO in rewrites.keep_fp32
    )
    if unfit or given.get("verify") not in (None, True):
        raise ArgumentError(f"a generator does not take {unfit[0] if unfit else 'verify, except as True'}")
    limits, remote = parse_tolerance(given.get("tolerance")), remote_tier(given)
    view = view_for(model, rewrites, loading.start_cuda(given.get("device"))) if in_pipeline else View()
    subject = Subject(model, view, given.pop("dims", None), rewrites, limits, example)
    # What a 16-bit model keeps in fp32 is kept for its range, and TF32 has that.
    given.setdefault("tf32", subject.layout.dtype != "float32")
    encoder = None
    if subject.layout.source:
        encoder = entries.resolve(EncoderGraph(subject), given, remote, will_load=in_pipeline)
    graph = StepGraph(subject, describe_entry(encoder).key if encoder else None)
    return Resolved(subject, entries.resolve(graph, given, remote, will_load=in_pipeline), encoder, remote)


def _check_if_possible(resolved: Resolved, device: int | None) -> bool:
    """False if this machine should have been able to, and was not. Raises SampleCheckError."""
    try:
        resolved.open(device)[0].close()
    except (NoGpuError, IncompatibleEngineError):
        _log.info("there is no GPU for the generator here, so it will be checked where it is first loaded")
    except (LoadError, CudaError) as error:
        _log.warning("%s; the generator is unchecked, and was not pushed", error)
        return False
    return True


def build_generator(
    model: Any,
    *,
    dtype: object = None,
    keep_fp32: str | Iterable[str] | None = None,
    example: Any = None,
    **options: Unpack[EngineOptions],
) -> Entry:
    """Makes sure that the cache has the generator of a transformers model, for `load_generator`. Returns its entry.

    `dims` gives the buckets of the "batch", and the "tokens" that a row may have. `dtype` and `keep_fp32` are as for
    `compile_module`. `example` is an input for an encoder of images or sound, whose shape it fixes; Whisper needs none.
    The model is never changed. With TensorRT-RTX it needs no GPU: the generator is checked where it is first loaded,
    and also here before a push or with `verify=True`.

    Raises ArgumentError, SampleCheckError, and BuildError for a model whose steps cannot be exported.
    """
    # A program that has such a model has imported transformers.
    library = sys.modules.get("transformers.generation.utils")
    if library is None or not isinstance(model, library.GenerationMixin):
        raise ArgumentError(
            f"model is a {type(model).__name__}; give a transformers model that has generate, such as one from "
            "AutoModelForCausalLM, AutoModelForSeq2SeqLM or AutoModelForSpeechSeq2Seq"
        )
    resolved = resolve_generator(model, options, dtype, keep_fp32, example, in_pipeline=False)
    entry = describe_entry(resolved.steps)
    for name, usual in _NOT_APPLIED.items() if entry.built else ():
        if (value := getattr(model.generation_config, name, None)) not in (None, usual):
            _log.warning(
                "%s's generation config has %s=%s, which a generator does not apply", entry.name, name, value
            )
    if (resolved.to_push() or options.get("verify")) and _check_if_possible(resolved, options.get("device")):
        resolved.push()
    return entry
