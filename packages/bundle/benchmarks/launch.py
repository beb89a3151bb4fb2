"""Launch overhead against CuPy's RawKernel, and the fused layer norm's bandwidth against a device copy.

Needs a GPU, tensoracle-producer, CuPy and torch: `python packages/bundle/benchmarks/launch.py`.
"""

import importlib
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensoracle.bundle import Kernel, load_bundle
from tensoracle.core import describe_gpu
from tensoracle.producer import KernelSpec, compile_bundle
from tensoracle.producer.project import read_project

cupy: Any = importlib.import_module("cupy")
torch: Any = importlib.import_module("torch")

LAYER_NORM = Path(__file__).parents[3] / "examples/cubin_plugin/kernels/kernels.toml"
AXPY = """extern "C" __global__ void axpy(float* y, const float* x, float a, int n) {
  if (threadIdx.x < n) y[threadIdx.x] += a * x[threadIdx.x];
}"""


def host_time(launch: Callable[[], object]) -> float:
    """Seconds a call, over fewer launches than the GPU's queue holds, so that none waits for the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(200):
        launch()
    return (time.perf_counter() - start) / 200


def device_time(launch: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    launch()
    start.record()
    for _ in range(10):
        launch()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / 10


def medians(
    measure: Callable[[Callable[[], object]], float], cases: dict[str, Callable[[], object]], rounds: int
) -> dict[str, float]:
    samples = [{name: measure(case) for name, case in cases.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in cases}


def launch_overhead(axpy: Kernel) -> None:
    raw = cupy.RawKernel(AXPY, "axpy")
    y, x = cupy.zeros(32, "float32"), cupy.zeros(32, "float32")
    torch_y, torch_x = torch.zeros(32, device="cuda"), torch.zeros(32, device="cuda")
    y_address, x_address, a, n = y.data.ptr, x.data.ptr, np.float32(2), np.int32(32)
    cases: dict[str, Callable[[], object]] = {
        "CuPy `RawKernel`, CuPy arrays": lambda: raw((1,), (32,), (y, x, a, n)),
        "tensoracle, CuPy arrays": lambda: axpy.launch(y, x, 2.0, 32, grid=1, block=32),
        "tensoracle, torch tensors": lambda: axpy.launch(torch_y, torch_x, 2.0, 32, grid=1, block=32),
        "tensoracle, raw addresses": lambda: axpy.launch(y_address, x_address, 2.0, 32, grid=1, block=32),
    }
    times = medians(host_time, cases, 201)
    baseline = next(iter(times.values()))
    print(
        "| Launch of a kernel with four arguments | Host time | Ratio to CuPy (target <= 1) |\n|---|---|---|"
    )
    for name, seconds in times.items():
        print(f"| {name} | {seconds * 1e6:.2f} us | {seconds / baseline:.2f} |")


def torch_layer_norm(x: Any, residual: Any, gamma: Any, beta: Any) -> Any:
    return torch.nn.functional.layer_norm(x + residual, gamma.shape, gamma, beta)


def bandwidth(fused: Kernel) -> None:
    print(
        "\n| Rows x columns, fp16 | Device copy | Fused kernel | Ratio (target >= 0.8) | Speed-up over torch |"
    )
    print("|---|---|---|---|---|")
    for rows, columns in ((262144, 768), (262144, 1024), (65536, 4096), (32768, 8192)):
        out, x, residual = (torch.randn(rows, columns, device="cuda", dtype=torch.half) for _ in range(3))
        gamma, beta = (torch.randn(columns, device="cuda", dtype=torch.half) for _ in range(2))
        inputs = (x, residual, gamma, beta)
        block = min(1024, 32 * -(-columns // 1024))
        cases: dict[str, Callable[[], object]] = {
            "copy": partial(out.copy_, x),
            "fused": partial(fused.launch, out, *inputs, columns, 1e-5, grid=rows, block=block),
            "torch": partial(torch_layer_norm, *inputs),
        }
        times = medians(device_time, cases, 9)
        torch.testing.assert_close(out, torch_layer_norm(*inputs), atol=5e-2, rtol=1e-2)
        # A copy reads one array and writes one. The kernel reads two and writes one.
        copy, kernel = 2 * x.nbytes / times["copy"] / 1e9, 3 * x.nbytes / times["fused"] / 1e9
        print(
            f"| {rows} x {columns} | {copy:.0f} GB/s | {kernel:.0f} GB/s | {kernel / copy:.2f} "
            f"| {times['torch'] / times['fused']:.2f} |"
        )


def main() -> None:
    gpu = describe_gpu()["kind"]
    print(f"{gpu['name']}, CuPy {cupy.__version__}, torch {torch.__version__}\n")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "axpy.cu")
        source.write_text(AXPY)
        axpy = KernelSpec("axpy", source, {"y": "*fp32", "x": "*fp32", "a": "fp32", "n": "i32"})
        compile_bundle([axpy, *read_project(LAYER_NORM).specs], folder, [gpu["compute_capability"]])
        bundle = load_bundle(folder)
    launch_overhead(bundle["axpy"])
    bandwidth(bundle["residual_layer_norm"])


if __name__ == "__main__":
    main()
