"""compile_pipeline: recording, choosing, falling back and undoing."""

import copy
import inspect
import io
import logging
import types

import pytest
from torch_engines import Does, close, device, exports, onnxruntime_for_a_gpu, timings  # noqa: F401
from torch_models import library, torch

from tensoracle import compile_pipeline
from tensoracle.cache import Cache
from tensoracle.core import ArgumentError, BuildError, LoadError, NoGpuError, StateError
from tensoracle.runtime.pytorch.pipeline import compiled_pipeline, known_engines
from tensoracle.runtime.pytorch.serving import ServingEngine
from tensoracle.runtime.resolving import loading

nn = torch.nn
library("onnxscript")
pytestmark = pytest.mark.usefixtures("timings")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Block(nn.Module):
    def __init__(self, layer_idx=0):
        super().__init__()
        self.layer_idx, self.linear, self.dropout = layer_idx, nn.Linear(16, 16), nn.Dropout(0.5)

    def forward(self, x, scale=1.0):
        return x + self.dropout(self.linear(x).tanh()) * scale


class Filtering(nn.Module):
    """It cannot be exported whole."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(number) for number in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x if x.sum().item() > 1e9 else x * 2


def rows(count, place):
    return torch.randn(count, 16, device=place)


def served(compiled):
    return {one.path: (len(one.engines), one.engine_calls, one.pytorch_calls) for one in compiled.modules}


def test_what_the_engine_cannot_serve_goes_to_pytorch_until_update(device, caplog):
    pipe = types.SimpleNamespace(parts={"block": Block().eval().to(device)})
    block, x = pipe.parts["block"], rows(2, device)
    attributes, signature = set(vars(block)), inspect.signature(block.forward)
    compiled = compile_pipeline(pipe, lambda pipe: pipe.parts["block"](x))

    def is_served(x, **keywords):
        before = compiled.modules[0].engine_calls
        torch.manual_seed(0)
        found = block(x, **keywords)
        torch.manual_seed(0)
        assert close(found, Block.forward(block, x, **keywords))
        return compiled.modules[0].engine_calls > before

    assert all([is_served(x), is_served(rows(4, device)), is_served(x, scale=1.0)])
    assert inspect.signature(block.forward) == signature
    large = rows(500, device)
    assert not any([is_served(large), is_served(large[:400]), is_served(x, scale=0.125)])
    with torch.enable_grad():
        assert block(x).grad_fn is not None
    block.dropout.train()
    assert not is_served(x)
    block.eval()
    seen = []
    with block.linear.register_forward_hook(lambda *call: seen.append(1)):
        assert not is_served(x)
    assert len(seen) == 2
    with block.register_forward_hook(lambda *call: seen.append(1)):
        assert is_served(x)
    assert len(seen) == 3
    block.dropout = nn.Dropout(0.5)
    assert not is_served(x)
    block.dropout.eval()
    block.linear.train()
    assert is_served(x)
    block.linear.weight.neg_()
    assert not any([is_served(x), is_served(x)])

    logged = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    causes = [
        "(500, 16)",
        "'scale'",
        "gradients",
        "training mode",
        "'linear' has a hook",
        "'linear.weight' has other",
    ]
    assert all(cause in line for cause, line in zip(causes, logged, strict=True))
    assert "0.125" not in str(compiled) + "".join(logged)
    assert "parts.block: PyTorch answered 2 calls, since the shapes" in str(compiled)

    compiled.update()
    assert all([is_served(x), is_served(large), is_served(x, scale=0.125)])
    torch.save(block, saved := io.BytesIO())
    for other in (copy.deepcopy(block), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        other.linear.bias.add_(1)
        assert other.forward.__self__ is other
        assert not close(other(x), block(x))
    compiled.undo()
    assert set(vars(block)) == attributes
    assert not is_served(x)
    with pytest.raises(StateError, match="undone"):
        compiled.update()


def test_children_share_a_plan_and_another_process_decides_nothing(device, exports, timings, tmp_path):
    model, x = Filtering().eval().to(device), rows(2, device)
    expected, state = model(x), list(model.state_dict())
    with compile_pipeline(model, lambda model: model(x), remote=tmp_path / "remote", push=True) as compiled:
        assert close(model(x), expected)
        assert list(model.state_dict()) == state
        assert served(compiled) == {
            "Filtering": (0, 0, 1),
            **{f"blocks.{own}": (1, 1, 0) for own in range(3)},
        }
        assert len({one.engines[0].entry.key for one in compiled.modules[1:]}) == 1
        assert exports.count("Block") == 1
        table = str(compiled).splitlines()
        assert "it cannot be exported (test_torch_pipelines.py:" in table[1]
        assert table[2].split()[:5] == ["blocks.*", "(3)", "engine", "2.0x", "3"]
    Cache().export_archive(tmp_path / "all.toa", "Filtering")
    Cache(tmp_path / "imported").import_archive(tmp_path / "all.toa")
    exports.clear()
    timings.count = 0
    elsewhere = [
        {"cache_dir": tmp_path / "imported"},
        {"cache_dir": tmp_path / "new", "remote": tmp_path / "remote"},
    ]
    for options in ({}, *elsewhere):
        other = Filtering().eval().to(device)
        expected = other(x)
        with compile_pipeline(other, lambda model: model(x[:1]), no_build=True, **options) as again:
            assert close(other(x), expected)
            assert str(again).splitlines() == table
    assert (exports, timings.count) == ([], 0)


def test_a_later_process_loads_ahead_the_entries_that_it_needed(device, monkeypatch):
    model, x = Block().eval().to(device), rows(2, device)
    guesses, expect = [], known_engines.ExpectedEngines
    monkeypatch.setattr(
        known_engines,
        "ExpectedEngines",
        lambda keys, *others: guesses.append(list(keys)) or expect(keys, *others),
    )

    def key_after_compiling():
        answers = []
        with compile_pipeline(model, lambda model: answers.append(model(x))) as compiled:
            assert all(close(answer, Block.forward(model, x)) for answer in (*answers, model(x)))
            return compiled.modules[0].engines[0].entry.key

    first, again = key_after_compiling(), key_after_compiling()
    model.linear.weight.neg_()
    second = key_after_compiling()
    model.linear.weight.neg_()
    assert first == again == key_after_compiling() == key_after_compiling() != second
    assert guesses == [[], [first], [first], [second], []]


def test_known_engines_answer_the_run_itself_unless_the_module_has_changed(device, exports, monkeypatch):
    model, x = nn.Sequential(Block(), Block()).eval().to(device), rows(2, device)
    # As a SentenceTransformer's model card does.
    model.card = types.SimpleNamespace(model=model)
    compile_pipeline(model, lambda model: model(x)).undo()
    engine_runs, answers, run_engine = [], [], ServingEngine.run
    monkeypatch.setattr(ServingEngine, "run", lambda *given: engine_runs.append(1) or run_engine(*given))

    def run(model):
        answers.append((model(x), len(engine_runs)))

    expected = model(x)
    with compile_pipeline(model, run) as compiled:
        assert close(model(x), expected)
        assert served(compiled) == {"Sequential": (1, 1, 0)}
        assert model.forward.engines[0].engine.watch.examinations == 0
    assert close(answers[0][0], expected)
    assert (answers[0][1], exports) == (1, ["Sequential"])

    for weight in model.parameters():
        weight.mul_(2)
    with compile_pipeline(model, lambda model: model(x), no_build=True) as missed:
        assert "forbidden: model.weights.0.linear" in missed.modules[0].reason
    engine_runs.clear()
    expected = model(x)
    with compile_pipeline(model, run):
        assert close(model(x), expected)
    assert torch.equal(answers[1][0], expected)
    assert (answers[1][1], exports) == (0, ["Sequential"] * 2)


def test_a_slower_module_or_one_with_a_hook_gives_way_to_its_children(device, timings):
    model, x = nn.Sequential(Block(), nn.Softmax(-1)).eval().to(device), rows(2, device)
    with compile_pipeline(model, lambda model: model(x)) as compiled:
        assert served(compiled) == {"Sequential": (1, 0, 0)}
        seen = []
        model[1].register_forward_hook(lambda *call: seen.append(call[2]))
        compiled.update()
        result = model(x)
        assert seen[-1] is result
        assert served(compiled) == {"Sequential": (0, 0, 1), "0": (1, 1, 0)}
    model[1]._forward_hooks.clear()
    timings.gain = lambda calls: 2.0 if calls.path else 0.5
    with compile_pipeline(model, lambda model: model(x), optimization_level=2) as compiled:
        assert [(one.reason[:10], one.gain) for one in compiled.modules] == [
            ("its engine", 0.5),
            ("batch 1 to", 2),
        ]
    timings.in_pytorch = 1e-6
    with compile_pipeline(model, lambda model: model(x), name="quick") as compiled:
        assert [one.reason for one in compiled.modules] == ["it is too quick to gain from an engine"]


class Unusual(nn.Module):
    def __init__(self, does):
        super().__init__()
        self.does, self.block = does, Block()

    def forward(self, x):
        y = self.block(x)
        if self.does == "remember":
            self.last = y
        return {"draw": y + torch.rand_like(y) if self.does == "draw" else y, "transposed": (y + 1).t()}


def test_a_module_with_effects_stays_in_pytorch_and_strides_are_kept(device):
    parts, x = [Unusual(does).eval().to(device) for does in ("remember", "draw", "nothing")], rows(2, device)
    torch.manual_seed(1)
    expected = [torch.rand_like(x) for _ in range(2)][1]
    torch.manual_seed(1)
    compiled = compile_pipeline(parts, lambda parts: [part(x) for part in parts], dims={"batch": (1, 2, 3)})
    assert torch.equal(torch.rand_like(x), expected)
    reasons = {one.path: one.reason for one in compiled.modules}
    assert reasons["0"].startswith("it keeps state")
    assert reasons["1"].startswith("it draws random numbers")
    assert reasons["2"] == "batch 1 to 3"
    assert parts[0](x + 1)["draw"] is parts[0].last
    assert parts[2](x)["transposed"].t().view(-1).shape == (32,)
    assert served(compiled)["2"] == (1, 1, 0)


def test_choices_that_rounding_would_decide_stay_in_pytorch(device):
    model, x = (
        Does(lambda self, x: (self.block(x) + 1000).argmax(-1), block=Block()).to(device),
        rows(64, device),
    )
    with compile_pipeline(model, lambda model: model(x), dims={"batch": 64}) as compiled:
        assert [one.reason for one in compiled.modules] == [
            "its choices hang on near ties, which rounding would decide",
            "64x16",
        ]


def test_a_full_gpu_builds_no_children_and_is_not_remembered(device, exports, monkeypatch):
    def load(*arguments):
        raise LoadError("TensorRT could not load it", kind="out_of_memory")

    model, x = nn.Sequential(Block(), Block()).eval().to(device), rows(2, device)
    with monkeypatch.context() as patch:
        patch.setattr(loading, "load", load)
        compiled = compile_pipeline(model, lambda model: model(x))
    assert (served(compiled), exports) == ({"Sequential": (0, 0, 0)}, ["Sequential"])
    compiled.update()
    assert (served(compiled), exports) == ({"Sequential": (1, 0, 0)}, ["Sequential"])


def test_strict_raises_and_leaves_the_target_as_it_was(device):
    model, x = Filtering().eval().to(device), rows(2, device)
    with pytest.raises(BuildError, match="cannot trace Filtering"):
        compile_pipeline(model, lambda model: model(x), strict=True)
    with pytest.raises(BuildError, match="training mode"):
        compile_pipeline(model.train(), lambda model: model(x), strict=True)
    with pytest.raises(ZeroDivisionError):
        compile_pipeline(model, lambda model: 1 / 0)
    assert not any("forward" in vars(module) for module in model.modules())


def test_validation_inside_a_training_loop(device, exports):
    model, x = nn.Sequential(Block(), nn.BatchNorm1d(16)).to(device), rows(8, device)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    compiled = compile_pipeline(model, lambda model: (model.eval()(x), model.train()), live_weights=True)
    answers = []
    for _ in range(3):
        with torch.enable_grad():
            (model.train()(x) - 1).square().mean().backward()
        optimiser.step()
        answers.append(model.eval()(x))
        assert close(answers[-1], nn.Sequential.forward(model, x))
    assert not close(answers[0], answers[-1])
    assert (served(compiled), exports) == ({"Sequential": (1, 3, 3)}, ["Sequential"])


@pytest.mark.parametrize(
    ("target", "keywords", "error", "words"),
    [
        ("text", {}, ArgumentError, "holds no torch.nn.Module"),
        (None, {"run": "text"}, ArgumentError, "give a function"),
        (None, {"run": lambda model: None}, ArgumentError, "called none"),
        (None, {"dims": {"rows": 3}}, ArgumentError, "'rows', but the axes here are 'batch'"),
        (None, {"dims": {"batch": (3, 2)}}, ArgumentError, "give Buckets"),
        (None, {"dims": {"head": {"batch": 3}}}, ArgumentError, "the module 'head'"),
        (None, {"live_weights": ["head.*"]}, ArgumentError, "matches none"),
        (None, {"dtype": "int4"}, ArgumentError, "dtype is"),
        (None, {"verify": True}, ArgumentError, "several engines"),
        (None, {"dtpye": "float16"}, TypeError, "'dtpye'"),
    ],
)
def test_a_mistake_is_named(target, keywords, error, words):
    with pytest.raises(error, match=words):
        compile_pipeline(target or Block().eval(), **{"run": lambda model: model(rows(2, "cpu"))} | keywords)


def test_with_no_gpu_pytorch_answers(monkeypatch):
    def describe_gpu(device):
        raise NoGpuError("there is none")

    monkeypatch.setattr(compiled_pipeline, "describe_gpu", describe_gpu)
    model, x = Block().eval(), rows(2, "cpu")
    with compile_pipeline(model, lambda model: model(x)) as compiled:
        assert torch.equal(model(x), Block.forward(model, x))
        assert "there is no GPU" in str(compiled)
        with pytest.raises(ArgumentError, match="part of a compiled pipeline"):
            compile_pipeline(model, lambda model: model(x))
    with pytest.raises(NoGpuError):
        compile_pipeline(model, lambda model: model(x), strict=True)


@pytest.mark.gpu
def test_autocast_keeps_its_types():
    model, x = nn.Sequential(Block(), nn.Linear(16, 4)).eval().cuda(), rows(2, "cuda")

    def run(model):
        with torch.autocast("cuda", torch.float16):
            return model(x.half())

    expected = run(model)
    with compile_pipeline(model, run) as compiled:
        assert run(model).dtype == torch.float16
        assert close(run(model), expected, 5e-3)
        assert model(x).dtype == torch.float32
        assert served(compiled) == {"Sequential": (1, 2, 1)}


def test_a_module_that_was_training_is_learnt_once_it_is_not(device):
    model, x = Block().to(device), rows(2, device)
    with torch.inference_mode(), compile_pipeline(model, lambda model: model(x)) as compiled:
        assert "it ran in training mode; call .eval()" in str(compiled)
        expected = model.eval()(x + 1)
        compiled.update()
        assert close(model(x + 1), expected)
        assert served(compiled) == {"Block": (1, 1, 1)}


def test_a_shallow_copy_answers_for_itself(device):
    model, x = Does(lambda self, x: self.block(x) * self.gain, block=Block()).to(device), rows(2, device)
    model.gain = 1.0
    expected, attributes = model(x), set(vars(model))
    with compile_pipeline(model, lambda model: model(x)) as compiled:
        # nn.DataParallel makes the second.
        for other in (copy.copy(model), model._replicate_for_data_parallel()):
            other.gain = 2.0
            assert close(other(x), expected * 2)
        assert close(model(x), expected)
        assert served(compiled) == {"Does": (1, 1, 0)}
    assert set(vars(model)) == attributes


def test_pytorch_answers_forward_mode_differentiation(device):
    model, x, forward_ad = Block().eval().to(device), rows(2, device), torch.autograd.forward_ad
    with compile_pipeline(model, lambda model: model(x)), forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        found, expected = (forward_ad.unpack_dual(one) for one in (model(dual), Block.forward(model, dual)))
        assert close(found.tangent, expected.tangent)
