"""Times each stage of the graph passes on a model, and on one with ten times the layers. Prints Markdown.

It checks each rewritten model's answer, and fails if one is wrong or if the passes together take more than 12 times as
long. It needs torch, onnxscript and transformers, and no GPU.
"""

import argparse
import gc
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from numpy.typing import NDArray

from tensoracle.convert.onnx import reference_session, reform, take_origins
from tensoracle.convert.onnx.export.modules import translate_module
from tensoracle.convert.onnx.export.optimiser import optimise
from tensoracle.convert.onnx.rewriting import prepare, set_precision

MOST_RATIO = 12
# The relative L2 error that weights in fp16 may cause.
MOST_ERROR = 5e-3
WIDTH = 8
STAGES: dict[str, Callable[[ir.Model], object]] = {
    "optimiser": optimise,
    "repairs": lambda model: prepare(model, origins=take_origins(model)),
    "precision": lambda model: set_precision(model, dtype="float16"),
    "forms": lambda model: reform(model, "default"),
}
# One step of an unrolled loop, from h{last} to h{step}. `p` is a sequence, and h0 the first state.
STEPS = {
    "running average": "m{step} = Mul(h{last}, decay)  h{step} = Add(m{step}, h0)",
    "recurrence": """g{step} = Gather<axis=1>(p, i{last})  m{step} = Mul(h{last}, decay)
        a{step} = Add(g{step}, m{step})  h{step} = Tanh(a{step})""",
    "lookups and softplus": """g{step} = Gather(w, ids)  m{step} = Mul(h{last}, decay)
        a{step} = Min(g{step}, m{step})  h{step} = Softplus(a{step})""",
}


@dataclass(frozen=True)
class Workload:
    model: ir.Model
    inputs: Mapping[str, NDArray[Any]]
    expected: NDArray[Any]
    """Its output `y`."""


def llama(layers: int) -> Workload:
    # transformers would import torchvision, whose wheel does not load beside a CPU build of torch.
    sys.modules["torchvision"] = None  # type: ignore[assignment]
    from transformers import LlamaConfig, LlamaModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    module = LlamaModel(
        LlamaConfig(vocab_size=100, num_hidden_layers=layers, use_cache=False, **sizes)
    ).eval()
    inputs = {"ids": torch.randint(100, (3, 16)), "mask": torch.ones(3, 16, dtype=torch.int64)}
    inputs["mask"][1, 12:] = 0

    def call(module: torch.nn.Module, tensors: Any) -> list[torch.Tensor]:
        return [module(*tensors).last_hidden_state]

    varying = {name: {0: "batch", 1: "length"} for name in inputs}
    with torch.no_grad():
        model = translate_module(
            module, call, inputs, varying, ["y"], "float16", lambda _: None, lambda _: None
        )
        (expected,) = call(module, inputs.values())
    return Workload(model, {name: tensor.numpy() for name, tensor in inputs.items()}, expected.numpy())


def unrolled(step: str, count: int) -> Workload:
    body = " ".join(step.format(step=last + 1, last=last) for last in range(count))
    proto = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 20]>
        g (float[2,{count},{WIDTH}] x, float[2,{WIDTH}] s, int64[2] ids) => (float[2,{WIDTH}] y) {{
            p = MatMul(x, w)  h0 = MatMul(s, w)  {body}  y = Neg(h{count}) }}""")
    random = np.random.default_rng(0)
    constants = {"w": random.standard_normal((WIDTH, WIDTH), np.float32), "decay": np.array(0.5, np.float32)}
    constants |= {f"i{index}": np.array(index) for index in range(count)}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(own, name) for name, own in constants.items())
    inputs: dict[str, NDArray[Any]] = {
        "x": random.standard_normal((2, count, WIDTH), np.float32),
        "s": random.standard_normal((2, WIDTH), np.float32),
        "ids": np.array([3, 5]),
    }
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
    with reference_session(model.clone()) as run:
        return Workload(model, inputs, run(inputs)["y"])


def time_stages(workload: Workload, copies: int) -> list[float]:
    """Each stage's mean seconds of CPU time. Exits if the model that comes out gives a wrong answer."""
    models, seconds = [workload.model.clone() for _ in range(copies)], []
    for stage in STAGES.values():
        # Otherwise a stage would pay for collecting the last one's garbage.
        gc.collect()
        start = time.process_time()
        for model in models:
            stage(model)
        seconds.append((time.process_time() - start) / copies)
    with reference_session(models[-1]) as run:
        found = run(workload.inputs)["y"]
    error = np.linalg.norm(found - workload.expected) / np.linalg.norm(workload.expected)
    if not error <= MOST_ERROR:
        raise SystemExit(f"the rewritten model has a relative error of {error:.1e}")
    return seconds


def compare(label: str, small: Workload, large: Workload, runs: int) -> float:
    """Prints a row of the table, from each stage's best run. Returns the ratio of the totals."""
    # With ten copies of the small model, both timings are equally exposed to the machine's noise.
    best = np.min([[time_stages(small, 10), time_stages(large, 1)] for _ in range(runs)], axis=0)
    pairs = [*best.T, best.sum(axis=1)]
    cells = [f"{first:.3f} s, {second:.2f} s: {second / first:.1f}x" for first, second in pairs]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)
    return float(pairs[-1][1] / pairs[-1][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    print(f"| Model | {' | '.join(STAGES)} | all |\n{'|---' * (len(STAGES) + 2)}|")
    ratios = [compare("Llama, 4 and 40 layers", llama(4), llama(40), runs)]
    for name, step in STEPS.items():
        ratios.append(
            compare(f"{name}, 200 and 2,000 steps", unrolled(step, 200), unrolled(step, 2000), runs)
        )
    if max(ratios) > MOST_RATIO:
        raise SystemExit(
            f"ten times the layers took {max(ratios):.1f} times as long; the limit is {MOST_RATIO}"
        )


if __name__ == "__main__":
    main()
