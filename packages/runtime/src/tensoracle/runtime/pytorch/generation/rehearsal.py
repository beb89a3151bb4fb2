"""Runs the step in PyTorch before it is exported, to see that a fixed cache leaves the model's answers as they are."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensoracle.core import BuildError
from tensoracle.runtime.arrays.torch_tensors import to_array, to_tensor
from tensoracle.runtime.generation.check import ROWS, Script, compared_part
from tensoracle.runtime.generation.layout import Layout, next_size
from tensoracle.runtime.graphs.references import distance
from tensoracle.runtime.graphs.torch.export_lock import export_lock
from tensoracle.runtime.graphs.torch.in_fp32 import in_fp32, plain_inference
from tensoracle.runtime.pytorch.generation.calling import replicate_model
from tensoracle.runtime.pytorch.generation.step import run_source, run_step, step_model

# Both runs are in fp32, but add up in another order.
_SAME = 2e-3


def _rehearse(model: Any, layout: Layout, script: Script, *, splits_attention: bool) -> NDArray[np.float32]:
    def tensors(**arrays: Any) -> dict[str, torch.Tensor]:
        return {
            name: to_tensor(np.asarray(own), model.device) for name, own in arrays.items() if own is not None
        }

    prompt, capacity, answers = script.prompt, layout.sizes.capacity, []
    with plain_inference():
        replica = step_model(model, layout, splits_attention=splits_attention, for_answers=True)
        encoder = replicate_model(model, for_answers=True) if layout.source else None
    with export_lock(), in_fp32():
        mask = np.pad(prompt.mask, ((0, 0), (0, layout.slots - capacity))).reshape(ROWS, -1, layout.part)
        state = {}
        for own in layout.heads:
            state[f"past.{own.name}"] = torch.zeros(
                ROWS, own.count, layout.slots, own.width, device=model.device
            )
        if encoder is not None:
            state |= run_source(
                encoder, layout, tensors(source=script.source, source_mask=script.source_mask)
            )
        for start, end in script.pieces:
            # With one token of padding where there is room, as a chunk may have.
            columns = np.minimum(np.arange(start, min(end + 1, capacity)), end - 1)
            given = tensors(ids=prompt.ids[:, columns], positions=prompt.positions[:, columns])
            given |= tensors(start=[start] * ROWS, last=[end - start - 1])
            parts = next_size(layout.spans, start + len(columns)) // layout.part
            given |= tensors(mask=mask.swapaxes(0, 1)[:parts])
            answers.append(to_array(run_step(replica, layout, state | given)["logits"]))
    return compared_part(np.stack(answers))


def faithful_step_model(model: Any, layout: Layout, script: Script, expected: NDArray[np.float32]) -> Any:
    """With split attention if that gives the `expected` logits, and else with the model's own. Raises BuildError."""
    for splits_attention in (True, False):
        try:
            error = distance(_rehearse(model, layout, script, splits_attention=splits_attention), expected)
        except torch.OutOfMemoryError:
            raise
        # The model is the caller's code.
        except Exception as failure:
            why = f"it raises {type(failure).__name__}: {failure}"
            continue
        if error <= _SAME:
            return step_model(model, layout, splits_attention=splits_attention)
        why = f"its logits then have a relative error of {error:.3g}"
    raise BuildError(f"{type(model).__name__} does not work with a cache of fixed size: {why}", kind="cache")
