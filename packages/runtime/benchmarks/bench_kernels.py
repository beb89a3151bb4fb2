"""tensoracle's own kernels against TensorRT's, each as a whole engine in a CUDA graph. Times are microseconds.

python bench_kernels.py [attention] [layers] [depthwise]

`attention` is the operator alone. `layers` and `depthwise` are the sweeps that the converter's rule is fitted to: they
have the layers on both sides, and so what the cut costs. `chosen` tells what the rule makes of each case.
"""

import contextlib
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch
from torch.nn import functional

from tensoracle.convert.onnx.forms.kernels import costs
from tensoracle.runtime import from_onnx, open_engine

REPLAYS, LAUNCHES, LIMIT = 7, 5, 1e-2


@dataclass
class Case:
    """A graph in ONNX's text, and its answer in fp32."""

    nodes: str
    inputs: dict[str, torch.Tensor]
    constants: dict[str, Any]
    expected: torch.Tensor

    def write(self, path: Path) -> Path:
        def declared(name: str, tensor: torch.Tensor) -> str:
            return f"{'bool' if tensor.dtype == torch.bool else 'float16'}{list(tensor.shape)} {name}"

        inputs = ", ".join(declared(*pair) for pair in self.inputs.items())
        header = '<ir_version: 10, opset_import: ["" : 23]>'
        model = onnx.parser.parse_model(
            f"{header} g ({inputs}) => ({declared('y', self.expected)}) {{{self.nodes}}}"
        )
        for name, own in self.constants.items():
            array = own.numpy(force=True) if torch.is_tensor(own) else np.array(own)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        onnx.save(model, path)
        return path


def _random(*shape: int, scale: float = 1) -> torch.Tensor:
    return (scale * torch.randn(shape, device="cuda")).half()


def _masking(kind: str, batch: int, heads: int, tokens: int) -> tuple[str, dict[str, torch.Tensor]]:
    """The Attention node, and its mask. With `padding`, every other row lacks its last quarter."""
    if kind in ("none", "causal"):
        return f"Attention<is_causal={int(kind == 'causal')}>(q, k, v)", {}
    mask = torch.ones(batch, 1, 1, tokens, dtype=torch.bool, device="cuda")
    mask[1::2, ..., -tokens // 4 :] = False
    if kind == "holes":
        mask = torch.rand(mask.shape, device="cuda") < 0.9
    return "Attention(q, k, v, mask)", {"mask": _random(1, heads, tokens, tokens) if kind == "bias" else mask}


def _attend(parts: list[torch.Tensor], kind: str, mask: torch.Tensor | None) -> torch.Tensor:
    q, k, v = (own.float() for own in parts)
    mask = mask.float() if mask is not None and kind == "bias" else mask
    return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal")


def attention(batch: int, heads: int, tokens: int, width: int, kind: str) -> Case:
    """Its operands and its result have the tokens before the heads, as a model's have."""
    node, mask = _masking(kind, batch, heads, tokens)
    inputs = {f"{name}0": _random(batch, tokens, heads * width) for name in "qkv"}
    nodes = "".join(f"{x}1 = Reshape({x}0, heads)  {x} = Transpose<perm=[0,2,1,3]>({x}1)  " for x in "qkv")
    nodes += f"a = {node}  t = Transpose<perm=[0,2,1,3]>(a)  y = Reshape(t, joined)"
    parts = [own.unflatten(2, (heads, width)).transpose(1, 2) for own in inputs.values()]
    expected = _attend(parts, kind, mask.get("mask")).transpose(1, 2).flatten(2)
    return Case(nodes, inputs | mask, {"heads": [0, 0, heads, width], "joined": [0, 0, -1]}, expected)


def layer(batch: int, heads: int, tokens: int, width: int, kind: str) -> Case:
    """A norm, the projections, the attention, its output's layer with the residual, and the next norm."""
    (node, mask), size = _masking(kind, batch, heads, tokens), heads * width
    x, weights = (
        _random(batch, tokens, size),
        {f"w{name}": _random(size, size, scale=size**-0.5) for name in "qkvo"},
    )
    bias, gain = _random(size, scale=0.1), 1 + _random(size, scale=0.1)
    nodes = "n = LayerNormalization(x, gain)  " + "".join(
        f"{p}0 = MatMul(n, w{p})  {p}1 = Add({p}0, bias)  {p}2 = Reshape({p}1, heads)  "
        f"{p} = Transpose<perm=[0,2,1,3]>({p}2)  "
        for p in "qkv"
    )
    nodes += f"""a = {node}  t = Transpose<perm=[0,2,1,3]>(a)  m = Reshape(t, joined)  o0 = MatMul(m, wo)
        o1 = Add(o0, bias)  r = Add(o1, x)  y = LayerNormalization(r, gain)"""
    normal = functional.layer_norm(x.float(), [size], gain.float())
    parts = [
        (normal @ weights[f"w{p}"].float() + bias).unflatten(2, (heads, width)).transpose(1, 2) for p in "qkv"
    ]
    mixed = _attend(parts, kind, mask.get("mask")).transpose(1, 2).flatten(2)
    expected = functional.layer_norm(mixed @ weights["wo"].float() + bias + x, [size], gain.float())
    constants = weights | {"bias": bias, "gain": gain, "heads": [0, 0, heads, width], "joined": [0, 0, size]}
    return Case(nodes, {"x": x} | mask, constants, expected)


def depthwise(batch: int, channels: int, side: int, size: int, kind: str) -> Case:
    """Between two pointwise layers, with a `norm` or a `relu` behind it."""
    x, weights = _random(batch, side, side, channels), _random(channels, channels, scale=channels**-0.5)
    taps, gain = _random(channels, 1, size, size, scale=1 / size), 1 + _random(channels, scale=0.1)
    nodes = f"""p = MatMul(x, weights)  f = Transpose<perm=[0,3,1,2]>(p)
        c = Conv<group={channels}, pads={[size // 2] * 4}>(f, taps)  l = Transpose<perm=[0,2,3,1]>(c)
        n = {"LayerNormalization(l, gain)" if kind == "norm" else "Relu(l)"}  y = MatMul(n, weights)"""
    images = (x.float() @ weights.float()).permute(0, 3, 1, 2)
    pixels = functional.conv2d(images, taps.float(), padding="same", groups=channels).permute(0, 2, 3, 1)
    pixels = functional.layer_norm(pixels, [channels], gain.float()) if kind == "norm" else pixels.relu()
    return Case(nodes, {"x": x}, {"weights": weights, "taps": taps, "gain": gain}, pixels @ weights.float())


_CASES: dict[str, tuple[Callable[..., Case], list[tuple[Any, ...]]]] = {
    "attention": (
        attention,
        [*((32, 12, 512, 64, kind) for kind in ("padding", "holes", "none")), (8, 16, 512, 128, "causal")],
    ),
    "layers": (
        layer,
        [
            *(
                (batch, 12, tokens, 64, "none")
                for batch, tokens in ((1, 577), (1, 2048), (8, 197), (32, 197), (8, 577))
            ),
            *(
                (batch, 12, tokens, 64, "padding")
                for batch, tokens in ((1, 512), (32, 128), (8, 256), (4, 512))
            ),
            *((batch, 8, tokens, 128, "causal") for batch, tokens in ((1, 512), (1, 2048), (16, 128))),
            *((8, 12, 512, 64, kind) for kind in ("causal", "bias")),
            *((4, 8, 1024, width, "none") for width in (32, 80, 128, 160)),
        ],
    ),
    "depthwise": (
        depthwise,
        [
            *((batch, 384, 14, 7, "norm") for batch in (1, 8, 32)),
            *((batch, 96, 56, 7, "norm") for batch in (1, 32)),
            *((32, 240, 28, size, "relu") for size in (3, 5, 7)),
        ],
    ),
}
CASES = {
    f"{group} {' '.join(map(str, own))}": partial(make, *own)
    for group, (make, all_) in _CASES.items()
    for own in all_
}


def _captured(case: Case, path: Path, form: str) -> Any:
    """A CUDA graph of several calls, whose answer has been checked. It keeps what it needs."""
    engine = open_engine(
        from_onnx(path, dtype="float16"), name=form, tune=form, verify=False, cache_dir=path.parent
    )
    assert bool(engine.entry.launches) == (form == "kernels")
    y, stream = torch.empty_like(case.expected, dtype=torch.float16), torch.cuda.Stream()
    graph: Any = torch.cuda.CUDAGraph()
    execution, addresses = (
        engine.create_execution(),
        {name: own.data_ptr() for name, own in case.inputs.items()},
    )
    torch.cuda.synchronize()
    execution.enqueue(addresses | {"y": y.data_ptr()}, stream.cuda_stream)
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        for _ in range(LAUNCHES):
            execution.enqueue(addresses | {"y": y.data_ptr()}, stream.cuda_stream)
    y.zero_()
    graph.replay()
    assert (y - case.expected).norm() < LIMIT * case.expected.norm()
    graph.kept = (engine, execution, case.inputs, y)
    return graph


def prepare(name: str) -> tuple[dict[str, Any], bool]:
    """Each form's graph, and whether the rule chooses our kernel."""
    case, verdicts = CASES[name](), []

    def always(*times: float) -> bool:
        verdicts.append(pays(*times))
        return True

    pays = costs.pays
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(costs, "pays", always):
        path = case.write(Path(folder, "m.onnx"))
        return {form: _captured(case, path, form) for form in ("one_plan", "kernels")}, all(verdicts)


def measure(graphs: dict[str, Any]) -> dict[str, float]:
    times: dict[str, list[float]] = {form: [] for form in graphs}
    for form in [*graphs] * REPLAYS:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graphs[form].replay()
        start.record()
        graphs[form].replay()
        end.record()
        end.synchronize()
        times[form].append(1000 * start.elapsed_time(end) / LAUNCHES)
    return {form: round(statistics.median(own), 1) for form, own in times.items()}


def main(names: list[str], timing: Callable[[], Any] = contextlib.nullcontext) -> None:
    """Everything is built first, and then timed inside `timing`."""
    prepared = {name: prepare(name) for name in names}
    with timing():
        figures = {name: measure(graphs) | {"chosen": chosen} for name, (graphs, chosen) in prepared.items()}
    for name, own in figures.items():
        print(json.dumps({"case": name} | own), flush=True)


if __name__ == "__main__":
    main([name for name in CASES if name.split()[0] in (sys.argv[1:] or _CASES)])
