import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from onnx_models import helper, onnx, save, scaling, scattered, tensoracle, value
from small_graphs import random_rows

from tensoracle.core import Weights, describe_gpu
from tensoracle.core.gpu import DeviceScope
from tensoracle.runtime import active_backend, from_onnx, open_engine
from tensoracle.runtime.arrays.on_device import to_device

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def built():
    model = scaling(Path("scale.onnx"), rows="rows")
    return tensoracle("build", model, "--shapes", "x:1x64/4x64/256x64", "-o", "copy.engine", "--json").json


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_resnet_matches_torch_through_build_run_and_compare(torch):
    timm = pytest.importorskip("timm", reason="timm is not installed")
    torch.manual_seed(0)
    # By default each block's last scale starts at zero, which would leave most convolutions unchecked.
    model = timm.create_model("resnet18", pretrained=False, zero_init_last=False).eval()
    images = torch.randn(2, 3, 224, 224)
    names = {"input_names": ["images"], "output_names": ["logits"]}
    torch.onnx.export(
        model, (images,), "resnet.onnx", **names, dynamic_axes={"images": {0: "n"}}, dynamo=False
    )
    np.savez("inputs.npz", images=images.numpy())
    with torch.no_grad():
        logits = model(images).numpy()
    np.savez("torch.npz", logits=logits)
    np.savez("swapped.npz", logits=logits[::-1])

    shapes = [
        "--minShapes=images:1x3x224x224",
        "--optShapes=images:2x3x224x224",
        "--maxShapes=images:4x3x224x224",
    ]
    assert tensoracle("build", "resnet.onnx", *shapes, "--json").json["built"]
    result = tensoracle("run", "resnet", "inputs.npz", "-o", "out.safetensors", "--json").json
    assert result["outputs"] == {"logits": {"dtype": "float32", "shape": [2, 1000]}}
    # TensorRT-RTX computes in TF32.
    same, swapped = (
        tensoracle("compare", "out.safetensors", name, "--max-relative-l2", 3e-3)
        for name in ("torch.npz", "swapped.npz")
    )
    print(same.out, swapped.out)
    assert (same.status, swapped.status) == (0, 1)


def test_external_data_from_every_place_reaches_the_engine(tmp_path):
    x = random_rows(2)
    with (
        open_engine(from_onnx(scattered(tmp_path)), name="m") as engine,
        engine.create_execution() as execution,
    ):
        np.testing.assert_allclose(execution.run({"x": x})["y"], x * 2 + 15, rtol=1e-6)


def test_run_takes_a_file_a_name_or_a_key(built):
    np.save("x.npy", random_rows(3))
    for index, engine in enumerate(["copy.engine", "scale", built["key"][:12]]):
        assert tensoracle("run", engine, "x.npy", "-o", f"{index}.npz", "--json").json["key"] == built["key"]
        np.testing.assert_array_equal(np.load(f"{index}.npz")["y"], 2 * random_rows(3))
    np.save("x.npy", random_rows(257))
    refused = tensoracle("run", "scale", "x.npy", "-o", "no.npz")
    assert (refused.status, Path("no.npz").exists()) == (1, False)
    assert "(257, 64)" in refused.err


def test_bfloat16_goes_through_run_to_compare():
    ends = [[value(name, dtype=onnx.TensorProto.BFLOAT16)] for name in "xy"]
    save(Path("double.onnx"), [helper.make_node("Add", ["x", "x"], ["y"])], [], *ends)
    x = random_rows(2).astype(ml_dtypes.bfloat16)
    np.savez("x.npz", x=x)
    np.savez("expected.npz", y=2 * x.astype(np.float32))
    assert tensoracle("build", "double.onnx", "--json").json["built"]
    for output in ("y.safetensors", "y.npz"):
        assert tensoracle("run", "double", "x.npz", "-o", output, "--json").json["output"] == output
        compared = tensoracle("compare", output, "expected.npz", "--atol", 0, "--rtol", 0)
        assert compared.status == 0, compared
    assert Weights("y.safetensors")["y"].dtype == ml_dtypes.bfloat16
    assert (
        tensoracle("bench", "double", "--no-transfers", "--iterations", 5, "--warmup", 0, "--json").json[
            "calls"
        ]
        == 5
    )


@pytest.mark.parametrize("flags", ["", "--no-transfers", "--no-cuda-graphs"])
def test_bench_measures_what_it_says(built, flags):
    result = tensoracle(
        "bench", "scale", *f"--shapes x:8x64 --iterations 50 --warmup 0 --json {flags}".split()
    ).json
    latency = result["latency_ms"]
    assert 0 < latency["min"] <= latency["p50"] <= latency["p99"] <= latency["max"]
    assert (result["calls"], result["batch"], result["made_up"]) == (50, 8, ["x"])
    assert result["items_per_second"] == pytest.approx(8000 / latency["mean"])
    assert result["cuda_graph_replays"] == (0 if flags == "--no-cuda-graphs" else 50)
    assert ("copying the inputs" in result["includes"]) == result["transfers"] == (flags != "--no-transfers")


def test_bench_needs_no_torch_and_refuses_a_shape_out_of_range(built):
    code = "import sys; sys.modules.update(torch=None, cupy=None); import tensoracle.runtime.__main__"
    command = [sys.executable, "-c", code, "bench", "scale", "--duration", "0.1"]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert all(
        words in done.stdout for words in ("x  float32 (4, 64) (made up)", "p99", "calls/s", "not included")
    )
    refused = tensoracle("bench", "scale", "--shapes", "x:9999999999x64")
    assert refused.status == 1
    assert "(256, 64)" in refused.err


def test_the_engine_reads_the_copies_that_bench_puts_on_the_gpu(affine_engine):
    x, y = random_rows(3), np.zeros((3, 64), np.float32)
    with (
        DeviceScope(affine_engine.device),
        affine_engine.create_execution() as execution,
    ):
        execution.run({"x": to_device(x, affine_engine.device)}, out={"y": y})
    np.testing.assert_allclose(y, 2 * x + 1, atol=1e-6)


def test_doctor_describes_this_gpu():
    result = tensoracle("doctor", "--json")
    print(result.out)
    report, gpu, backend = json.loads(result.out), describe_gpu(0), active_backend()
    assert (report["driver"]["cuda"], report["driver"]["gpus"][0]) == (gpu["driver"], gpu["kind"])
    codes = {finding["code"] for finding in report["findings"]}
    assert not codes & {"no_gpu", "old_driver", "no_backend"}
    if backend.is_rtx and gpu["kind"]["compute_capability"] == 90:
        assert "unsupported_gpu" in codes


@pytest.mark.parametrize("dtype", ["float16", "int64", "uint8", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_torch_reads_a_copy_on_the_gpu_as_its_source(dtype, shape, torch):
    source = np.asarray(np.random.default_rng(0).integers(0, 3, shape)).astype(dtype)
    copy = torch.from_dlpack(to_device(source, 0))
    assert copy.is_cuda
    np.testing.assert_array_equal(copy.cpu().numpy(), source, strict=True)
