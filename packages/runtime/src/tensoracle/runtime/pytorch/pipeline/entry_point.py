"""`compile_pipeline`. This file does not import torch: a program that has a pipeline has it."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tensoracle.core import ArgumentError
from tensoracle.runtime.graphs.onnx.rewrites import Rewrites
from tensoracle.runtime.graphs.torch.views import parse_live_weights

if TYPE_CHECKING:
    from tensoracle.runtime.pytorch.pipeline.compiled_pipeline import CompiledPipeline


def compile_pipeline(
    target: Any,
    run: Callable[[Any], object],
    *,
    dims: Mapping[str, Any] | None = None,
    dtype: object = None,
    keep_fp32: str | Iterable[str] | None = None,
    accumulate: object = None,
    live_weights: bool | str | Iterable[str] = False,
    strict: bool = False,
    **options: Any,
) -> "CompiledPipeline":
    """Gives engines to the PyTorch modules that `target` holds, in place. PyTorch answers any call that they cannot.

    `run(target)` is called once, and should use the target as you will. `dims` gives sizes for the axes "batch",
    "length", "height" and "width", or a mapping of those for a module's path; by default they are inferred. The other
    keywords are `compile_module`'s. `name`, by default that of the target's class, is that of all its entries.

    Raises ArgumentError, and what `run` raises. With `strict`, a module that cannot have an engine raises its error
    too, and one that can keeps it even if it is no faster. The target is unchanged after any error.
    """
    if not callable(run):
        raise ArgumentError(
            f"run is a {type(run).__name__}; give a function of the target, as in lambda pipe: pipe(text)"
        )
    if not isinstance(strict, bool):
        raise ArgumentError(f"strict is {strict!r}; it must be True or False")
    if "torch" not in sys.modules:
        raise ArgumentError(
            f"the target, a {type(target).__name__}, holds no torch.nn.Module: torch is not imported"
        )
    rewrites, patterns = Rewrites.parse(dtype, keep_fp32, accumulate), parse_live_weights(live_weights)
    from tensoracle.runtime.pytorch.pipeline.compiled_pipeline import record_and_compile

    return record_and_compile(target, run, rewrites, {} if dims is None else dims, patterns, strict, options)
