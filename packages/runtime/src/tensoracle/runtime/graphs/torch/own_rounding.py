"""How far PyTorch's own 16-bit run of a module is from its fp32 one, to tell whose fault a failed check is."""

import itertools
import json

import torch

from tensoracle.core import _native
from tensoracle.runtime.graphs.references import Arrays, distance, stored_references
from tensoracle.runtime.graphs.torch.answering import Answerer, call_for_outputs, output_arrays
from tensoracle.runtime.graphs.torch.export_lock import export_lock
from tensoracle.runtime.graphs.torch.in_fp32 import plain_inference
from tensoracle.runtime.graphs.torch.replica import replicate


def _in_16_bits(answerer: Answerer, module: torch.nn.Module, inputs: Arrays, dtype: torch.dtype) -> Arrays:
    with export_lock(), plain_inference():
        tensors = answerer.tensors(module, inputs)
        with torch.autocast(next(iter(tensors.values())).device.type, dtype):
            return output_arrays(
                call_for_outputs(answerer.call, replicate(module), tensors, answerer.written)[1]
            )


def explain_own_rounding(
    answerer: Answerer, module: torch.nn.Module, example: Arrays, entry: _native.Entry, dtype: str | None
) -> str:
    """A sentence, if PyTorch too is beyond one of the entry's limits on the inputs that the engine is checked on."""
    own_types = {str(weight.dtype).removeprefix("torch.") for weight in module.parameters()}
    precision = next(
        (name for name in ("bfloat16", "float16") if name in ({dtype} if dtype else own_types)), None
    )
    rules = [sample["rule"] for sample in json.loads(entry.describe()).get("samples", ()) if "rule" in sample]
    if precision is None or not rules:
        return ""
    limits = {name: own["limit"] for name, own in rules[0]["outputs"].items()}
    checked = itertools.chain([example], (reference.inputs for reference, _ in stored_references(entry)))
    errors = dict.fromkeys(limits, 0.0)
    try:
        for inputs in checked:
            exact = answerer.answer(answerer.replica(module), inputs).outputs
            rounded = _in_16_bits(answerer, module, inputs, getattr(torch, precision))
            errors = {
                name: max(error, distance(rounded[name], exact[name])) for name, error in errors.items()
            }
    # The module is the caller's code, and need not run in 16 bits.
    except Exception:
        return ""
    beyond = [name for name, error in errors.items() if error > limits[name]]
    if not beyond:
        return ""
    return (
        f"PyTorch's own {precision} misses the limit too, with an error of {errors[beyond[0]]:.3g} in {beyond[0]!r}. "
        "So the module itself is that sensitive to rounding: give dtype='float32', or a tolerance above that error."
    )
