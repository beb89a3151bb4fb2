"""Launches tensoracle's own operators on torch's tensors, as a program would, and has their answers in float64."""

import functools
import tempfile
from dataclasses import dataclass, replace

import torch

from tensoracle.bundle import load_bundle
from tensoracle.core.operators import Operand, bind, choose_overload, evaluate
from tensoracle.producer import compile_bundle, operators

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


@functools.cache
def kernel_of(name, variant=None):
    """For this GPU alone. `variant` chooses one that this GPU would not take by itself."""
    target = "sm{}{}".format(*torch.cuda.get_device_capability())
    specs = operators.own_kernel(name)
    if variant == "portable" and len(specs) == 1:
        target = "compute80"
    variant = variant or ("hopper" if HOPPER else "portable")
    (spec,) = [own for own in specs if own.variant == variant] or specs
    with tempfile.TemporaryDirectory() as folder:
        own = spec if spec.variant == "hopper" else replace(spec, targets=[target])
        return load_bundle(compile_bundle(own, folder).root)[name]


def prepare(name, *inputs, variant=None, **attributes):
    """A function that launches the operator, and its outputs, which are full of NaN or -1 until then."""
    given = [Operand(str(one.dtype).removeprefix("torch."), one.shape) for one in inputs]
    spec = choose_overload(operators.own_overloads(f"tensoracle::{name}"), [one.dtype for one in given], name)
    bound = bind(
        spec, operators.own_kernel(spec.kernel)[0].declaration()["signature"], given, attributes, name
    )

    def number(formula):
        return evaluate(formula, None, None)

    tensors = dict(zip(spec.inputs, inputs, strict=True))
    for key, result in bound.results.items():
        tensors[key] = torch.empty(
            list(map(number, result.shape)), dtype=getattr(torch, result.dtype), device="cuda"
        )
        tensors[key].view(torch.uint8).fill_(255)
    arguments = [
        tensors[one] if isinstance(one, str) else one if isinstance(one, float) else number(one)
        for one in bound.arguments
    ]
    kernel, extents = kernel_of(spec.kernel, variant), list(map(number, bound.extents))

    def launch():
        kernel.launch(*arguments, grid=extents[:3], block=extents[3:6], shared_memory=extents[6])

    return launch, [tensors[key] for key in spec.outputs]


def call(name, *inputs, **attributes):
    launch, outputs = prepare(name, *inputs, **attributes)
    launch()
    return outputs


def error(found, expected):
    """The largest relative error of any row, so that one wrong row is not lost among the others."""
    found, size = found.double(), expected.norm(dim=-1)
    return ((found - expected).norm(dim=-1) / (size + 0.1 * size.mean() + 1e-30)).max().item()


@dataclass
class Attention:
    """One problem, with random operands."""

    batch: int
    heads: int
    queries: int
    keys: int
    width: int
    key_heads: int = 0
    layout: str = "separate"
    visible: object = None
    causal: bool = False
    hiding: int = 0
    blind: int = 0
    bias: object = None
    extra: int = 0
    dtype: torch.dtype = torch.float16

    def __post_init__(self):
        self.key_heads = self.key_heads or self.heads
        counts = [(self.heads, self.queries), (self.key_heads, self.keys), (self.key_heads, self.keys)]
        self.q, self.k, self.v = (self.random(self.batch, *own, self.width) for own in counts)
        self.q *= 2
        self.extras = []
        if self.extra:
            self.extras = [self.random(*self.q.shape[:3], self.extra), self.random(self.keys, self.extra)]

    def random(self, *shape):
        return torch.randn(shape, device="cuda").to(self.dtype)

    def _operands(self):
        parts, starts, step = [self.q, self.k, self.v], [0, 0, 0], self.width
        if self.layout == "interleaved":
            parts, starts, step = [torch.cat(parts, 3)] * 3, [0, step, 2 * step], 3 * step
        if self.layout != "heads_first":
            parts = [one.transpose(1, 2).flatten(2).contiguous() for one in parts]
        if self.layout == "joined":
            parts, starts = (
                [torch.cat(parts, 2)] * 3,
                [0, self.heads * step, (self.heads + self.key_heads) * step],
            )
        places = {f"{x}_start": start for x, start in zip("qkv", starts, strict=True)}
        for x, part in zip("qkv", parts, strict=True):
            places[f"{x}_parts"] = part.shape[1] if part.ndim == 4 else 1
        return parts, places | {f"{x}_step": step for x in "qkv"}

    def prepare(self, rows=128, tile=128, variant=None):
        inputs, attributes = self._operands()
        name = f"attention_{rows}x{tile}x{-(-self.width // 16) * 16}"
        if self.extra:
            name, inputs = f"{name}_extra{-(-self.extra // 16) * 16}", [*inputs, *self.extras]
        if self.bias is not None:
            name, inputs = f"{name}_bias", [*inputs, torch.nn.functional.pad(self.bias, (0, -self.keys % 8))]
        if self.causal or self.visible is not None:
            visible = (
                torch.ones(1, 1, 1, 1, dtype=bool, device="cuda") if self.visible is None else self.visible
            )
            by_query = self.causal or visible.shape[2] > 1
            attributes |= {"hiding": self.hiding, "uneven": int(by_query)}
            settings = {"block_rows": rows if by_query else 1, "tile": tile, "causal": int(self.causal)}
            settings |= {own: attributes[own] for own in ("q_parts", "k_parts")}
            weighed = (
                self.bias > self.bias.amax(3, True) - 5000 if self.hiding == 2 else visible[:1, :1, :1, :1]
            )
            self.pack_mask, packed = prepare(
                "attention_mask",
                visible.contiguous(),
                weighed.contiguous(),
                *inputs[:2],
                **settings,
                hiding=self.hiding,
            )
            self.pack_mask()
            name, inputs = f"{name}_mask", [*inputs, *packed]
        sizes = {"heads": self.heads, "key_heads": self.key_heads, "width": self.width, "blind": self.blind}
        launch, (y,) = prepare(name, *inputs, variant=variant, scale=self.width**-0.5, **sizes, **attributes)
        return launch, y.view(self.batch, self.queries, self.heads, self.width).transpose(1, 2)

    def run(self, *arguments, **options):
        launch, y = self.prepare(*arguments, **options)
        launch()
        return y

    def expected(self):
        k, v = (one.double().repeat_interleave(self.heads // self.key_heads, 1) for one in (self.k, self.v))
        scores = self.q.double() @ k.mT
        if self.extra:
            scores += self.extras[0].double() @ self.extras[1].double().T
        scores *= self.width**-0.5
        if self.visible is not None:
            scores.masked_fill_(~self.visible, [-torch.inf, -1e300, 0][self.hiding])
        if self.bias is not None:
            scores += self.bias
        if self.causal:
            scores.masked_fill_(torch.ones_like(scores[0, 0], dtype=bool).triu(1), -torch.inf)
        return scores.softmax(-1).nan_to_num(0) @ v
