"""A compiled module whose source changes, and an entry whose source has changed where its key cannot see."""

import contextlib
import contextvars
import copy
import datetime
import functools
import gc
import os
import types
import weakref

import pytest
from torch_engines import Does, device, onnxruntime_for_a_gpu  # noqa: F401
from torch_models import library, torch

from tensoracle.core import CacheMissError, StaleGraphError, StateError
from tensoracle.runtime import build_engine, compile_module, from_torch

nn, F = torch.nn, torch.nn.functional
library("onnxscript")


class Adapted(nn.Linear):
    """As a LoRA layer is switched: by plain attributes."""

    def __init__(self):
        super().__init__(16, 16)
        self.adapters = nn.ModuleDict({name: nn.Linear(16, 16) for name in "ab"})
        self.active, self.scaling = ["a"], {"a": 1.0, "b": 1.0}
        self.config = types.SimpleNamespace(disabled=False)

    def forward(self, x):
        y = super().forward(x)
        for name in [] if self.config.disabled else self.active:
            y = y + self.adapters[name](x) * self.scaling[name]
        return y


def make(place):
    return nn.Sequential(Adapted(), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 4)).eval().to(place)


def step(kind, **settings):
    def change(model, x):
        model(x).square().sum().backward()
        kind(model.parameters(), lr=0.1, **settings).step()

    return change


def synchronize(x):
    if x.is_cuda:
        torch.cuda.synchronize()


CHANGES = {
    "load_state_dict": lambda model, x: model.load_state_dict(make(x.device).state_dict()),
    "assign": lambda model, x: model.load_state_dict(make(x.device).state_dict(), assign=True),
    "SGD": step(torch.optim.SGD),
    "fused Adam": step(torch.optim.Adam, fused=True),
    "a write through data": lambda model, x: (model[3].weight.data.mul_(1.5), synchronize(x)),
    "new data": lambda model, x: setattr(model[3].bias, "data", model[3].bias.data + 1),
    "running statistics": lambda model, x: (model.train()(x), model.eval()),
    "another adapter": lambda model, x: model[0].active.__setitem__(0, "b"),
    "an adapter's scale": lambda model, x: model[0].scaling.update(b=0.5),
    "adapters off": lambda model, x: setattr(model[0].config, "disabled", True),
    "another child": lambda model, x: model.__setitem__(2, nn.Tanh().eval()),
    "a hook": lambda model, x: model[2].register_forward_hook(lambda *call: call[2].clamp(max=99)),
}


def test_after_any_change_a_call_raises_until_it_is_updated(device):  # noqa: F811
    model, x = make(device), torch.randn(4, 16, device=device)
    fast = compile_module(model, x)
    for name, change in CHANGES.items():
        change(model, x)
        with contextlib.suppress(StaleGraphError):
            fast(x)
            pytest.fail(f"{name} went unnoticed")
        with pytest.raises(StaleGraphError, match=r"Sequential has changed.*fast\.update\(\)"):
            fast(x)
        fast.update()
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


def test_a_fused_step_is_noticed_even_if_it_moves_one_weight_alone(device):  # noqa: F811
    model, ids = nn.Embedding(100_000, 4).eval().to(device), torch.tensor([7], device=device)
    fast = compile_module(model, ids)
    model(ids).sum().backward()
    torch.optim.SGD(nn.Linear(2, 2).parameters(), lr=0.1).step()
    fast(ids)
    torch.optim.SGD(model.parameters(), lr=0.1, fused=True).step()
    with pytest.raises(StaleGraphError, match="its weight 'weight' has other values"):
        fast(ids)


def test_a_lora_switch_of_peft_is_noticed(device):  # noqa: F811
    peft, x = library("peft"), torch.randn(4, 16, device=device)
    config = peft.LoraConfig(target_modules=["0"], r=2, init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(16, 16)), config)
    model.add_adapter("other", copy.deepcopy(config))
    fast = compile_module(model.eval().to(device), x)
    with model.disable_adapter(), pytest.raises(StaleGraphError):
        fast(x)
    torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    model.set_adapter("other")
    with pytest.raises(StaleGraphError):
        fast(x)


def test_moving_running_reloading_or_deleting_the_module_is_no_change(device):  # noqa: F811
    model, x = make(device), torch.randn(4, 16, device=device)
    fast, expected = compile_module(model, x), model(x).detach()
    for harmless in [
        lambda own: own.load_state_dict(copy.deepcopy(own.state_dict())),
        lambda own: own.train().eval().requires_grad_(False),
        lambda own: setattr(own, "note", "evaluated"),
        lambda own: own[0].adapters.update({"c": nn.Linear(16, 16)}),
        lambda own: own.cpu(),
        lambda own: own.double().float(),
    ]:
        harmless(model)
        torch.testing.assert_close(fast(x), expected)
    storage = weakref.ref(model[3].weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None
    torch.testing.assert_close(fast(x), expected)
    with pytest.raises(StateError, match="its module has been deleted"):
        fast.update()


def test_a_frozen_module_keeps_its_weights_until_it_is_updated(device):  # noqa: F811
    model, x = make(device), torch.randn(4, 16, device=device)
    fast, before = compile_module(model, x, frozen=True, dims={"batch": (1, 4, 16)}), copy.deepcopy(model)
    model.load_state_dict(make(device).state_dict())
    torch.testing.assert_close(fast(x := torch.randn(11, 16, device=device)), before(x))
    fast.update()
    torch.testing.assert_close(fast(x), model(x))


def test_backward_through_an_engine_raises(device):  # noqa: F811
    x, head = torch.randn(4, 16, device=device), nn.Linear(4, 1, device=device)
    fast = compile_module(make(device), x)
    head(fast(x)).sum().backward()
    x.requires_grad_()
    with pytest.raises(StateError, match=r"computes no gradients.*torch\.no_grad"):
        (fast(x).mul_(2).sum() + x.abs().sum()).backward()
    with torch.no_grad():
        assert not fast(x).requires_grad
    with torch.autograd.forward_ad.dual_level(), pytest.raises(StateError, match="'input' has a tangent"):
        fast(torch.autograd.forward_ad.make_dual(x.detach(), torch.ones_like(x)))


SETTINGS = types.ModuleType("settings")
LIMIT = contextvars.ContextVar("limit")


@functools.singledispatch
def dispatched(x):
    return x


def set_everywhere(limit, monkeypatch):
    SETTINGS.limit, SETTINGS.table = limit, torch.tensor([1.0] * 7 + [limit])
    SETTINGS.span = datetime.timedelta(seconds=limit)
    LIMIT.set(limit)
    dispatched.register(torch.Tensor, lambda x: x.clamp(max=limit))
    monkeypatch.setenv("TEST_LIMIT", str(limit))
    monkeypatch.setattr(F, "selu", lambda x: x.clamp(max=limit))


def settings():
    return globals()["SETTINGS"]


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x.clamp(max=settings().limit),
        lambda _, x: x.clamp(max=settings().span.total_seconds()),
        lambda _, x: x.clamp(max=settings().table),
        lambda _, x: x.clamp(max=float(os.environ["TEST_LIMIT"])),
        lambda _, x: x.clamp(max=LIMIT.get()),
        lambda _, x: dispatched(x),
        lambda _, x: F.selu(x),
    ],
)
def test_an_edit_that_changes_no_stored_answer_is_a_miss_that_names_the_call(function, monkeypatch):
    def build(**options):
        return build_engine(from_torch(Does(function), torch.rand(4, 8)), name="m", **options)

    set_everywhere(10, monkeypatch)
    assert [build().built, build().built] == [True, False]
    set_everywhere(50, monkeypatch)
    with pytest.raises(CacheMissError, match=r"clamp at \S+test_torch_changes.py:\d+.*has other arguments"):
        build(no_build=True)


def test_a_cache_outside_the_module_is_no_miss():
    table = functools.cache(lambda size: torch.arange(size).sin())
    graph = from_torch(Does(lambda _, x: x + table(x.shape[1])), torch.rand(4, 8))
    assert build_engine(graph, name="m").built
    table.cache_clear()
    assert not build_engine(graph, name="m").built
