"""Models with a fault in a known place, and a stand-in for their engines that needs no GPU."""

import contextlib

import numpy as np
import onnx
import onnx.reference
from onnx_models import weights, written

from tensoracle.runtime import constant, trt

WIDTH = 64
X = {"x": weights(4, WIDTH, scale=1, seed=99)}
# The inputs of the onnx package's test_triu_pos.
TRIU = {"t": np.random.default_rng(0).integers(1, 10, (4, 5)), "k": np.array(2)}
_EYE = np.eye(WIDTH, dtype=np.float32)
_CONSTANTS = {
    "g": np.float32(256),
    "shrink": np.float32(1 / 256),
    "up": 512 * _EYE,
    "down": _EYE / 512,
    "offset": np.float32(1500),
    "spread": weights(5, WIDTH, scale=0.1),
    "minus": np.float32(-3.4e38),
    "hides": np.arange(WIDTH) % 3 == 0,
    "ones": np.ones(WIDTH, np.float32),
}
# Each goes from `H` to `R`, and `@` is its block's number.
PLANTS = {
    "overflow": "s@ = Mul(H, g) big@ = MatMul(s@, up) back@ = MatMul(big@, down) R = Mul(back@, shrink)",
    "drift": "far@ = Add(H, offset) R = Sub(far@, offset)",
    "triu": "upper@ = Trilu(t, k) f@ = Cast<to=1>(upper@) p@ = MatMul(f@, spread) R = Add(H, p@)",
    "pair": "sin@ = Sin(H) R = Neg(sin@)",
    "mask": "masked@ = Where(hides, minus, H) soft@ = Softmax(masked@) R = Add(H, soft@)",
}


def residual(path, plants=None, blocks=12, rows=4):
    """Normalised residual blocks, with `plants` by block. Each node is named `/blockN/` and its result."""
    plants, lines, constants = plants or {}, [], {}
    for number in range(blocks):
        plant = PLANTS.get(plants.get(number), "R = Identity(H)").replace("H", "h@").replace("R ", "r@ ")
        source, result = f"o{number - 1}" if number else "x", f"o{number}" if number < blocks - 1 else "y"
        block = f"""m@ = MatMul({source}, a@) h@ = Tanh(m@) {plant} d@ = MatMul(r@, b@) sum@ = Add({source}, d@)
                    {result} = LayerNormalization(sum@, ones)"""
        lines.append(block.replace("@", str(number)))
        constants |= {
            f"{side}{number}": weights(WIDTH, WIDTH, seed=2 * number + (side == "b")) for side in "ab"
        }
    body = "\n".join(lines)
    constants |= {
        name: array for name, array in _CONSTANTS.items() if f"{name})" in body or f"{name}," in body
    }
    more = ", int64[4, 5] t, int64 k" * ("triu" in plants.values())
    written(
        path, f"net (float[{rows}, {WIDTH}] x{more}) => (float[{rows}, {WIDTH}] y) {{ {body} }}", **constants
    )
    model = onnx.load(path)
    for node in model.graph.node:
        word = node.output[0].rstrip("0123456789")
        node.name = f"/block{node.output[0][len(word) :] or blocks - 1}/{word}"
    onnx.save(model, path)
    return path


def layered(overflow_at=None, slow_at=None, rows=4):
    """A graph function in fp16."""

    def graph(network, _):
        def product(name, tensor, matrix):
            plain = trt.MatrixOperation.NONE
            layer = network.add_matrix_multiply(tensor, plain, constant(network, matrix, "float16"), plain)
            layer.name = name
            return layer.get_output(0)

        hidden = network.add_cast(network.add_input("x", trt.float32, (rows, WIDTH)), trt.float16).get_output(
            0
        )
        for number in range(12):
            hidden = product(f"dense{number}", hidden, weights(WIDTH, WIDTH, seed=number))
            if number == overflow_at:
                for name, gain in (("raise", 512), ("up", 512), ("down", 1 / 512), ("lower", 1 / 512)):
                    hidden = product(name, hidden, gain * _EYE)
            if number == slow_at:
                hidden = network.add_activation(
                    product("widen", hidden, weights(WIDTH, 4096)), trt.ActivationType.RELU
                )
                hidden = product(
                    "narrow", product("slow", hidden.get_output(0), weights(4096, 4096)), weights(4096, WIDTH)
                )
            hidden = network.add_activation(hidden, trt.ActivationType.TANH).get_output(0)
        y = network.add_cast(hidden, trt.float32).get_output(0)
        y.name = "y"
        network.mark_output(y)

    return graph


def fused_pair_loses_its_sign(model):
    outputs = {output.name for output in model.graph.output}
    sines = {node.output[0] for node in model.graph.node if node.op_type == "Sin"} - outputs
    for node in model.graph.node:
        if node.op_type == "Neg" and node.input[0] in sines:
            node.op_type = "Identity"


class NumpyEngine:
    """The onnx package's evaluator, which computes in fp16 where the model says so. `spoil(model)` adds a fault."""

    modes = ("",)

    def __init__(self, path, spoil=None):
        self.model = onnx.load(path)
        if spoil:
            spoil(self.model)
        self._evaluator = onnx.reference.ReferenceEvaluator(self.model)

    def run(self, inputs, mode=""):
        with np.errstate(all="ignore"):
            results = self._evaluator.run(
                None, {port.name: inputs[port.name] for port in self.model.graph.input}
            )
        return dict(zip(self._evaluator.output_names, results, strict=True))

    def microseconds(self, inputs):
        return float(len(self.model.graph.node))


def numpy_runner(spoil=None, built=None):
    """`built` collects each engine's model."""

    def run(path, cases):
        engine = NumpyEngine(path, spoil)
        if built is not None:
            built.append(engine.model)
        return contextlib.nullcontext(engine)

    return run


def plant_overflow(module, example, seed):
    """Puts a pair of products that overflows fp16 behind a seeded layer. Returns the first one's path."""
    import torch

    class Planted(torch.nn.Module):
        def __init__(self, inner, width, gain):
            super().__init__()
            self.inner, self.gain = inner, gain
            is_linear = isinstance(inner, torch.nn.Linear)
            for name, scale in (("up", 512), ("down", 1 / 512)):
                layer = (
                    torch.nn.Linear(width, width, False)
                    if is_linear
                    else torch.nn.Conv2d(width, width, 1, bias=False)
                )
                layer.weight.data = (scale * torch.eye(width)).reshape(layer.weight.shape)
                self.add_module(name, layer)

        def forward(self, x):
            return self.down(self.up(self.inner(x) * self.gain)) * (1 / self.gain)

    layers = {
        path: layer
        for path, layer in module.named_modules()
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and len(layer.weight) <= 2048
    }
    path = list(layers)[np.random.default_rng(seed).integers(len(layers))]
    seen = []
    with (
        torch.no_grad(),
        layers[path].register_forward_hook(lambda _, given, result: seen.append(result.abs().max())),
    ):
        module(**example)
    module.set_submodule(
        path, Planted(layers[path], len(layers[path].weight), min(512 / float(seen[0]), 8192)).eval()
    )
    return f"{path}.up"
