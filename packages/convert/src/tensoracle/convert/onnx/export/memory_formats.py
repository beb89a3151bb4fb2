"""A stand-in for `x.to(memory_format=torch.contiguous_format)`, which asks whether x is contiguous already.

torch.onnx cannot tell that for a slice of a varying length, as at the end of a linear attention in chunks.
"""

from typing import Any

import torch

from tensoracle.convert.onnx.export.standing_in import stands_in, varies


@stands_in("to")
def _to(input: Any, *args: Any, memory_format: Any = None, **kwargs: Any) -> Any:
    if memory_format is not torch.contiguous_format or not varies(*input.shape):
        return NotImplemented
    return input.clone(memory_format=memory_format).to(*args, **kwargs)
