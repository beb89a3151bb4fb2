"""The checks that run while an engine is opened or serves: of the caller's example, and of new shapes."""

import gc

import numpy as np
import pytest
from torch_engines import Does
from torch_models import make_case, torch

from tensoracle.core import SampleCheckError
from tensoracle.runtime import Batcher, build_engine, compile_module, from_torch, load_engine

pytestmark = pytest.mark.gpu
nn = torch.nn
BATCH = {"dims": {"batch": (1, 4, 8)}}


def test_whisper_is_refused_at_the_one_batch_that_tensorrt_rtx_miscompiles(private_cache):
    module = make_case("whisper", small=False).module.cuda()
    x = torch.randn(7, 80, 3000, device="cuda")
    fast = compile_module(module, x[:2], dtype="float16", tune="as_written", **BATCH)
    with torch.no_grad():
        expected = module(x)[0]

    def is_refused(call):
        """Another release of TensorRT may get it right, but none may serve it wrong."""
        torch.testing.assert_close(call(x[:6]), expected[:6], atol=0.1, rtol=0)
        try:
            torch.testing.assert_close(call(x), expected, atol=0.1, rtol=0)
        except SampleCheckError as error:
            print("MEASURED", error)
            return "'input_features' (7, 80, 3000)" in str(error)
        return False

    refused = is_refused(lambda rows: fast(rows)[0])
    assert refused or fast.engine.entry.identity["backend"]["version"] != "1.6.1.120"
    for verdicts in private_cache.glob("engines/*.check"):
        verdicts.unlink()
    alone = load_engine(fast.engine.entry.path)
    assert is_refused(lambda rows: alone(input_features=rows)["last_hidden_state"]) == refused


def test_the_module_answers_a_new_shape_once_for_each_kind_of_kernel_and_never_again(run_python):
    code = """
        import torch
        torch.manual_seed(0)
        module = torch.nn.Linear(8, 8).eval().cuda()
        module.register_forward_pre_hook(lambda _, x: print(x[0].shape[0], file=sys.stderr))
        fast = compile_module(module, torch.randn(2, 8).cuda(), dims={"batch": (1, 4, 32)})
        for _ in range(8):
            fast(torch.randn(23, 8).cuda())
        print(fast.engine.entry.built)
    """
    runs = [run_python(code) for _ in range(2)]
    assert [(out, err.splitlines().count("23")) for out, err in runs] == [("True", 2), ("False", 0)]


def traced_otherwise(_, x):
    """It stands for an export that has taken a size for a constant: no guard shows it."""
    return x * (1 if torch.compiler.is_exporting() or len(x) != 16 else 2)


def test_a_shape_that_the_module_answers_otherwise_is_refused_in_every_way_of_running_it():
    module, x = Does(traced_otherwise), torch.randn(17, 4, device="cuda")
    fast = compile_module(module, x[:2], dims={"batch": (1, 4, 32)})
    assert torch.equal(fast(x), x)
    with pytest.raises(SampleCheckError, match=r"'x' \(16, 4\).*relative error of 0.5"):
        fast(x[:16])
    alone = load_engine(fast.engine.entry.path)
    with pytest.raises(SampleCheckError):
        alone.create_execution().set_input_shapes({"x": (16, 4)})
    with Batcher(alone) as batcher, pytest.raises(SampleCheckError):
        batcher.submit({"x": np.ones((16, 4), "f4")}).result(60)


@pytest.mark.parametrize("function", [lambda _, x: x.softmax(1), lambda _, x: x.softmax(0)])
def test_a_sound_engine_serves_every_batch_once_its_module_is_gone(function):
    fast = compile_module(Does(function), torch.randn(2, 300_000, device="cuda"), dims={"batch": (1, 4, 16)})
    gc.collect()
    for rows in (1, 2, 5, 5, 5, 5, 16):
        torch.testing.assert_close(fast(x := torch.randn(rows, 300_000, device="cuda")), function(None, x))


def test_a_hit_checks_the_present_example_and_keeps_only_the_verdict(private_cache):
    module = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)).eval().cuda()
    x = torch.randn(4, 64, device="cuda")
    path = build_engine(from_torch(module, x, dtype="float16"), name="Sequential").path
    with pytest.raises(SampleCheckError, match="on the caller's example") as caught:
        compile_module(module, 1e6 * x, dtype="float16", no_build=True)
    assert "Element" not in str(caught.value)
    with pytest.raises(SampleCheckError, match="on the caller's example"):
        load_engine(path)
    compile_module(module, x, dtype="float16", no_build=True)
    assert list(load_engine(path).outputs) == ["output"]


def test_made_up_indices_cannot_end_the_gpus_context():
    module = Does(lambda self, x: self.table(x - 1000), table=nn.Embedding(100, 4)).cuda()
    ids = torch.tensor([1000, 1099], device="cuda")
    fast = compile_module(module, ids, verify={"x": ids}, **BATCH)
    torch.testing.assert_close(fast(more := ids.repeat(3)), module(more))
