"""What a cut between plans costs, and what a detector's threshold and NMS add to its engine. Times are microseconds.

python bench_programs.py [cut] [detector]
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensoracle.producer import KernelSpec, OperatorSpec, compile_bundle
from tensoracle.runtime import add_operator, compile_module, constant, from_onnx, open_engine, trt

IMAGES, CHECKED_IMAGES, ROUNDS = 1000, 20, 3000
WIDTH = 256
SOURCE = """#include <cuda_fp16.h>
extern "C" __global__ void twice(half* y, const half* x) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  y[index] = x[index] + x[index];
}"""


def _in_turns(calls: dict[str, Callable[[Any], object]], inputs: Sequence[Any]) -> dict[str, list[float]]:
    """Each call and its wait, on each input."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for given in [*[inputs[0]] * 50, *inputs]:
        for name, call in calls.items():
            start = time.perf_counter()
            call(given)
            torch.cuda.synchronize()
            times[name].append(1e6 * (time.perf_counter() - start))
    return {name: own[50:] for name, own in times.items()}


def _products(weights: Any, *, cut: bool) -> Callable[[Any, Any], None]:
    def graph(network: Any, _: Any) -> None:
        def product(x: Any, matrix: Any) -> Any:
            plain = trt.MatrixOperation.NONE
            return network.add_matrix_multiply(x, plain, constant(network, matrix), plain).get_output(0)

        x = product(network.add_input("x", trt.float16, (8, WIDTH)), weights[0])
        x = network.add_activation(x, trt.ActivationType.RELU).get_output(0)
        if cut:
            x = add_operator(network, "bench::twice", x)
        else:
            x = network.add_elementwise(x, x, trt.ElementWiseOperation.SUM).get_output(0)
        y = product(x, weights[1])
        y.name = "y"
        network.mark_output(y)

    return graph


def measure_cut(folder: Path) -> dict[str, Any]:
    """One trivial kernel between two plans, beside one plan that does the same."""
    (folder / "twice.cu").write_text(SOURCE)
    tensor = "fp16[rows, columns]"
    compile_bundle(
        KernelSpec("twice", folder / "twice.cu", {"y": "*fp16", "x": "*fp16"}),
        folder / "bundle",
        operators=OperatorSpec("bench::twice", "twice", {"x": tensor}, {"y": tensor}, "rows", "columns"),
    )
    weights = (np.random.default_rng(0).standard_normal((2, WIDTH, WIDTH)) / 16).astype(np.float16)
    x = torch.randn(8, WIDTH, device="cuda").half()
    first, second = torch.from_numpy(weights).cuda().float()
    calls: dict[str, Callable[..., Any]] = {}
    for name, cut in (("one plan", False), ("program", True)):
        engine = open_engine(
            _products(weights, cut=cut), name="cut", kernels=folder / "bundle", cache_dir=folder
        )
        execution, out = engine.create_execution(), {"y": torch.empty_like(x)}
        calls[name] = lambda x, execution=execution, out=out: execution.run({"x": x}, out=out)
        torch.testing.assert_close(
            calls[name](x)["y"].float(), 2 * (x.float() @ first).relu() @ second, rtol=0.02, atol=0.02
        )
    medians = {name: statistics.median(own) for name, own in _in_turns(calls, [x] * ROUNDS).items()}
    return medians | {"added": medians["program"] - medians["one plan"]}


def _matched(found: Sequence[Any], expected: Sequence[Any]) -> int:
    """The expected detections that were found: of the same class, within two pixels and 0.02 in score."""
    (boxes, scores, labels), (their_boxes, their_scores, their_labels) = found, expected
    near = (their_boxes[:, None] - boxes).abs().amax(2) < 2
    same = (their_labels[:, None] == labels) & ((their_scores[:, None] - scores).abs() < 0.02)
    return int((near & same).any(1).sum())


def _from_file(module: Any, image: Any, path: Path, dtype: str | None) -> Callable[[Any], Any]:
    if not path.exists():
        torch.onnx.export(module, (image,), path, input_names=["image"], dynamo=True, verbose=False)
    engine = open_engine(from_onnx(path, dtype=dtype), name=path.stem, cache_dir=path.parent)
    return lambda image: tuple(engine(image=image).values())


def measure_detector(folder: Path) -> dict[str, Any]:
    import detector

    torch.backends.cudnn.allow_tf32 = False
    network = detector.make_network("cuda")
    whole, images = (
        detector.Detector(network).eval(),
        [detector.image_of(seed, "cuda") for seed in range(IMAGES)],
    )
    compiled = torch.compile(torch.autocast("cuda")(network.forward), mode="reduce-overhead")
    half: dict[str, Any] = {"dtype": "float16", "cache_dir": folder}
    calls: dict[str, Callable[[Any], Any]] = {
        "module, network alone": compile_module(network, images[0], **half),
        "module": compile_module(whole, images[0], **half),
        "frozen module, network alone": compile_module(network, images[0], frozen=True, **half),
        "frozen module": compile_module(whole, images[0], frozen=True, **half),
        "ONNX file, network alone": _from_file(network, images[0], folder / "network.onnx", "float16"),
        "ONNX file": _from_file(whole, images[0], folder / "detector.onnx", "float16"),
        "torch.compile, network alone": compiled,
        "torch.compile with torchvision's NMS": lambda image: detector.detections(*compiled(image)),
    }
    expected = [whole(image) for image in images[:CHECKED_IMAGES]]
    matched = {
        name: sum(_matched(call(image), own) for image, own in zip(images, expected, strict=False))
        / sum(len(own[0]) for own in expected)
        for name, call in calls.items()
        if "alone" not in name
    }
    assert min(matched.values()) > 0.9, matched
    candidates = sorted(int((network(image)[1].amax(1) > detector.THRESHOLD).sum()) for image in images)
    times = _in_turns(calls, images)
    with calls["module"].engine.create_execution() as execution:  # type: ignore[attr-defined]
        layers = execution.profile({"image": images[0]}).layers
    first = next(number for number, layer in enumerate(layers) if layer.kind == "kernel")
    medians = {name: statistics.median(own) for name, own in times.items()}
    return {
        "boxes over the threshold: least, median, most": [
            candidates[0],
            candidates[IMAGES // 2],
            candidates[-1],
        ],
        "share of the fp32 module's detections found": matched,
        "the module's last layers": {one.name: one.microseconds for one in layers[first - 4 :]},
        "median": medians,
        "added": {
            name: medians[name] - medians[f"{name}, network alone"]
            for name in ("module", "frozen module", "ONNX file")
        },
        "slowest over median": {name: max(own) / medians[name] for name, own in times.items()},
    }


if __name__ == "__main__":
    parts = {"cut": measure_cut, "detector": measure_detector}
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for part in sys.argv[1:] or parts:
            print(json.dumps({part: parts[part](Path(scratch))}, indent=1), flush=True)
