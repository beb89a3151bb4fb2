"""Which modules are hits. One engine is built; a miss then shows in the error that forbids building."""

import copy
import importlib.util
import logging
import os
import re
import sys
import textwrap
import threading

import pytest
from torch_models import library, torch

from tensoracle.core import CacheMissError
from tensoracle.runtime import build_engine, from_torch
from tensoracle.runtime.graphs.torch.scripted import digest_script

SOURCE = '''
import logging, os, torch
from torch import nn

LIMIT = 50.0
log = logging.getLogger(__name__)

def bounded(x, low=-50.0):
    return x.clamp(low, LIMIT)

class Net(nn.Module):
    """A docstring."""
    power = 1

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
        self.register_buffer("offset", torch.ones(8), persistent=False)
        self.table = torch.ones(8)
        self.settings = {"scale": 2.0}
        self.folder = os.path.dirname(__file__)

    def forward(self, x, shift=0):
        """Another."""
        log.debug("forward")
        y = self.body(x) * self.settings["scale"] + self.offset * self.table + shift
        return bounded(y) ** self.power * float(os.environ.get("NET_GAIN", 1))
'''


def load(folder, source=SOURCE, name="net"):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.py").write_text(source)
    spec = importlib.util.spec_from_file_location(name, folder / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Net().eval()


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    build_engine(
        from_torch(load(folder), torch.randn(2, 8)), name="net", cache_dir=folder, dims={"batch": (1, 2, 4)}
    )
    return folder


@pytest.fixture
def look_up(cache):
    def find(module, *example, no_build=True, **keywords):
        graph = from_torch(module, *(example or [torch.randn(2, 8)]), **keywords)
        return build_engine(
            graph, name="net", cache_layers=[cache], dims={"batch": (1, 2, 4)}, no_build=no_build
        )

    return find


def test_the_same_weights_and_code_are_a_hit_in_any_folder_and_with_any_comments(tmp_path, look_up):
    reworded = "# A comment.\n\n" + SOURCE.replace("Another.", "Other words.").replace(
        "        y = ", "        # Here too.\n        y = "
    )
    module = load(tmp_path, reworded, "renamed")
    module(torch.randn(2, 8))
    assert look_up(module).reason == "hit"
    assert look_up(copy.deepcopy(module), (), {"x": torch.randn(3, 8), "shift": 0}).reason == "hit"
    assert look_up(torch.compile(module)).reason == "hit"


def test_a_scripts_variable_that_is_named_as_an_attribute_is_no_miss(tmp_path, look_up):
    assert look_up(load(tmp_path, SOURCE + "offset = clamp = torch.rand(3)")).reason == "hit"


def test_a_method_that_another_library_gives_every_module_is_no_miss(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "added", pytest.approx, raising=False)
    graph = from_torch(load(tmp_path), torch.randn(2, 8))
    assert not build_engine(graph, name="net", cache_dir=cache, dims={"batch": (1, 2, 4)}).built


def test_a_hit_in_a_new_process_imports_no_exporter(tmp_path, cache, run_python):
    load(tmp_path)
    code = """
        sys.modules.update(dict.fromkeys(["onnx", "onnx_ir", "onnxscript", "onnxruntime", "tensoracle.convert"]))
        sys.path.insert(0, folder)
        import net, torch
        before = set(sys.modules)
        graph = from_torch(net.Net().eval(), torch.randn(2, 8))
        print(build_engine(graph, name="net", cache_dir=cache, dims={"batch": (1, 2, 4)}).reason)
        print([name for name in set(sys.modules) - before if name.startswith(("torch.onnx", "torch._dynamo", "sympy"))])
    """
    assert run_python(code, folder=str(tmp_path), cache=str(cache))[0].splitlines() == ["hit", "[]"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("m.body[0].weight.data[3, 3] += 1e-6", "weights.body.0.weight"),
        ("m.offset[0] = 1.0000001", "buffers.offset"),
        ("m.table[7] = 2", "attributes.table"),
        ("m.settings['scale'] = 3.0", r"attributes.settings.0: '\w{32}' -> '\w{32}'"),
        ("m.body[1] = torch.nn.GELU().eval()", "modules.body.1"),
        (
            "m.body[0].register_forward_hook(lambda module, inputs, output: output.clamp(-99, 99))",
            "hooks.body.0.forward_hooks",
        ),
        ("m.register_forward_pre_hook(lambda module, inputs: None)", "hooks.forward_pre_hooks"),
        ("m.body[1].forward = lambda x: x.relu()", "attributes.body.1.forward"),
        ("type(m).power = 1.0", "globals.Net.power"),
        ("m.half()", "weights.body.0.bias"),
    ],
)
def test_a_changed_module_is_a_miss_that_says_which(tmp_path, look_up, change, words):
    exec(change, {"m": (module := load(tmp_path)), "torch": torch})
    with pytest.raises(CacheMissError, match=words):
        look_up(module)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("+ shift", "- shift", "code.Net.forward"),
        ("x.clamp(low, LIMIT)", "x.clip(low, LIMIT)", "code.bounded"),
        ("LIMIT = 50.0", "LIMIT = 60.0", "globals.bounded:LIMIT"),
        ("low=-50.0", "low=-60.0", "globals.bounded:.defaults"),
    ],
)
def test_changed_code_is_a_miss_even_if_the_example_cannot_tell(tmp_path, look_up, old, new, words):
    with pytest.raises(CacheMissError, match=words):
        look_up(load(tmp_path, SOURCE.replace(old, new)))


HELD = {
    "an inherited slot": """
        @dataclass(slots=True)
        class Base:
            limit: int
        @dataclass(slots=True)
        class Settings(Base):
            other: int = 0
        held = Settings(NUMBER)""",
    "a cached property": """
        class Settings:
            limit = functools.cached_property(lambda self: NUMBER)
        held = Settings()""",
    "a partial method": """
        class Settings:
            limit = functools.partialmethod(max, NUMBER)
        held = Settings()""",
    "the constructor of what a call makes": """
        class held:
            def __init__(self):
                self.limit = NUMBER""",
    "a named tuple's method": """
        class Settings(collections.namedtuple("Settings", "other")):
            def limit(self):
                return NUMBER
        held = Settings(0)""",
    "an attribute of a dict": """
        class Settings(dict): ...
        held = Settings()
        held.limit = NUMBER""",
    "a function in an enum": "held = enum.Enum('Kind', {'A': (lambda: NUMBER,)}).A",
    "a tuple as a key": "held = {(0, NUMBER): 1}",
    "a dict's default": "held = collections.defaultdict(lambda: NUMBER)",
    "a getter": "held = operator.methodcaller('clamp', max=NUMBER)",
}


@pytest.mark.parametrize("code", HELD.values(), ids=HELD)
def test_what_a_module_holds_changes_the_key_with_its_content_only(tmp_path, look_up, code):
    def miss(number, folder):
        imports = "import collections, enum, functools, operator\nfrom dataclasses import dataclass\n"
        source = imports + textwrap.dedent(code).replace("NUMBER", str(number)) + SOURCE
        module = load(tmp_path / folder, source.replace("self.table =", "self.held = held; self.table ="))
        kept.append(module)
        with pytest.raises(CacheMissError) as caught:
            look_up(module)
        return re.search(r"\b[0-9a-f]{12}", str(caught.value))[0]

    # So that no address is used twice.
    kept = []
    assert miss(50, "one") == miss(50, "other") != miss(60, "edited")


def test_a_patched_library_class_and_a_global_hook_are_misses(tmp_path, look_up, monkeypatch):
    module = load(tmp_path)
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.raises(CacheMissError, match="every module"),
    ):
        look_up(module)
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda self, x: x.clamp(0, 99))
    with pytest.raises(CacheMissError, match=r"ReLU\.forward"):
        look_up(module)


def test_another_call_or_precision_is_a_miss(tmp_path, look_up):
    module = load(tmp_path)
    with pytest.raises(CacheMissError, match=r"example.shift: \(none\) -> '\w{32}'"):
        look_up(module, (torch.randn(2, 8), 1))
    with pytest.raises(CacheMissError, match=r"model\.dtype"):
        look_up(module, dtype=torch.float16)


def test_the_stored_call_shows_what_the_key_cannot_and_both_entries_stay(tmp_path, look_up, monkeypatch):
    module = load(tmp_path)
    first = look_up(module)
    monkeypatch.setenv("NET_GAIN", "1.001")
    with pytest.raises(CacheMissError, match=r"mul at \S+net.py.*has other arguments"):
        look_up(module)
    second = look_up(module, no_build=False)
    assert second.built
    assert "NET_GAIN" in second.reason
    assert look_up(module).key == second.key != first.key
    monkeypatch.delenv("NET_GAIN")
    assert look_up(module).key == first.key


LOOPING = """
import os, torch

class Net(torch.nn.Module):
    def forward(self, x):
        tables = {name: (x * len(name)).cos() for name in os.environ["NET_TABLES"].split()}
        y, copies = x.clamp(max=50.0), []
        first_row = y[0]
        for step in os.environ["NET_STEPS"].split():
            copies.append(y.clone()) if step == "read" else first_row.clamp_(min=-50.0)
        return tables["full"] - tables["sliding"] + copies[0]
"""


def test_the_order_of_calls_counts_only_around_a_write(tmp_path, look_up, monkeypatch):
    module = load(tmp_path, LOOPING)

    def key(tables="full sliding", steps="read write", **options):
        monkeypatch.setenv("NET_TABLES", tables)
        monkeypatch.setenv("NET_STEPS", steps)
        return look_up(module, **options).key

    assert key(no_build=False) == key(tables="sliding full")
    with pytest.raises(CacheMissError, match="its torch call"):
        key(steps="write read")
    with pytest.raises(CacheMissError, match=r"mul .* is new"):
        key(tables="full sliding unused")


NATIVE = """
import os, sys, numpy, torch

@torch.jit.script
def project(x, weight):
    return (x @ weight).clamp(max=50.0) * 2 + 1

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.eye(8, dtype=torch.float16))

    def forward(self, x):
        x = x.clamp(min=torch.from_numpy(numpy.float32([os.environ["NET_LEAST"]])).to(x))
        x = x.clamp(max=sys.modules["os"].net_most.to(x))
        return ENDING
"""


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "ending",
    [
        "x + torch.Tensor([1.0]).to(x)",
        "project(torch.autograd.Variable(x), self.weight) + torch.HalfTensor(8).zero_()",
    ],
    ids=["constants", "TorchScript"],
)
def test_operators_that_no_torch_function_calls_leave_a_hit_a_hit(tmp_path, look_up, monkeypatch, ending):
    source, x = NATIVE.replace("ENDING", ending), torch.randn(2, 8).half()
    monkeypatch.setenv("NET_LEAST", "-50")
    monkeypatch.setattr(os, "net_most", torch.tensor([40.0]), raising=False)
    built = look_up(load(tmp_path, source), x, no_build=False)
    # TorchScript rewrites a function after its first runs.
    module = load(tmp_path / "again", source)
    assert {look_up(module, x).key for _ in range(3)} == {built.key}
    with monkeypatch.context() as changed:
        changed.setenv("NET_LEAST", "-60")
        with pytest.raises(CacheMissError, match="clamp"):
            look_up(module, x)
    if "project" in ending:
        with pytest.raises(CacheMissError, match="project"):
            look_up(load(tmp_path / "edited", source.replace("50.0", "60.0")), x)
    os.net_most += 1
    with pytest.raises(CacheMissError, match="other arguments"):
        look_up(module, x)


LIMITED = """
import os, torch

@torch.jit.script
def limited(x, most: float):
    return x.clamp(max=most)

@torch.jit.script
def limit(x, most: float) -> None:
    x.clamp_(max=most)

class Net(torch.nn.Module):
    def forward(self, x):
        x, most = x * 2, float(os.environ["NET_MOST"])
        BODY
        return x
"""


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("body", ["x = limited(x, most)", "limit(x, most)"])
def test_another_argument_of_a_scripted_function_is_a_miss(tmp_path, look_up, monkeypatch, body):
    module, call = load(tmp_path, LIMITED.replace("BODY", body)), vars(torch.jit.ScriptFunction)["__call__"]
    monkeypatch.setenv("NET_MOST", "1000")
    assert look_up(module, no_build=False).key == look_up(module).key
    monkeypatch.setenv("NET_MOST", "2000")
    with pytest.raises(CacheMissError, match=r"limit.* has other arguments"):
        look_up(module)
    assert vars(torch.jit.ScriptFunction)["__call__"] is call


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["function", "module"])
def test_a_script_is_known_by_the_tensors_that_it_holds(kind):
    class Limited(torch.nn.Module):
        def __init__(self, most):
            super().__init__()
            self.register_buffer("most", torch.full([64], most))

        def forward(self, x):
            return torch.minimum(x, self.most) * 2

    def digest(most):
        module = Limited(most)
        traced = torch.jit.trace(module if kind == "module" else lambda x: module(x), torch.ones(64))
        return digest_script(traced.forward if kind == "module" else traced)

    assert digest(1000.0) == digest(1000.0) != digest(2000.0)


def test_a_module_in_training_mode_gets_a_message_and_the_engine_of_its_evaluation(tmp_path, look_up, caplog):
    module = load(tmp_path)
    module.body.train()
    assert look_up(module).reason == "hit"
    assert ("tensoracle", logging.WARNING) in [
        record[:2] for record in caplog.record_tuples if "'body' is in training mode" in record[2]
    ]
    assert module.body.training


def test_attributes_that_cannot_be_described_do_no_harm(tmp_path, look_up):
    module = load(tmp_path)
    module.extras = [
        threading.Lock(),
        sys.stdout,
        os,
        iter(()),
        {1, "a"},
        range(10**9),
        list(range(10**4)),
        object(),
    ]
    module.extras.append(module.extras)
    keys = set()
    for _ in range(2):
        with pytest.raises(CacheMissError, match=r"attributes\.extras") as caught:
            look_up(module)
        keys.add(textwrap.shorten(str(caught.value), 40))
    assert len(keys) == 1


def test_the_libraries_models_have_one_key_in_every_process(start_python):
    """Python orders a set by a seed of the process, and diffusers lists one in each configuration."""
    library("transformers")
    library("diffusers")
    code = """
        import os
        from torch_models import library, make_case, torch
        case = make_case("llama", small=True)
        case.module.config.by_kind = dict.fromkeys({"full", "sliding", "chunked", "linear"}, 1)
        coder = library("diffusers").AutoencoderKL(norm_num_groups=4).eval()
        coder.register_to_config(_name_or_path=f"folder {os.getpid()}")
        for module, example in ((case.module, case.make_inputs(2, 8)), (coder, torch.zeros(1, 3, 8, 8))):
            try:
                build_engine(from_torch(module, example), name="m", no_build=True)
            except CacheMissError as error:
                print(error)
    """
    processes = [start_python(code, env={"PYTHONHASHSEED": seed}) for seed in "12"]
    one, other = (process.communicate()[0] for process in processes)
    assert one.count("is not in the cache") == 2
    assert one == other
