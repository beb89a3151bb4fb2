"""Tensors that are not under text keys, and checkpoints that only look whole."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from tensoracle.convert import inspect_checkpoint, pth_to_safetensors
from tensoracle.convert.checkpoints import limits

DATA = Path(__file__).parent / "data"


class Stateful:
    def __init__(self, kind, state):
        self.kind, self.state = kind, state

    def __reduce__(self):
        return self.kind, (), self.state


def module(forge, parameters=(), buffers=(), transient=(), kind="detkit.Block", **children):
    tables = {"_parameters": parameters, "_buffers": buffers, "_modules": children}
    state = {name: OrderedDict(table) for name, table in tables.items()}
    return Stateful(forge.named(kind), state | {"_non_persistent_buffers_set": set(transient)})


def values(forge, content, **options):
    forge.convert(content, **options)
    return {name: array.item() for name, array in load_file(forge.output).items()}


def test_lists_tuples_and_integer_keys(forge, monkeypatch):
    monkeypatch.setattr(limits, "ENTRIES", 100)
    one, two = forge.tensor(1.0), forge.tensor(2.0)
    training = [{"w": one}, {"state": {0: {"step": two}}}, [0.5] * 200, 7]
    assert values(forge, training, select="0") == {"w": 1}
    assert values(forge, training, select="1.state.0") == {"step": 2}
    assert values(forge, training) == {"0.w": 1, "1.state.0.step": 2}
    assert [str(entry) for entry in inspect_checkpoint(forge.path).left_out] == ["2: list", "3: int"]
    assert values(forge, {"steer": {0: one, -1: (two,), 1.5: two, 10**5000: two}}) == {
        "steer.0": 1,
        "steer.-1.0": 2,
    }
    assert "its top level has '0', '1'" in str(forge.refusal(forge.save([one, two]), select="2"))
    assert forge.refusal(forge.save([{0: one, "0": two}]), select="0.0.x").kind == "select"


def test_tensors_under_text_keys_still_stand_alone(forge):
    one, two = forge.tensor(1.0), forge.tensor(2.0)
    part = {"w": one, "history": [two], 3: two, "ema": module(forge, {"w": two})}
    assert values(forge, part) == values(forge, {"part": part}, select="part") == {"w": 1}
    assert values(forge, [part], select="0") == {"w": 1}
    assert values(forge, part, select="history") == {"0": 2}
    assert values(forge, part, select="ema") == {"w": 2}


@pytest.mark.parametrize("protocol", range(6))
def test_a_module_gives_parameters_and_persistent_buffers_and_nothing_is_run(forge, protocol, tmp_path):
    one, two, three = (forge.tensor(value) for value in (1.0, 2.0, 3.0))
    block = module(forge, {"weight": one, "bias": None}, {"mean": two, "grid": three}, ["grid"])
    block.state["stride"] = three
    block.state["hook"] = forge.call("detkit.run", str(tmp_path / "ran"))
    content = {"model": module(forge, a=block, b=block, c=None), "optimizer": {"state": {0: three}}}
    pth_to_safetensors(forge.save(content, protocol=protocol), forge.output, select="model", strict=True)
    expected = {"a.weight": 1, "a.mean": 2, "b.weight": 1, "b.mean": 2}
    assert {name: array.item() for name, array in load_file(forge.output).items()} == expected
    assert values(forge, content) == {f"model.{name}": value for name, value in expected.items()}
    assert values(forge, content, select="model.b") == {"weight": 1, "mean": 2}


def test_a_compiled_module_has_the_names_of_its_state_dict(forge):
    inner = module(forge, {"w": forge.tensor(1.0)})
    compiled = forge.call("torch._dynamo.eval_frame.OptimizedModule", inner, None)
    assert values(forge, {"model": compiled}, select="model") == {"_orig_mod.w": 1}
    assert values(forge, module(forge, encoder=compiled)) == {"encoder._orig_mod.w": 1}


def test_a_whole_model_from_torch_converts():
    names = [tensor.name for tensor in inspect_checkpoint(DATA / "whole_model.pt").tensors]
    assert names == [
        "0.weight",
        "0.bias",
        "1.weight",
        "1.bias",
        "1.running_mean",
        "1.running_var",
        "1.num_batches_tracked",
        "2.weight",
        "2.bias",
    ]


def test_a_module_that_cannot_be_read_is_not_dropped(forge):
    odd = Stateful(forge.named("detkit.Packed"), (1, forge.tensor()))
    error = forge.refusal(forge.save(module(forge, {"w": forge.tensor()}, head=odd)))
    assert (error.kind, "'head'" in str(error)) == ("whole_model", True)


def test_the_limits_hold_in_lists_and_modules(forge, monkeypatch):
    monkeypatch.setattr(limits, "ENTRIES", 5000)
    tensor = forge.tensor()
    ring, owner = [tensor], module(forge, {"w": tensor})
    ring.append(ring)
    owner.state["_modules"]["owner"] = owner
    deep, wide, tree = [tensor], [tensor], module(forge)
    for _ in range(70):
        deep = [deep]
    for _ in range(6):
        wide, tree = [wide] * 40, module(forge, **dict.fromkeys(map(str, range(40)), tree))
    kinds = [forge.refusal(forge.save(content)).kind for content in (ring, owner, deep, wide, tree)]
    assert kinds == ["cycle", "cycle", "limit", "limit", "limit"]


nests = st.recursive(
    st.floats(0, 9),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.integers(-2, 2), inner),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(nest=nests)
def test_every_tensor_of_a_nest_is_named_by_its_path(forge, nest):
    expected = {}

    def saved(value, path):
        if isinstance(value, float):
            expected[path] = value
            return forge.tensor(value)
        if isinstance(value, dict):
            return {key: saved(item, f"{path}.{key}") for key, item in value.items()}
        return type(value)(saved(item, f"{path}.{index}") for index, item in enumerate(value))

    assert values(forge, [saved(nest, "0"), saved(1.0, "1")]) == expected


def test_zero_3s_placeholders_are_refused(forge):
    empty, whole = forge.tensor(np.ones(0, "f2")), forge.tensor(np.ones(3, "f2"))
    shapes = [OrderedDict(kernel=forge.call("torch.Size", (3, 4)))]
    by_hand = {"a.weight": empty, "b.weight": empty, "a.bias": whole, "norm.weight": whole}
    for content, select in (
        ({"module": {"kernel": empty}, "param_shapes": shapes}, None),
        ({"module": {"kernel": forge.tensor([1.0])}, "param_shapes": shapes}, "module"),
        (by_hand, None),
        ({"optimizer_state_dict": {"zero_stage": 3, "fp32_flat_groups": [whole]}}, None),
    ):
        error = forge.refusal(forge.save(content), select=select)
        assert (error.kind, "zero_to_fp32.py" in str(error)) == ("distributed", True)
    stage_2 = {"module": {"kernel": forge.tensor(np.ones((3, 4))), "min_val": empty}, "param_shapes": shapes}
    assert len(forge.convert(stage_2).tensors) == 2
    assert len(forge.convert({"a.weight": whole, "pruned.weight": empty}).tensors) == 2


def test_distributed_folders_are_named_with_the_way_out(forge, tmp_path):
    for name in (
        "dcp/.metadata",
        "dcp/__0_0.distcp",
        "zero/global_step5/bf16_zero_pp_rank_0_optim_states.pt",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        forge.save({"w": forge.tensor()}, path=tmp_path / name)
    for name in ("dcp", "dcp/.metadata", "dcp/__0_0.distcp"):
        assert f"dcp_to_torch_save('{tmp_path}/dcp'" in str(forge.refusal(tmp_path / name))
    assert "zero_to_fp32.py" in str(forge.refusal(tmp_path / "zero"))


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ("pytorch_model.bin", "pytorch_model.bin'"),
        ("pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json", "bin.index.json'"),
        ("model.safetensors.index.json pytorch_model.bin", "pytorch_model.bin'"),
        ("model-00001-of-00002.safetensors model.safetensors.index.json", "already holds safetensors"),
    ],
)
def test_a_trainers_folder_points_to_the_weights(forge, tmp_path, weights, words):
    for name in f"{weights} optimizer.pt rng_state.pth scheduler.pt training_args.bin".split():
        (tmp_path / name).touch()
    assert words in str(forge.refusal(tmp_path))
