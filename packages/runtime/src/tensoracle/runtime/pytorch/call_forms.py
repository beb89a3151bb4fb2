"""The calls of one module that differ only in their tensors' values and sizes. One engine can serve them all."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tensoracle.runtime.graphs.code_identity import digest_text
from tensoracle.runtime.graphs.torch.call import Call
from tensoracle.runtime.graphs.torch.structure import Named, Structure, flatten, rebuild
from tensoracle.runtime.pytorch.declarations import CallShapes

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_MOST_SHAPES, _MOST_EXAMPLES = 512, 4
# A larger floating tensor is kept without a copy. If the module overwrites it, it still serves as an example.
_MOST_COPIED = 1 << 16


def call_shapes(tensors: Sequence[torch.Tensor]) -> CallShapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def autocast_type() -> torch.dtype | None:
    return next(
        (torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)), None
    )


@dataclass(frozen=True)
class Form:
    """All of a call but its tensors' values and sizes."""

    structure: Structure
    tensors: tuple[tuple[torch.dtype, int, torch.device], ...]
    """Each one's type, rank and device."""
    autocast: torch.dtype | None

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple["Form", list[torch.Tensor]]:
        """With the call's tensors. Raises ArgumentError for arguments that contain themselves."""
        named: Named = []
        structure = flatten((args, dict(sorted(kwargs.items()))), "", named)
        tensors = [tensor for _, tensor in named]
        return Form(
            structure, tuple((one.dtype, one.ndim, one.device) for one in tensors), autocast_type()
        ), tensors

    def digest(self) -> str:
        """The same in every process, and on every GPU."""
        kinds = [(dtype, rank, device.type) for dtype, rank, device in self.tensors]
        return digest_text(repr((self.structure, kinds, self.autocast)))[:16]


def _kept(tensor: torch.Tensor, on_host: bool) -> torch.Tensor:
    if on_host:
        return tensor.detach().to("cpu", copy=True)
    return (
        tensor.detach()
        if tensor.is_floating_point() and tensor.numel() > _MOST_COPIED
        else tensor.detach().clone()
    )


@dataclass(eq=False)
class Calls:
    """Those of one form that have been seen."""

    module: torch.nn.Module
    path: str
    form: Form
    shapes: "collections.Counter[CallShapes]" = field(default_factory=collections.Counter)
    examples: list[list[torch.Tensor]] = field(default_factory=list)
    """The tensors of the first few calls that differ in shape."""
    inner: dict["Calls", None] = field(default_factory=dict)
    """The calls of submodules that these made directly, in order."""
    knows_inner: bool = True
    """False if `inner` is incomplete, and the examples must be run again to find it."""

    def name(self) -> str:
        """The same in every process."""
        return f"{self.path} {self.form.digest()}"

    def note(self, tensors: Sequence[torch.Tensor], *, on_host: bool = False, most_examples: int = 1) -> int:
        """Returns how often these shapes have been seen."""
        shapes = call_shapes(tensors)
        is_new = shapes not in self.shapes
        if not self.examples or (is_new and len(self.examples) < min(most_examples, _MOST_EXAMPLES)):
            self.examples.append([_kept(tensor, on_host) for tensor in tensors])
        if not is_new or len(self.shapes) < _MOST_SHAPES:
            self.shapes[shapes] += 1
        return self.shapes[shapes]

    def share_example(self, on_host: list[torch.Tensor]) -> None:
        """Takes an engine's copy in place of the example of those shapes, so that only one is kept."""
        shapes = call_shapes(on_host)
        self.examples = [on_host if call_shapes(own) == shapes else own for own in self.examples]

    def move_to_host(self) -> None:
        self.examples = [[tensor.cpu() for tensor in example] for example in self.examples]

    def tensors(self, example: int = 0) -> list[torch.Tensor]:
        """Copies of an example's, on the devices of the call."""
        pairs = zip(self.examples[example], self.form.tensors, strict=True)
        with torch.inference_mode(False):
            return [tensor.to(device, copy=True) for tensor, (_, _, device) in pairs]

    def arguments(self, tensors: Sequence[torch.Tensor]) -> Arguments:
        arguments: Arguments = rebuild(self.form.structure, iter(tensors))
        return arguments

    def input_names(self) -> list[str]:
        """The engine's name for each tensor, in order. Raises ArgumentError."""
        tensors = [torch.empty(0) for _ in self.form.tensors]
        named: Named = []
        Call(self.module, *self.arguments(tensors), named)
        names = {id(tensor): name for name, tensor in named}
        return [names[id(tensor)] for tensor in tensors]
