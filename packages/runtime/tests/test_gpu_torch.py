"""compile_module on a GPU, against PyTorch in fp32. `-rP` shows the errors that each test measured."""

import copy
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch_models import ARCHITECTURES, TEXT_AXES, library, make_case, torch

from tensoracle.core import ArgumentError, SampleCheckError
from tensoracle.runtime import Buckets, build_engine, compile_module, from_torch

pytestmark = pytest.mark.gpu
nn = torch.nn
BATCH = {"dims": {"batch": (1, 4, 8)}}


@pytest.fixture(autouse=True)
def checks_are_printed(caplog, request):
    caplog.set_level(logging.INFO, "tensoracle")
    yield
    errors = re.findall(
        r"relative error of (\S+) against",
        " ".join(record.getMessage() for record in caplog.get_records("call")),
    )
    print(
        f"MEASURED {request.node.name}: the check's largest error is {max(map(float, errors), default=None)}"
    )


def on_gpu(inputs, dtype=torch.float32):
    return {
        name: tensor.to("cuda", dtype if tensor.is_floating_point() else None)
        for name, tensor in inputs.items()
    }


def error_of(fast, module, inputs):
    with torch.no_grad():
        found, expected = fast(**inputs), copy.deepcopy(module).float()(**on_gpu(inputs))
    assert type(found) is type(expected)
    found, expected = (result if torch.is_tensor(result) else result[0] for result in (found, expected))
    assert (found.shape, found.device) == (expected.shape, expected.device)
    error = float((found.double() - expected).norm() / expected.norm())
    print(f"MEASURED at {tuple(found.shape)}: {error:.2e}")
    return error


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_matches_pytorch_with_a_varying_batch(name):
    case = make_case(name, small=False)
    module = case.module.cuda()
    fast = compile_module(module, on_gpu(case.make_inputs(2, 16)), dtype="float16", **case.options)
    assert all(
        error_of(fast, module, on_gpu(case.make_inputs(*sizes))) < 2e-2 for sizes in [(1, 16), (7, 40)]
    )
    assert not compile_module(
        module, on_gpu(case.make_inputs(2, 16)), dtype="float16", **case.options
    ).engine.entry.built


@pytest.mark.parametrize(
    ("name", "own", "options", "limit"),
    [
        ("llama", torch.float32, {}, 5e-3),
        ("llama", torch.bfloat16, {}, 3e-2),
        ("llama", torch.bfloat16, {"dtype": "float16"}, 1e-2),
        ("bert", torch.float16, {"accumulate": "float32"}, 5e-3),
        ("convnext", torch.float32, {"dtype": "bfloat16"}, 3e-2),
        ("swin", torch.float32, {"dtype": "float16", "accumulate": "float32", "keep_fp32": "head"}, 5e-3),
    ],
    ids=str,
)
def test_each_precision_of_module_and_engine(name, own, options, limit):
    case = make_case(name, small=True)
    module = case.module.to("cuda", own)
    fast = compile_module(module, on_gpu(case.make_inputs(2, 16), own), **options, **case.options)
    assert error_of(fast, module, on_gpu(case.make_inputs(5, 24), own)) < limit


def checkpoint(variable, name):
    """A folder that the variable names, or else the model's name on Hugging Face."""
    return os.environ.get(variable, name)


@pytest.mark.network
def test_a_real_text_checkpoint():
    hf, source = (
        library("transformers"),
        checkpoint("TEST_MINILM_FOLDER", "sentence-transformers/all-MiniLM-L6-v2"),
    )
    tokenizer, model = (
        hf.AutoTokenizer.from_pretrained(source),
        hf.AutoModel.from_pretrained(source, dtype=torch.float32).cuda(),
    )
    dims = {"batch": (1, 4, 8), "length": (1, 32, 128)}
    fast = compile_module(
        model, tokenizer("An example.", return_tensors="pt"), axes=TEXT_AXES, dims=dims, dtype="float16"
    )
    texts = [
        "The cat sat on the mat.",
        "No.",
        "Engines are cached by the content of their weights, never by a path.",
    ]
    batch = tokenizer(texts, padding=True, return_tensors="pt").to("cuda")
    # A few of the padding's positions, which nothing reads, are off by a tenth with sums in fp16.
    assert error_of(fast, model, batch) < 3e-2
    with torch.no_grad():
        found, expected = (one(**batch)[0][batch["attention_mask"].bool()] for one in (fast, model))
    assert (found - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.network
def test_a_real_text_checkpoint_may_be_padded_only_with_its_mask():
    hf, source = (
        library("transformers"),
        checkpoint("TEST_MINILM_FOLDER", "sentence-transformers/all-MiniLM-L6-v2"),
    )
    model = hf.AutoModel.from_pretrained(source, dtype=torch.float32).cuda()
    batch = hf.AutoTokenizer.from_pretrained(source)(["A cat.", "A dog.", "A cow."], return_tensors="pt").to(
        "cuda"
    )
    dims = {"batch": Buckets(1, 4), "length": Buckets(16, 64)}
    fast = compile_module(model, batch, axes=TEXT_AXES, dims=dims, dtype="float16", pad=0)
    assert error_of(fast, model, batch) < 1e-2
    with pytest.raises(ArgumentError, match="axis 1"):
        fast.engine.create_execution(pad={"*": 0, "attention_mask": 1})


@pytest.mark.network
@pytest.mark.parametrize("dtype", [None, "float16", "bfloat16"])
def test_a_real_image_checkpoint(dtype):
    folder = os.environ.get("TEST_RESNET18_FOLDER")
    model = (
        library("timm")
        .create_model(f"local-dir:{folder}" if folder else "resnet18.a1_in1k", pretrained=True)
        .eval()
        .cuda()
    )
    fast = compile_module(model, torch.randn(1, 3, 224, 224), dtype=dtype, **BATCH)
    smooth = nn.functional.interpolate(torch.randn(5, 3, 14, 14), size=224, mode="bicubic")
    assert error_of(fast, model, on_gpu({"x": smooth})) < (5e-2 if dtype == "bfloat16" else 1e-2)


def test_calls_follow_the_callers_stream_and_take_any_tensor():
    module = nn.Sequential(nn.Linear(64, 64), nn.GELU()).eval()
    fast = compile_module(module, torch.randn(2, 64), dtype="float16", **BATCH)
    x = torch.randn(64, 3, requires_grad=True).t()
    expected = module(x).detach()
    torch.testing.assert_close(fast(x), expected, atol=1e-2, rtol=0)

    def late_input(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            late, source = torch.zeros(3, 64, device="cuda"), x.detach().cuda()
            torch.cuda._sleep(50_000_000)
            return fast(late.add_(source)).cpu()

    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(late_input, range(12)):
            torch.testing.assert_close(found, expected, atol=1e-2, rtol=0)


def test_a_build_on_the_cpu_is_a_hit_on_the_gpu_and_runs_with_no_torch(run_python):
    case = make_case("vit", small=True)
    example = case.make_inputs(2, 0)
    entry = build_engine(from_torch(case.module, example, dtype="float16"), name="vit", **BATCH)
    code = """
        sys.modules["torch"] = None
        print(load_engine(name="vit")(x=np.zeros((3, 3, 32, 32), np.float32))["output"].shape)
    """
    assert run_python(code)[0] == "(3, 1000)"
    torch.set_float32_matmul_precision("high")
    try:
        fast = compile_module(
            case.module.cuda(), on_gpu(example), dtype="float16", name="vit", no_build=True, **BATCH
        )
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert fast.engine.entry.key == entry.key


def test_calls_are_padded_to_buckets_and_a_tuned_engine_is_a_hit():
    case = make_case("bert", small=True)
    module, dims = case.module.cuda(), {"batch": Buckets(4), "length": Buckets(16, 32)}
    options = {"axes": TEXT_AXES, "dims": dims, "dtype": "float16", "tune": True}
    fast = compile_module(module, on_gpu(case.make_inputs(2, 16)), pad=0, **options)
    print("MEASURED", fast.engine.entry.tuning)
    fast.warm_up()
    assert all(error_of(fast, module, on_gpu(case.make_inputs(*sizes))) < 5e-3 for sizes in [(3, 9), (4, 32)])
    assert fast.engine._threads.execution.statistics.replays >= 2
    again = compile_module(module, on_gpu(case.make_inputs(2, 16)), no_build=True, **options)
    assert again.engine.entry.tuning == fast.engine.entry.tuning
    assert all(fast.engine.entry.tuning["microseconds"].values())


def test_a_planted_overflow_is_refused_and_bfloat16_mends_it():
    module = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.LayerNorm(64)).eval().cuda()
    for layer in module[:2]:
        layer.weight.data *= 2000
    example = {"input": torch.randn(4, 64, device="cuda")}
    for _ in range(2):
        with pytest.raises(SampleCheckError, match=r"the module in fp32.*limit is 0.03.*bfloat16"):
            compile_module(module, example, dtype="float16")
    assert error_of(compile_module(module, example, dtype="bfloat16"), module, example) < 2e-2


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.encoder = (
            nn.LSTM(32, 32, batch_first=True),
            nn.TransformerEncoderLayer(32, 2, 64, batch_first=True),
        )

    def forward(self, x, gain, unused):
        y = self.encoder(self.lstm(x)[0], src_key_padding_mask=x[..., 0] > 1.5)
        return {"y": y * gain.float(), "x": x, "positive": x > 0, "best": x.argmax(-1), "wide": gain * 2}


def test_scalars_doubles_unused_inputs_and_outputs_of_every_kind():
    module = Assorted().eval().cuda()
    x, gain = torch.rand(2, 6, 32, device="cuda"), torch.tensor(2.0, dtype=torch.float64, device="cuda")
    fast = compile_module(
        module, (x, gain, gain.int()), axes={"x": {1: "length"}}, dims={"length": (1, 8, 16)}, dtype="float16"
    )
    arguments = (torch.rand(2, 11, 32, device="cuda"), gain + 1, gain.int())
    torch.testing.assert_close(fast(*arguments), module(*arguments), atol=5e-2, rtol=0)
