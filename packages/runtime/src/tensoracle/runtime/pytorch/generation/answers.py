"""The model's own answers in fp32, with transformers' attention and cache. A generator is checked against them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensoracle.runtime.arrays.torch_tensors import to_array, to_tensor
from tensoracle.runtime.generation.check import ROWS, Script, compared_part
from tensoracle.runtime.generation.layout import Layout
from tensoracle.runtime.graphs.torch.export_lock import export_lock
from tensoracle.runtime.graphs.torch.in_fp32 import in_fp32, plain_inference
from tensoracle.runtime.graphs.torch.trace import Trace
from tensoracle.runtime.pytorch.generation.calling import (
    new_cache,
    own_part,
    replicate_model,
    run_decoder,
    run_encoder,
)


@contextlib.contextmanager
def _answering(model: Any) -> Iterator[Any]:
    with plain_inference():
        replica = replicate_model(model, for_answers=True)
    with export_lock(), in_fp32():
        yield replica


@dataclass(frozen=True)
class Probe:
    """One short call of the model. Every open makes it, to see what no digest of code can."""

    trace: Trace
    logits: NDArray[np.float32]
    """Their compared part."""
    logit_count: int
    cache: Any
    hidden_shape: tuple[int, ...]


def probe(model: Any, features: tuple[int, ...], *, with_places: bool = False) -> Probe:
    """`features` is the shape of one row of an encoder's input, unless that is text."""
    inputs = {
        "ids": torch.tensor([[3, 2, 1]]),
        "mask": torch.tensor([[0, 1, 1]]),
        "positions": torch.tensor([[0, 0, 1]]),
    }
    if features:
        inputs["source"] = torch.linspace(0, 1000, int(np.prod(features))).cos().reshape(1, *features)
    elif model.config.is_encoder_decoder:
        inputs |= {"source": torch.tensor([[3, 2, 1, 1]]), "source_mask": torch.tensor([[1, 1, 1, 0]])}
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    trace, hidden = Trace(with_places=with_places), None
    with _answering(model) as replica:
        cache, source_mask = new_cache(replica), inputs.get("source_mask")
        with trace.observe(replica, inputs):
            if "source" in inputs:
                hidden = run_encoder(replica, inputs["source"], source_mask)
            prompt = inputs["ids"], inputs["mask"], inputs["positions"]
            logits = run_decoder(replica, cache, *prompt, hidden, source_mask)
    trace.conclude([("logits", logits)])
    last = to_array(logits[:, -1].float())
    return Probe(
        trace, compared_part(last), last.shape[1], cache, () if hidden is None else tuple(hidden.shape)
    )


def answer_script(
    model: Any, layout: Layout, script: Script, hook: Callable[..., Any] | None = None
) -> NDArray[np.float32]:
    """The logits after each piece, as [pieces, ROWS, vocabulary]. `hook` is a forward hook for every submodule."""

    def tensor(array: NDArray[Any] | None) -> Any:
        own = None if array is None else to_tensor(array, model.device)
        return own if own is None or own.is_floating_point() else own.long()

    ids, mask, positions = map(tensor, (script.prompt.ids, script.prompt.mask, script.prompt.positions))
    source_mask, answers, filled = tensor(script.source_mask), [], 0
    with _answering(model) as replica:
        for child in replica.modules() if hook else ():
            child.register_forward_hook(hook)
        cache = new_cache(replica)
        hidden = None if script.source is None else run_encoder(replica, tensor(script.source), source_mask)
        for start, end in script.pieces:
            zeros = (
                torch.zeros(ROWS, own.count, start - filled, own.width, device=ids.device)
                for own in layout.heads
            )
            for heads in layout.heads[::2] if start > filled else ():
                own_part(cache).update(next(zeros), next(zeros), heads.layer)
            piece = ids[:, start:end], mask[:, :end], positions[:, start:end]
            answers.append(to_array(run_decoder(replica, cache, *piece, hidden, source_mask)[:, -1].float()))
            filled = end
    return np.stack(answers)
