"""compile_module from end to end with no GPU. TensorRT builds each engine, and onnxruntime runs its model."""

import collections
import copy
import dataclasses
import logging
import shutil

import pytest
from onnx_models import relative_error, stored
from torch_engines import Does, onnxruntime_for_a_gpu  # noqa: F401
from torch_models import ARCHITECTURES, library, make_case, torch

import tensoracle
from tensoracle.core import ArgumentError, BuildError, SignatureError
from tensoracle.runtime import build_engine, compile_module, from_onnx, from_torch

nn, F = torch.nn, torch.nn.functional
library("onnxscript")
pytestmark = pytest.mark.usefixtures("onnxruntime_for_a_gpu")
BATCH = {"dims": {"batch": (1, 2, 4)}}
LENGTH = {"axes": {"x": {1: "length"}}, "dims": {"length": (1, 8, 64)}}
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Result:
    total: object
    note: str


def first(result):
    return (result if torch.is_tensor(result) else result[0]).detach().float()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_real_architecture_builds_in_fp16_matches_at_another_shape_and_is_then_a_hit(name):
    case = make_case(name, small=True)
    fast = compile_module(case.module, case.make_inputs(2, 16), dtype="float16", **case.options)
    inputs = case.make_inputs(3, 9)
    found, expected = fast(**inputs), case.module(**inputs)
    assert type(found) is type(expected)
    assert 1e-6 < relative_error(first(found), first(expected)) < 1e-2
    again = compile_module(
        make_case(name, small=True).module, inputs, dtype="float16", no_build=True, **case.options
    )
    assert torch.equal(first(again(**inputs)), first(found))


@pytest.mark.network
def test_a_checkpoint_in_another_folder_is_a_hit_and_takes_a_tokenizers_result(tmp_path):
    hf = library("transformers")
    tokenizer = hf.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    config = hf.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    hf.BertForSequenceClassification(config).save_pretrained(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    options = {"axes": {"*": ["batch", "length"]}, "dims": {"batch": (1, 2, 4), "length": (1, 8, 32)}}
    for folder, built in (("a", True), ("b", False)):
        model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / folder)
        fast = tensoracle.compile_module(model, tokenizer("One text.", return_tensors="pt"), **options)
        assert fast.engine.entry.built == built
    batch = tokenizer(["A longer text than that.", "Short."], padding=True, return_tensors="pt")
    found = fast(**batch)
    assert (list(found), found.loss, found["logits"] is found.logits) == (["logits"], None, True)
    assert relative_error(found.logits, first(model(**batch))) < 1e-5


class Many(nn.Module):
    def forward(self, x, pair, *rest, scale=1.0, mask=None, mode="sum", **named):
        total = x * scale + pair["a"][0] - pair["a"][1] + rest[0] + named["extra"]
        x += 1
        return {
            "x": x,
            "parts": [Pair(total.min(), total.max()), None, 7],
            "result": Result(total, mode),
            "same": total,
        }


def test_arguments_and_results_of_any_structure():
    x, module = torch.randn(2, 3), Many().eval()
    before = x.clone()
    fast = compile_module(module, (x, {"a": (x, x)}, x), {"scale": 2.0, "mask": None, "extra": x}, **BATCH)
    assert torch.equal(x, before)
    assert [value.name for value in fast.engine.session.get_inputs()] == [
        "x",
        "pair.a.0",
        "pair.a.1",
        "rest.0",
        "extra",
    ]
    a, (b, c, d, e) = torch.randn(3, 3).t(), torch.randn(4, 3, 3, requires_grad=True).transpose(1, 2)
    total, increased = (2 * a + b - c + d + e).detach(), a + 1
    found = fast(a, {"a": [b, c]}, d, extra=e, scale=2.0, mode="sum")
    assert list(found) == ["x", "parts", "result", "same"]
    assert (type(found["parts"][0]), found["parts"][1:], found["result"].note) == (Pair, [None, 7], "sum")
    for one, other in [
        (found["x"], increased),
        (a, increased),
        (found["parts"][0].high, total.max()),
        (found["result"].total, total),
        (found["same"], total),
    ]:
        torch.testing.assert_close(one, other)

    for args, kwargs, words in [
        ((a, {"a": (b, c)}, d), {"extra": e, "scale": 3.0}, "'scale' is 3.0, but in the example it was 2.0"),
        ((a, {"a": (b, c)}, d), {"extra": e}, "'scale' is absent"),
        (
            (a, {"a": (b, c)}, d),
            {"extra": e, "scale": 2.0, "mode": "max"},
            "'mode' is 'max', but in the example it was 'sum'",
        ),
        (
            (a, {"a": (b, c)}, d),
            {"extra": e, "scale": 2.0, "mask": a},
            "'mask' is a tensor, but in the example it was None",
        ),
        ((a, {"a": (b, 0)}, d), {"extra": e, "scale": 2.0}, "'pair.a.1' is 0"),
        (
            (a, {"a": (b, c)}, d, d),
            {"extra": e, "scale": 2.0},
            "'rest.1' is a tensor, but in the example it was absent",
        ),
        ((a, {"a": (b, c)}, d), {"extra": e, "scale": 2.0, "other": True}, "'other' is True"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            fast(*args, **kwargs)


def test_the_module_is_not_changed():
    def cached(self, x):
        self.cache = self.norm(x)
        return self.cache

    module = Does(cached, norm=nn.BatchNorm1d(3), drop=nn.Dropout()).train()
    state = {name: (tensor, tensor.clone()) for name, tensor in module.state_dict(keep_vars=True).items()}
    x = torch.randn(2, 3)
    fast = compile_module(module, x, dtype="float16")
    assert (module.training, module.norm.training, hasattr(module, "cache")) == (True, True, False)
    for name, tensor in module.state_dict(keep_vars=True).items():
        assert tensor is state[name][0]
        assert torch.equal(tensor, state[name][1])
    assert relative_error(fast(x), first(module.eval()(x))) < 1e-3


def test_a_half_module_is_checked_against_itself_in_fp32():
    module, x = nn.Linear(16, 16).eval().bfloat16(), torch.randn(2, 16).bfloat16()
    entry = build_engine(from_torch(module, x, dtype="float16"), name="m")
    ((record, tensors),) = stored(entry)
    assert (record["tensors"]["input"]["dtype"], module.weight.dtype) == ("bfloat16", torch.bfloat16)
    made_up = torch.tensor(tensors["input"].astype("f4")).reshape(2, 16)
    expected = F.linear(made_up, module.weight.float(), module.bias.float())
    assert relative_error(tensors["output"], first(expected).ravel()) < 1e-6
    assert not build_engine(from_torch(module, x, dtype="float16"), name="m").built


def test_an_example_outside_the_sizes_or_of_size_1_or_of_zeros_will_do():
    module = Does(lambda self, x: x.cumsum(1) * x.shape[1])
    fast = compile_module(module, torch.zeros(32, 1), verify={"x": torch.ones(32, 7)}, **LENGTH)
    torch.testing.assert_close(fast(x := torch.randn(32, 11)), module(x))
    assert [record["tensors"]["x"]["shape"][1] for record, _ in stored(fast.engine.entry)] == [
        1,
        7,
        2,
        22,
        64,
    ]
    assert stored(fast.engine.entry)[0][1]["x"].any()
    fixed = compile_module(module, torch.randn(2, 3), dims={"batch": 8})
    assert fixed.engine.session.get_inputs()[0].shape == [8, 3]


def test_recurrence_and_attention_of_any_rank_take_a_varying_length():
    def both(self, x):
        wide = x.unflatten(2, (2, 2, 4)).permute(0, 2, 3, 1, 4)
        return self.lstm(F.scaled_dot_product_attention(x, x + 1, x))[0], F.scaled_dot_product_attention(
            wide, wide, wide, x[0, :, 0][None] > -9
        )

    module = Does(both, lstm=nn.LSTM(16, 4, batch_first=True))
    fast = compile_module(module, torch.randn(2, 5, 16), **LENGTH)
    torch.testing.assert_close(fast(x := torch.randn(2, 9, 16)), module(x))


def test_a_decoder_takes_and_returns_its_cache():
    module = make_case("llama", small=True).module
    # transformers has renamed it.
    keyword = next(name for name in module(torch.ones(1, 1, dtype=torch.int64)) if name != "logits")

    def step(batch, past):
        with torch.no_grad():
            cache = module(torch.randint(100, (batch, past)))[keyword]
        return {
            "input_ids": torch.randint(100, (batch, 1)),
            "attention_mask": torch.ones(batch, past + 1, dtype=torch.int64),
            keyword: cache,
        }

    axes = {
        "input_ids": ["batch"],
        "attention_mask": ["batch", "past + 1"],
        f"{keyword}.*": {0: "batch", 2: "past"},
    }
    fast = compile_module(module, step(2, 5), axes=axes, dims={"batch": (1, 2, 4), "past": (1, 8, 63)})
    for record, _ in stored(fast.engine.entry):
        shapes = {name: own["shape"] for name, own in record["tensors"].items()}
        assert shapes["attention_mask"][1] == shapes[f"{keyword}.layers.0.keys"][2] + 1
    inputs = step(3, 9)
    expected, found = module(**copy.deepcopy(inputs)), fast(**inputs)
    assert torch.equal(inputs[keyword].layers[0].keys, found[keyword].layers[0].keys)
    assert (type(found[keyword]), found[keyword].get_seq_length()) == (type(expected[keyword]), 10)
    assert relative_error(found.logits, first(expected)) < 1e-5


@pytest.mark.parametrize(("keep_fp32", "fused"), [((), True), ("inner", False)])
def test_attention_with_an_additive_mask_is_fused_unless_it_stays_in_fp32(keep_fp32, fused):
    def attend(_, x):
        mask = torch.where(x[:, :1] @ x[:, :1].mT > 0, 0.0, torch.finfo(torch.float32).min)
        return F.scaled_dot_product_attention(x, x + 1, x * 2, mask)

    module = Does(lambda self, x: self.inner(x), inner=Does(attend))
    fast = compile_module(
        module, x := torch.randn(2, 2, 32, 16), dtype="float16", keep_fp32=keep_fp32, **BATCH
    )
    assert relative_error(fast(x), module(x)) < 5e-3
    assert (b"_gemm_mha" in fast.engine.entry.path.read_bytes()) == fused


@pytest.mark.parametrize("mask_type", [torch.bool, torch.float32])
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_query_that_sees_no_key_gets_zeros(dtype, mask_type):
    def attend(_, x):
        mask = x[:, :1, :, :1] > 0
        mask = mask if mask_type == torch.bool else torch.where(mask, 0.0, -torch.inf)
        return F.scaled_dot_product_attention(x, x + 1, x * 2, mask.expand(-1, -1, -1, 8))

    module, x = Does(attend), torch.randn(2, 2, 8, 16)
    assert relative_error(compile_module(module, x, dtype=dtype)(x), module(x)) < 5e-3


def test_a_wholly_padded_row_of_torchs_own_attention_layer_gets_no_nan():
    def attend(self, x):
        return self.layer(x, x, x, key_padding_mask=x[..., 0] > 0, need_weights=False)[0]

    module, x = Does(attend, layer=nn.MultiheadAttention(8, 2, batch_first=True)), torch.randn(2, 4, 8)
    x[0, :, 0], x[1, :, 0] = 1, -1
    assert relative_error(compile_module(module, x)(x), first(module(x))) < 1e-5


def test_a_recurrent_layers_weights_may_share_a_buffer():
    """As they do on a GPU."""
    module, x = (
        Does(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(8, 8, batch_first=True)),
        torch.randn(2, 5, 8),
    )
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(module.parameters()), module.parameters())
    assert relative_error(compile_module(module, x, **LENGTH)(x[:, :3]), first(module(x[:, :3]))) < 1e-5


def test_keep_fp32_takes_a_submodules_path(tmp_path):
    module = nn.Sequential(
        collections.OrderedDict(body=nn.Linear(32, 32), head=nn.Sequential(nn.Linear(32, 24)))
    ).eval()
    compile_module(module, torch.randn(2, 32), dtype="float16", keep_fp32=["head"])
    weights = library("onnx").load(tmp_path / "parsed/model.onnx").graph.initializer
    assert {tuple(tensor.dims): tensor.data_type for tensor in weights} == {
        (32, 32): 10,
        (32,): 10,
        (24, 32): 1,
        (24,): 1,
    }


class Faulty(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        if self.fault == "values" and x.sum() > 0:
            return x
        if self.fault == "onnx":
            return torch.linalg.qr(x)[0]
        return torch.linalg.det(x)


@pytest.mark.parametrize(
    ("fault", "words", "code"),
    [
        ("values", "torch.where or torch.cond", "x.sum"),
        ("onnx", "aten.linalg_qr", "linalg.qr"),
        ("tensorrt", "no Det", "linalg.det"),
    ],
)
def test_an_operator_at_fault_is_named_with_its_module_and_line_and_the_way_out(
    fault, words, code, private_cache
):
    with pytest.raises(
        BuildError, match=rf"the module 'blocks.1', at \S+test_torch_calls.py:\d+ \(`[^`]*{code}"
    ) as caught:
        compile_module(
            Does(lambda self, x: self.blocks(x), blocks=nn.Sequential(nn.ReLU(), Faulty(fault))),
            torch.rand(3, 3),
        )
    assert words in str(caught.value)
    assert "the submodules around it" in str(caught.value)
    assert not list(private_cache.glob("engines/*"))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda _, x: x.view(2, 3) * 2, r"(?s)fixes 'batch' at 2.*torch's view"),
        (
            lambda _, x: (x * 2, x.shape[0] ** 2),
            r"result.1 is a number that follows .* and \d+ for other inputs",
        ),
        (lambda _, x: None, "returns no tensor"),
    ],
)
def test_what_an_engine_cannot_do_is_refused(function, words):
    with pytest.raises(BuildError, match=words):
        compile_module(Does(function), torch.randn(2, 3), **BATCH)


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        ((), {}, "cannot be called with the example: missing"),
        ((3,), {}, "has no tensor"),
        (torch.ones(2).numpy(), {}, "torch.from_numpy"),
        (torch.ones(2, dtype=torch.int16), {}, "'x' is int16"),
        (torch.ones(2), {"axes": {"y": {0: "n"}}}, "axes names 'y', but the example's tensors are 'x'"),
        (torch.ones(2), {"axes": {"x": {1: "n"}}}, "the axis 1 of 'x'"),
        (torch.ones(2, 3), {"axes": {"x": ["n", "n"]}}, "both are 'n'"),
        (torch.ones(2), {"dims": {"length": 3}}, "with no axes only 'batch' varies"),
        (torch.ones(2, 3), {"axes": {"x": ["a", "b"]}}, r"dims=\{'a': \(min, opt, max\), 'b'"),
        (([torch.ones(2), torch.ones(3)],), BATCH, "say with axes= which inputs have a batch"),
        (torch.ones(2), {"verify": False}, "always checked"),
        (torch.ones(2), {"verify": {"x": None}}, r"the model takes \(2\)"),
        (torch.arange(2), {"verify": {"x": torch.full((2,), 1.5).bfloat16()}}, "int64 cannot represent"),
        (torch.ones(2), {"weights": "w.safetensors"}, "has its own weights"),
    ],
)
def test_a_wrong_example_or_option_is_named(args, options, words):
    with pytest.raises((ArgumentError, SignatureError), match=words):
        compile_module(Does(lambda _, x: x), args, **options)


def test_a_module_in_the_wrong_place_is_told_what_to_call():
    with pytest.raises(ArgumentError, match=r"compile_module\(module, example\)"):
        build_engine(nn.ReLU())
    with pytest.raises(ArgumentError, match="call from_torch"):
        from_onnx(nn.ReLU())
    with pytest.raises(ArgumentError, match=r"not a torch\.nn\.Module"):
        from_torch("model.onnx", torch.ones(2))
    with pytest.raises(ArgumentError, match="'weight' has no values yet"):
        compile_module(nn.Linear(2, 2, device="meta").eval(), torch.ones(2))


def test_an_onnx_program_is_a_hit_wherever_its_code_stands(tmp_path):
    source = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        return x.relu()\n"
    built = []
    for comment in ("", "# A comment.\n"):
        (path := tmp_path / f"net{len(comment)}.py").write_text(comment + source)
        exec(compile(comment + source, path, "exec"), names := {"__name__": "net"})
        program = torch.onnx.export(names["Net"]().eval(), (torch.ones(2),), dynamo=True, verbose=False)
        built.append(build_engine(from_onnx(program, dtype="float16"), name="m").built)
        assert program.model.graph.node(0).metadata_props
    assert built == [True, False]


def test_an_export_shows_its_progress(caplog):
    caplog.set_level(logging.INFO, "tensoracle")
    compile_module(nn.ReLU().eval(), torch.ones(2))
    assert [text for text in caplog.messages if text.startswith("exporting")][2:4] == [
        "exporting ReLU: tracing it",
        "exporting ReLU: translating it to ONNX",
    ]
