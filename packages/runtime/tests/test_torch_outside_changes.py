"""A compiled module whose code, or something that its code reads, changes while the module itself stays as it was."""

import contextlib
import functools
import gc
import os
import sys
import threading
import types
import unittest.mock
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch_engines import Does, close, device, onnxruntime_for_a_gpu, timings  # noqa: F401
from torch_models import library, torch

from tensoracle import compile_module, compile_pipeline
from tensoracle.core import StaleGraphError
from tensoracle.runtime.graphs.torch.reached_code import ReachedCode
from tensoracle.runtime.graphs.torch.snapshot import CodeSnapshot, ModuleSnapshot

nn, F = torch.nn, torch.nn.functional
library("onnxscript")
pytestmark = pytest.mark.usefixtures("timings")

SCRIPT = """
import argparse, contextvars, dataclasses, functools, os, threading
import numpy as np, torch, torch.nn.functional as F
import imported_settings

SCALE, TABLE, ARRAY, STEP = 2.0, torch.ones(8, device=place), np.ones(8, "f4"), 0
args = argparse.Namespace(model=argparse.Namespace(shift=1.0), step=0)
OPTIONS = {"gains": (1.0, [1.0])}
HEAD = torch.nn.Linear(8, 8).eval().to(place)
LIMIT, LOCAL = contextvars.ContextVar("limit", default=9.0), threading.local()

@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0

    def apply(self, x):
        return x * self.gain

def helper(x, bias=0.5, *, gain=1.0):
    return x * gain + bias

def make_closure(factor):
    def change(new):
        nonlocal factor
        factor = new
    return lambda x: x * factor, change

scaled, change_closure = make_closure(1.0)
slotted = Slotted()
partial = functools.partial(helper, gain=1.0)

@torch.no_grad()
def decorated(x):
    import late_settings
    return x + imported_settings.shift + late_settings.shift + getattr(imported_settings, "extra", 0.0)

class Base(torch.nn.Module):
    gain = 1.0

    def activate(self, x):
        return x.tanh()

    def log(self):
        print(STEP, args.step)

class Model(Base):
    def __init__(self):
        super().__init__()
        self.linear, self.method, self.pair = torch.nn.Linear(8, 8), Slotted().apply, (1.0, [1.0])
        self.array, self.slotted = np.ones(8, "f4"), Slotted()

    def forward(self, x):
        x = self.activate(self.linear(x)) * self.gain * SCALE * TABLE * float(ARRAY[3]) + args.model.shift
        x = HEAD(F.gelu(helper(x))) * OPTIONS["gains"][1][0] * float(os.environ.get("TEST_GAIN", 1))
        x = decorated(partial(scaled(slotted.apply(x)))).clamp(max=LIMIT.get()) * getattr(LOCAL, "gain", 1.0)
        return self.method(x) * self.pair[1][0] * float(self.array[3]) * self.slotted.gain

class Other(Model):
    gain = 3.0
"""


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def script(device, monkeypatch):  # noqa: F811
    for name in ("imported_settings", "late_settings", "script"):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        vars(module).update(shift=0.0, place=device)
    exec(SCRIPT, vars(module))
    return module


def changes_to(script, model):
    """Each is a function of a MonkeyPatch. It gives a function that takes the change back, if `undo` does not."""

    def attribute(owner, name, value):
        return lambda patch: patch.setattr(owner, name, value, raising=False)

    def item(container, key, value):
        def change(patch):
            earlier, container[key] = float(container[key]), value
            return lambda: container.__setitem__(key, earlier)

        return change

    def in_context(patch):
        return functools.partial(script.LIMIT.reset, script.LIMIT.set(0.0))

    return {
        "a global": attribute(script, "SCALE", 3.0),
        "a global tensor": attribute(script, "TABLE", script.TABLE * 2),
        "a global tensor's element": item(script.TABLE, 3, 5.0),
        "a global array's element": item(script.ARRAY, 3, 5.0),
        "a nested setting": attribute(script.args.model, "shift", 2.0),
        "a list in a tuple in a dictionary": item(script.OPTIONS["gains"][1], 0, 2.0),
        "a slot": attribute(script.slotted, "gain", 2.0),
        "a global module's weight": item(script.HEAD.bias, 0, 5.0),
        "a helper": attribute(script, "helper", lambda x: -x),
        "a helper's code": attribute(script.helper, "__code__", (lambda x, bias, *, gain: -x).__code__),
        "a default": attribute(script.helper, "__defaults__", (2.0,)),
        "a keyword's default": item(script.helper.__kwdefaults__, "gain", 2.0),
        "a partial's keyword": item(script.partial.keywords, "gain", 2.0),
        "a closure": lambda patch: script.change_closure(2.0) or (lambda: script.change_closure(1.0)),
        "another file's variable": attribute(sys.modules["imported_settings"], "shift", 1.0),
        "another file's new variable": attribute(sys.modules["imported_settings"], "extra", 1.0),
        "a file that a function imports": attribute(sys.modules["late_settings"], "shift", 1.0),
        "the environment": lambda patch: patch.setenv("TEST_GAIN", "2"),
        "a context variable": in_context,
        "a thread's variable": attribute(script.LOCAL, "gain", 2.0),
        "a class attribute": attribute(script.Base, "gain", 2.0),
        "a method": attribute(script.Base, "activate", lambda self, x: x.relu()),
        "a method that hides its base's": attribute(script.Model, "activate", lambda self, x: x.relu()),
        "forward": attribute(script.Model, "forward", lambda self, x: -x),
        "the class": attribute(model, "__class__", script.Other),
        "a layer of torch": attribute(nn.Linear, "forward", lambda self, x: F.linear(x, self.weight)),
        "a function of torch": attribute(F, "gelu", F.relu),
        "a tensor's method": attribute(torch.Tensor, "tanh", lambda x: x.relu()),
        "a bound method's object": attribute(model.method.__self__, "gain", 2.0),
        "a list in an attribute's tuple": item(model.pair[1], 0, 2.0),
        "an attribute's array": item(model.array, 3, 2.0),
        "an attribute's slot": attribute(model.slotted, "gain", 2.0),
    }


@contextlib.contextmanager
def making(change):
    with pytest.MonkeyPatch.context() as patch:
        take_back = change(patch)
        yield
        if take_back is not None:
            take_back()


def test_a_compiled_module_raises_while_its_code_does_something_else(script):
    model, x = script.Model().eval().to(script.place), torch.randn(4, 8, device=script.place)
    fast, expected, unnoticed = compile_module(model, x), model(x), []
    for name, change in changes_to(script, model).items():
        with making(change), contextlib.suppress(StaleGraphError):
            assert not close(model(x), expected), name
            fast(x)
            unnoticed.append(name)
        assert close(fast(x), expected), name
    assert not unnoticed
    script.SCALE = 5.0
    fast.update()
    assert close(fast(x), model(x))


def test_a_pipeline_answers_as_pytorch_does_after_each_change(script):
    model, x = script.Model().eval().to(script.place), torch.randn(4, 8, device=script.place)
    compiled = compile_pipeline(model, lambda model: model(x), strict=True)
    changes = changes_to(script, model)
    for name, change in changes.items():
        with making(change):
            assert close(model(x), type(model).forward(model, x), 1e-6), name
        assert close(model(x), type(model).forward(model, x)), name
    assert (compiled.modules[0].engine_calls, compiled.modules[0].pytorch_calls) == (len(changes),) * 2


def test_variables_that_the_call_does_not_read_cost_no_examination(script):
    model, x = script.Model().eval().to(script.place), torch.randn(4, 8, device=script.place)
    script.Model.forward = lambda self, x: self.activate(x) + script.args.model.shift
    fast = compile_module(model, x)
    script.STEP, script.args.step = 1, 1
    script.Base.log = None
    assert close(fast(x), model(x))
    assert fast._current.watch.examinations == 0


def test_a_module_that_counts_its_calls_in_a_global_is_not_examined_on_every_call(device):  # noqa: F811
    counts = {"calls": 0}
    model = Does(lambda _, x: counts.update(calls=counts["calls"] + 1) or x.sin())
    fast = compile_module(model, x := torch.randn(4, 8, device=device))
    model(x)
    fast(x)
    before = counts["calls"]
    assert close(fast(x), x.sin())
    assert counts["calls"] == before


def test_a_value_that_comes_at_the_address_of_the_one_before_is_noticed(device):  # noqa: F811
    model, x = Does(lambda self, x: self.act(x) * self.table), torch.randn(4, 8, device=device)
    makers = {
        "act": lambda gain: lambda x: x * gain,
        "table": lambda gain: torch.full((8,), gain, device=device),
    }
    vars(model).update({name: make(1.0) for name, make in makers.items()})
    fast = compile_module(model, x)
    for name, make in makers.items():
        for gain in (2.0, 1.0) * 3:
            vars(model)[name] = None
            vars(model)[name] = make(gain)
            with pytest.raises(StaleGraphError) if gain == 2.0 else contextlib.nullcontext():
                fast(x)


@pytest.mark.parametrize("live", [False, True])
def test_a_change_that_acts_only_at_other_sizes_is_noticed(device, live):  # noqa: F811
    model = Does(lambda self, x: self.linear(x) / min(x.shape[1], self.most), linear=nn.Linear(8, 8))
    model.most, x = 100, torch.randn(2, 4, 8, device=device)
    fast = compile_module(
        model.to(device), x, axes={"x": {1: "length"}}, dims={"length": (1, 4, 64)}, live_weights=live
    )
    model.note, long = "harmless", torch.randn(2, 50, 8, device=device)
    assert close(fast(long), model(long))
    model.most = 32
    with pytest.raises(StaleGraphError, match=r"other torch calls at the shapes \{'x': \(2, 64, 8\)\}"):
        fast(long)


def test_a_function_follows_the_tensors_and_modules_that_it_names(device):  # noqa: F811
    scope = {"head": nn.Linear(8, 8).to(device).eval(), "scale": torch.ones(8, device=device)}
    function, x = eval("lambda x: head(x) * scale", scope), torch.randn(4, 8, device=device)
    fast = compile_module(function, x)
    for change in [
        {"scale": scope["scale"] * 2},
        {"head": nn.Linear(8, 8).to(device).eval()},
        {"scale": 3.0},
    ]:
        scope |= change
        with pytest.raises(StaleGraphError):
            fast(x)
        fast.update()
        assert close(fast(x), expected := function(x))
    for replacement in (None, fast):
        scope["head"] = replacement
        assert close(fast(x), expected)
        examinations = fast._current.watch.examinations
        assert close(fast(x), expected)
        assert fast._current.watch.examinations == examinations
    del scope["head"]
    assert close(fast(x), expected)


def test_code_that_holds_its_module_does_not_keep_it_alive(device):  # noqa: F811
    def make():
        class Local(nn.Linear):
            def forward(self, x):
                return F.linear(x, model.weight)

        model = Local(8, 8).eval().to(device)
        return model

    model, x = make(), torch.randn(4, 8, device=device)
    fast, expected, held = compile_module(model, x), model(x), weakref.ref(model)
    del model
    gc.collect()
    assert held() is None
    assert close(fast(x), expected)


@torch.fx.wrap
def wrapped_by_fx(x):
    return x.sin()


def test_an_export_changes_nothing_that_another_compiled_module_reads(device, monkeypatch):  # noqa: F811
    """If it did, that module's calls on other threads would wait for the export."""
    transformers = library("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": 1}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes))
    model = Does(lambda self, x: wrapped_by_fx(self.bert(x).pooler_output), bert=bert).to(device)
    fast = compile_module(model, ids := torch.randint(20, (2, 4), device=device))
    code, seen = fast._current.watch._seen.code, []

    def look(*call):
        if torch.compiler.is_exporting():
            with ThreadPoolExecutor(1) as other_thread:
                seen.append(other_thread.submit(code.is_current).result())

    with bert.pooler.register_forward_hook(look):
        compile_module(model, ids)
    assert set(seen) == {True}
    monkeypatch.setitem(globals(), "wrapped_by_fx", torch.cos)
    with pytest.raises(StaleGraphError):
        fast(ids)


def test_a_patch_of_a_librarys_helper_or_registry_is_noticed(device):  # noqa: F811
    llama = library("transformers.models.llama.modeling_llama")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": 1}
    model = llama.LlamaModel(llama.LlamaConfig(vocab_size=20, use_cache=False, **sizes)).eval().to(device)
    fast = compile_module(model, ids := torch.randint(20, (2, 4), device=device))
    for change in [
        lambda patch: patch.setattr(llama, "rotate_half", torch.neg),
        lambda patch: patch.setattr(F, "scaled_dot_product_attention", lambda query, *others, **_: query),
        lambda patch: patch.setitem(llama.ALL_ATTENTION_FUNCTIONS, "sdpa", llama.eager_attention_forward),
    ]:
        with making(change), pytest.raises(StaleGraphError):
            fast(ids)
        assert close(fast(ids).last_hidden_state, model(ids).last_hidden_state)


def test_update_takes_up_a_change_that_no_key_has_and_that_acts_only_at_other_sizes(device, monkeypatch):  # noqa: F811
    model = Does(lambda _, x: x.sin() / min(x.shape[1], int(os.environ["TEST_MOST"])))
    short, long = (torch.randn(2, length, 8, device=device) for length in (4, 50))
    monkeypatch.setenv("TEST_MOST", "100")
    fast = compile_module(model, short, axes={"x": {1: "length"}}, dims={"length": (1, 4, 64)})
    monkeypatch.setenv("TEST_MOST", "32")
    with pytest.raises(StaleGraphError):
        fast(long)
    fast.update()
    assert close(fast(long), model(long))


def test_a_pipelines_update_takes_up_what_the_quick_look_cannot_see(device, tmp_path):  # noqa: F811
    (file := tmp_path / "method").write_text("sin")
    model, x = Does(lambda _, x: getattr(x, file.read_text())().exp()), torch.randn(4, 8, device=device)
    compiled = compile_pipeline(model, lambda model: model(x), strict=True)
    file.write_text("cos")
    compiled.update()
    assert close(model(x), x.cos().exp())
    assert compiled.modules[0].engine_calls == 1


@pytest.mark.parametrize("is_attribute", [False, True])
@pytest.mark.parametrize(
    ("make", "key"),
    [
        (lambda: np.ones(100_000, "f4"), 501),
        (lambda: [1.0] * 5000, 501),
        (lambda: {f"name {number}": "text" for number in range(100)} | {"gain": 1.0}, "gain"),
    ],
)
def test_one_element_of_a_long_table_is_noticed(device, make, key, is_attribute):  # noqa: F811
    table, x = make(), torch.randn(4, 8, device=device)
    if is_attribute:
        model = Does(lambda self, x: x * float(self.table[key]))
        model.table = table
    else:
        model = Does(lambda _, x: x * float(table[key]))
    fast = compile_module(model, x)
    table[key] = 2.0
    with pytest.raises(StaleGraphError):
        fast(x)


def test_a_patch_of_every_modules_method_is_noticed(device, monkeypatch):  # noqa: F811
    model = Does(lambda self, x: self.get_submodule("act")(x), act=nn.Tanh())
    fast = compile_module(model, x := torch.randn(4, 8, device=device))
    monkeypatch.setattr(nn.Module, "get_submodule", lambda self, name: torch.sin)
    with pytest.raises(StaleGraphError):
        fast(x)


def doubled_where_positive(y):
    y[y > 0] = y[y > 0] * 2
    return y


@pytest.mark.parametrize(
    "function",
    [
        doubled_where_positive,
        lambda y: y + y[y > 0].sin().sum(),
        lambda y: y + y.masked_select(y > 0).sum(),
        lambda y: y + (y > 0).nonzero().sum(),
        lambda y: y + torch.where(y > 0)[1].sum(),
    ],
)
def test_live_weights_that_select_other_elements_are_no_change(device, function):  # noqa: F811
    model = Does(lambda self, x: function(self.linear(x)), linear=nn.Linear(8, 8)).to(device)
    x, options = torch.randn(2, 8, device=device), {"live_weights": True, "dims": {"batch": (1, 2, 8)}}
    fast = compile_module(model, x, **options)
    model.linear.bias.add_(9)
    assert not compile_module(model, x, **options).engine.entry.built
    model.note = "harmless"
    found = fast(x)
    # These are programs, and the stand-in does not run their kernels.
    assert device == "cpu" or close(found, model(x))


class Unreadable(list):
    def __iter__(self):
        raise OSError("its items are on a disk")

    __len__ = __iter__


ODD_VALUES = {
    "a list that loads its items": Unreadable,
    "a lazy module": lambda: nn.LazyLinear(2),
    "a module that is still being made": lambda: object.__new__(nn.Linear),
    "a dead proxy": lambda: weakref.proxy(Unreadable()),
    "a mock": unittest.mock.MagicMock,
    "a long chain": lambda: functools.reduce(lambda rest, _: (rest,), range(5000), ()),
    "a sparse tensor": lambda: torch.eye(2).to_sparse(),
    "an array of NaN": lambda: np.full(3, np.nan),
    "a lock": threading.Lock,
    "every Python module": lambda: sys.modules,
}


@pytest.mark.parametrize("name", ODD_VALUES)
def test_a_snapshot_holds_whatever_a_variable_is(name):
    value = ODD_VALUES[name]()
    for model in (Does(lambda _, x: value), holder := Does(lambda self, x: self.value)):
        vars(holder)["value"] = value
        reached = ReachedCode(model, forward_only=False)
        snapshot = ModuleSnapshot(model, (), (), reached.named)
        assert snapshot.holds(model)
        assert CodeSnapshot(reached, snapshot.opened, ()).is_current()
