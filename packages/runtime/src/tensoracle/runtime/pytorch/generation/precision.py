"""Which submodules of a generator's two graphs compute in fp32."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from tensoracle.runtime.graphs.onnx.rewrites import Rewrites


def _kept_by_transformers(model: Any, dtype: str | None) -> list[str]:
    """It loads these in fp32 even for float16, as T5's last products overflow."""
    names = set(getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype == "float16" else set()
    return [
        path
        for path, child in model.named_modules()
        if path.rpartition(".")[2] in names and any(own.dtype == torch.float32 for own in child.parameters())
    ]


def rewrites_of_part(model: Any, rewrites: Rewrites, *, is_encoder: bool) -> Rewrites:
    """A pattern must match in its graph, so each gets those that name its modules."""
    encoder = set(model.get_encoder().modules()) if model.config.is_encoder_decoder else set()

    def applies(pattern: str) -> bool:
        sides = {child in encoder for path, child in model.named_modules() if fnmatchcase(path, pattern)}
        # One that names no module is an operator, such as Softmax, or a mistake that the converter will report.
        return is_encoder in sides or not sides

    patterns = (*rewrites.keep_fp32, *_kept_by_transformers(model, rewrites.dtype))
    return replace(rewrites, keep_fp32=tuple(filter(applies, patterns)))
