import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tensoracle.runtime import Range, build_engine

PRELUDE = """
import sys, numpy as np, pytest, safetensors.numpy
import tensorrt_rtx_libs  # The unpacked wheel is not beside it.
import cpp_mlp, tensoracle.core
path = sys.argv[1]
x = np.random.default_rng(1).uniform(-1, 1, (5, 64)).astype(np.float32)

def check(y, x):
    w = safetensors.numpy.load_file(path)
    hidden = np.tanh(x.astype(np.float64) @ w["0.weight"].T + w["0.bias"])
    np.testing.assert_allclose(y, hidden @ w["1.weight"].T + w["1.bias"], atol=5e-3)
"""
DECLARATION = {"name": "cpp-mlp", "graph_version": "1", "inputs": {"x": Range((1, 64), (8, 64), (256, 64))}}


@pytest.fixture(scope="module")
def site(headers, runtime_library, build_wheel):
    runtime_library("tensorrt_rtx")
    return build_wheel(Path(__file__).parents[1], headers(rtx=True)).parent / "site"


@pytest.fixture
def mlp(tmp_path):
    random = np.random.default_rng(0)
    shapes = {"0.weight": (32, 64), "0.bias": 32, "1.weight": (10, 32), "1.bias": 10}
    path = tmp_path / "mlp.safetensors"
    save_file({name: random.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}, path)
    return path


@pytest.fixture
def consume(site, mlp):
    """Runs code in a new process that has the wheel."""

    def run(code):
        search = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), mlp]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": search}
        )
        assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
        return done.stdout.split()

    return run


def test_the_wheel_carries_neither_the_core_nor_tensorrt(site):
    (module,) = site.rglob("*.so*")
    dynamic = subprocess.check_output(["readelf", "-d", module], text=True)
    assert "[libtensoracle.so.1]" in dynamic
    assert "[libtensorrt_rtx.so.1]" in dynamic
    assert "[$ORIGIN/../tensoracle/core/lib:$ORIGIN/../tensorrt_rtx_libs]" in dynamic


def test_the_wheel_builds_once_and_shares_its_entry_with_python(consume, mlp):
    build = """
        entry = cpp_mlp.build(path, 64)
        print(entry.key, entry.built)
        with pytest.raises(tensoracle.core.SignatureError, match="the network defines it as"):
            cpp_mlp.build(path, 63)
        assert "tensorrt_rtx" not in sys.modules
    """
    key, built = consume(build)
    assert (built, consume(build)) == ("True", [key, "False"])
    assert build_engine(lambda *_: None, **DECLARATION, weights=mlp, no_build=True).key == key


@pytest.mark.gpu
def test_the_wheel_runs_reopens_and_shares_a_process_with_the_python_runtime(consume):
    infer = """
        model = cpp_mlp.Model(path, 64)
        for rows in (5, 1, 5, 5, 5, 5, 5):
            check(model.infer(x[:rows]), x[:rows])
        with pytest.raises(tensoracle.core.ArgumentError, match="this engine accepts"):
            model.infer(np.zeros((257, 64), np.float32))
        print(model.entry.built)

        from tensoracle.runtime import load_engine
        with load_engine(key=model.entry.key).create_execution() as execution:
            check(execution.run({"x": x})["y"], x)
        del model
    """
    assert consume(infer) + consume(infer) == ["True", "False"]


@pytest.mark.gpu
def test_enqueue_is_captured_in_the_callers_graph(consume):
    pytest.importorskip("torch", reason="torch is not installed")
    assert (
        consume("""
        import torch
        model = cpp_mlp.Model(path, 64)
        given, result = torch.zeros(5, 64, device="cuda"), torch.zeros(5, 10, device="cuda")
        def enqueue():
            model.enqueue(given.data_ptr(), result.data_ptr(), 5, torch.cuda.current_stream().cuda_stream)
        enqueue()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            enqueue()
        for values in (x, -x):
            given.copy_(torch.from_numpy(values))
            graph.replay()
            check(result.cpu().numpy(), values)
            print("replayed")
        del graph, model
    """)
        == ["replayed"] * 2
    )
