"""The keywords of `compile_pipeline`, and what they mean for each module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tensoracle.core import ArgumentError
from tensoracle.runtime.graphs.code_identity import digest_text
from tensoracle.runtime.graphs.onnx.rewrites import AUTO
from tensoracle.runtime.graphs.torch.bound_weights import can_be_live
from tensoracle.runtime.graphs.torch.views import View, matching, possible_live_weights
from tensoracle.runtime.pytorch.call_forms import Calls
from tensoracle.runtime.pytorch.compiling import require_matches
from tensoracle.runtime.pytorch.declarations import NAMED_AXES, check_dims
from tensoracle.runtime.pytorch.serving import Settings

GENERATION_SIZES = ("tokens", "prompt", "source")
"""What `dims` may give a model that generates, beside its batch."""


@dataclass(frozen=True)
class PipelineOptions:
    settings: Settings
    dims: Mapping[str, Any]
    live_weights: Sequence[str]
    strict: bool
    device: int

    def check(self, modules: Mapping[str, torch.nn.Module]) -> None:
        """Raises ArgumentError."""
        self.settings.check("compile_pipeline")
        if not isinstance(self.dims, Mapping):
            raise ArgumentError(
                f"dims is {self.dims!r}; it maps the axes' names to sizes, as in {{'batch': (1, 8, 32)}}"
            )
        check_dims(self.dims_of(None), (*NAMED_AXES, *GENERATION_SIZES))
        for path, own in self.dims.items():
            if isinstance(own, Mapping):
                check_dims(own, (*NAMED_AXES, *GENERATION_SIZES))
                if not matching([path], modules) and path not in modules:
                    raise ArgumentError(f"dims names the module {path!r}, which the target does not hold")
        # A pattern with a wildcard in front may be meant for adapters that are loaded later.
        if exact := [pattern for pattern in self.live_weights if not pattern.startswith("*")]:
            names = [
                f"{path}.{name}".lstrip(".")
                for path, own in modules.items()
                for name in possible_live_weights(own)
            ]
            require_matches(exact, names)

    @property
    def may_be_live(self) -> bool:
        return AUTO not in self.settings.rewrites.keep_fp32 and not self.settings.options.get("refittable")

    def label_of(self, path: str) -> str:
        return path or str(self.settings.options["name"])

    def dims_of(self, path: str | None) -> dict[str, Any]:
        """Those for all modules, and over them those for this one or for one around it."""
        dims = {name: own for name, own in self.dims.items() if not isinstance(own, Mapping)}
        for pattern, own in sorted(self.dims.items(), key=lambda item: len(item[0])):
            if isinstance(own, Mapping) and path is not None and (not pattern or matching([pattern], [path])):
                dims |= own
        return dims

    def live_weights_of(self, path: str, names: Sequence[str]) -> tuple[str, ...]:
        """The patterns for the module at `path`, whose tensors have these names."""
        prefix = f"{path}." if path else ""
        if len(matching(self.live_weights, [prefix + name for name in names])) == len(names):
            return ("*",)
        relative = [
            pattern.removeprefix(prefix) for pattern in self.live_weights if pattern.startswith((prefix, "*"))
        ]
        # "*.lora_*" matches "unet.lora_A" in the pipeline, and so must match "lora_A" in its module.
        relative += [pattern.removeprefix("*.") for pattern in relative if pattern.startswith("*.") and path]
        return tuple(pattern for pattern in relative if matching([pattern], names))

    def view_of(self, calls: Calls, alike: bool) -> View:
        """Like blocks share a plan by reading their own weights."""
        tensors = possible_live_weights(calls.module)
        if (
            not tensors
            or not all(can_be_live(one.device) for one in tensors.values())
            or not self.may_be_live
        ):
            return View(forward_only=True)
        return View(("*",) if alike else self.live_weights_of(calls.path, list(tensors)), forward_only=True)

    def identify(self) -> dict[str, object]:
        own = {
            "dims": repr(sorted(self.dims.items())),
            "live_weights": repr(self.live_weights),
            "strict": self.strict,
        }
        return {name: digest_text(str(value)) for name, value in (self.settings.deciding() | own).items()}
