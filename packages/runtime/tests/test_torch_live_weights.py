"""live_weights, and a CompiledModule in its source's place."""

import copy
import functools
import gc

import pytest
from torch_engines import close, device, exports, onnxruntime_for_a_gpu  # noqa: F401
from torch_models import library, torch

from tensoracle.core import ArgumentError, IncompatibleEngineError, StaleGraphError, StateError
from tensoracle.runtime import Buckets, compile_module, load_engine

nn = torch.nn
library("onnxscript")
pytestmark = pytest.mark.usefixtures("exports")


def network(place):
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 36, 8)]
    return nn.Sequential(*layers).eval().to(place)


def train(model, x):
    model.train()(x).square().mean().backward()
    torch.optim.Adam(model.parameters(), lr=0.01, fused=True).step()
    model.eval()


CHANGES = {
    "a training step": train,
    "a write through data": lambda model, x: model[4].weight.data.mul_(-2),
    "other tensors": lambda model, x: model.load_state_dict(network(x.device).state_dict(), assign=True),
    "channels_last": lambda model, x: model.to(memory_format=torch.channels_last)[0].weight.data.neg_(),
    "a write to a strided weight": lambda model, x: model[0].weight.data.mul_(3),
    "an unaligned view": lambda model, x: setattr(model[4].bias, "data", torch.randn(9).to(x.device)[1:]),
}


def test_every_change_of_a_live_weight_is_seen_at_once(device, exports):
    model, x = network(device), torch.randn(4, 3, 8, 8, device=device)
    fast = compile_module(model, x, dims={"batch": (1, 4, 8)}, live_weights=True)
    for number, (name, change) in enumerate(CHANGES.items()):
        for _ in range(5):
            before = fast(x)
        change(model, x)
        assert close(fast(x), model(x), 5e-3), name
        assert not close(fast(x), before, 5e-3), name
        assert close(fast(x[: number % 3 + 1]), model(x[: number % 3 + 1]), 5e-3), name
    other = network(device)
    assert close(compile_module(other, x, dims={"batch": (1, 4, 8)}, live_weights=True)(x), other(x), 5e-3)
    assert exports == ["Sequential"]
    model[4] = nn.Linear(16 * 36, 3).to(device)
    with pytest.raises(StaleGraphError, match=r"live weight '4\.weight' is no longer float32\[8, 576\]"):
        fast(x)


def test_only_the_weights_that_match_are_live(device):
    model, x = network(device), torch.randn(4, 3, 8, 8, device=device)
    with pytest.raises(ArgumentError, match=r"'5\.\*', which matches none"):
        compile_module(model, x, live_weights=["5.*"])
    with pytest.raises(ArgumentError, match="give one of them"):
        compile_module(model, x, live_weights=True, frozen=True)
    fast = compile_module(model, x, live_weights="4")
    with torch.no_grad():
        model[4].weight.neg_()
        assert close(fast(x), model(x), 5e-3)
        model[0].weight.neg_()
    with pytest.raises(StaleGraphError, match=r"'0\.weight' has other values"):
        fast(x)


def test_a_lora_is_swapped_and_rescaled_with_no_build(device, exports):
    peft = library("peft")
    base = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8))

    def config(rank=4, alpha=8):
        return peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=["0", "2"], init_lora_weights=False)

    model = peft.get_peft_model(base, config(), "first").eval().to(device)
    x = torch.randn(4, 32, device=device)
    fast = compile_module(model, x, live_weights=["*.lora_*"])
    steps = [
        lambda: (model.add_adapter("second", config(alpha=2)), model.set_adapter("second")),
        lambda: base[0].set_scale("second", 5.0),
        lambda: model.set_adapter("first"),
        lambda: (base[2].scale_layer(-1.0), model.delete_adapter("second")),
    ]
    for step in steps:
        before = fast(x)
        step()
        model.eval()
        assert close(fast(x), model(x))
        assert not close(fast(x), before)
    assert len(exports) == 1
    with model.disable_adapter(), pytest.raises(StaleGraphError):
        fast(x)
    assert close(fast(x), model(x))
    model.add_adapter("wide", config(rank=8))
    model.set_adapter("wide")
    with pytest.raises(StaleGraphError, match="is no longer"):
        fast(x)


def test_it_takes_the_place_of_a_hugging_face_model(device):
    transformers = library("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    parent = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes))
    ids = torch.randint(50, (2, 9), device=device)
    expected = parent.eval().to(device)(ids).logits
    parent.bert = fast = compile_module(parent.bert, ids)
    gc.collect()
    assert isinstance(fast, nn.Module)
    assert (fast.config.hidden_size, fast.dtype, fast.device) == (32, torch.float32, ids.device)
    assert close(copy.deepcopy(parent)(ids).logits, expected)
    assert fast(ids, return_dict=True, output_attentions=False, position_ids=None).pooler_output.shape == (
        2,
        32,
    )
    with pytest.raises(ArgumentError, match="'return_dict' is False"):
        fast(ids, return_dict=False)
    with pytest.raises(ArgumentError, match="'bert' is compiled already"):
        compile_module(parent, ids)


def test_a_function_compiles_with_the_modules_that_it_names(device):
    layer, offset = nn.Linear(8, 8).eval().to(device), torch.randn(8, device=device)

    def embed(x, *, power=2):
        return (layer(x) + offset) ** power

    x = torch.randn(3, 8, device=device)
    fast = compile_module(embed, x, axes={"x": ["batch"]}, dims={"batch": (1, 2, 4)})
    live = compile_module(functools.partial(embed, power=1), x, live_weights=True)
    assert fast.engine.entry.name == "embed"
    assert close(fast(x[:2], power=2), embed(x[:2]))
    assert close(torch.compile(lambda x: fast(x + 1) * 2, backend="eager")(x), embed(x + 1) * 2)
    offset.add_(1)
    assert close(live(x), embed(x, power=1))
    with pytest.raises(StaleGraphError, match="'offset' has other values"):
        fast(x)
    fast.update()
    assert close(fast(x), embed(x))


@pytest.mark.gpu
def test_live_weights_take_no_room_and_need_their_module():
    model, x = nn.Sequential(nn.Linear(2048, 2048), nn.GELU()).eval().half(), torch.randn(4, 2048).half()
    with pytest.raises(ArgumentError, match="needs the module on the engine's GPU"):
        compile_module(model, x, live_weights=True)
    fast = compile_module(model.cuda(), x.cuda(), live_weights=True)
    assert fast.engine.entry.size < model[0].weight.nbytes / 8
    assert list(fast.engine.inputs) == ["input"]
    assert fast.state_dict().keys() == model.state_dict().keys()
    with pytest.raises(IncompatibleEngineError, match="cannot run without it"):
        load_engine(fast.engine.entry.path)
    model.cpu()
    with pytest.raises(StaleGraphError, match="is on cpu"):
        fast(x.cuda())
    model.cuda()
    assert close(fast(x.cuda()), model(x.cuda()))


@pytest.mark.gpu
@pytest.mark.parametrize("warm_ups", [1, 5])
@pytest.mark.parametrize("options", [{}, {"live_weights": True}, {"dims": {"batch": Buckets(8)}, "pad": 0}])
def test_a_call_joins_the_callers_cuda_graph(options, warm_ups):
    model, x = network("cuda"), torch.randn(4, 3, 8, 8, device="cuda")
    fast = compile_module(model, x, **{"dims": {"batch": (1, 2, 8)}} | options)
    x, graph = x[:3].clone(), torch.cuda.CUDAGraph()
    for _ in range(warm_ups):
        fast(x)
    with torch.no_grad(), torch.cuda.graph(graph):
        y = fast(x * 2) + 1
        if "pad" not in options:
            with pytest.raises(StateError, match="not warmed up"):
                fast(x[:2])
    for size in (1, 2, 4):
        fast(torch.randn(size, 3, 8, 8, device="cuda"))
        x.normal_()
        graph.replay()
        assert close(y, model(x * 2) + 1, 5e-3)
    fast.update()
    gc.collect()
    x.normal_()
    graph.replay()
    assert close(y, model(x * 2) + 1, 5e-3)
