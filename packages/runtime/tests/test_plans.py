"""Bare plans, in and out, and the latest entry of a name."""

import json
import os
import pickle

import numpy as np
import pytest
from onnx_models import scaling, tensoracle
from small_graphs import WIDTH, affine, affine_options, close_to_mlp, random_rows, reshaped

from tensoracle.core import (
    ArgumentError,
    CorruptEngineError,
    FileError,
    LoadError,
    SignatureError,
    StateError,
)
from tensoracle.runtime import Range, active_backend, build_engine, load_engine, load_plan, trt


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def entry(options):
    return build_engine(affine, **options)


def test_a_saved_plan_is_the_engine_files_section(entry, tmp_path):
    pickle.loads(pickle.dumps(entry)).save_plan("m.plan")
    plan, content = (tmp_path / "m.plan").read_bytes(), entry.path.read_bytes()
    header = json.loads(content[32 : 32 + int.from_bytes(content[16:20], "little")])
    assert plan[1:4] == b"trt"
    assert plan in content
    assert len(plan) == header["sections"]["plan"][1]


def test_no_plan_is_saved_over_the_engine_or_from_a_damaged_one(entry, tmp_path):
    for path, error in ((entry.path, ArgumentError), (tmp_path, ArgumentError), ("absent/m.plan", FileError)):
        with pytest.raises(error):
            entry.save_plan(path)
    content = bytearray(entry.path.read_bytes())
    content[5000] ^= 1
    entry.path.write_bytes(content)
    with pytest.raises(CorruptEngineError):
        entry.save_plan("m.plan")
    os.replace(build_engine(affine, **affine_options(tmp_path, 3.0)).path, entry.path)
    with pytest.raises(StateError, match="replaced"):
        entry.save_plan("m.plan")
    assert not (tmp_path / "m.plan").exists()


def test_each_loader_says_what_the_other_takes(entry, tmp_path):
    entry.save_plan("m.plan")
    with pytest.raises(CorruptEngineError, match=r"bare TensorRT plan.*load_plan"):
        load_engine("m.plan")
    with pytest.raises(ArgumentError, match="load it with load_engine"):
        load_plan(entry.path)
    for content, words in ((b"", "is empty"), (b"text", "not a TensorRT plan"), (None, "truncated")):
        (tmp_path / "bad.plan").write_bytes(
            (tmp_path / "m.plan").read_bytes()[:-9] if content is None else content
        )
        with pytest.raises(CorruptEngineError, match=words):
            load_plan("bad.plan")


def test_build_writes_a_plan_and_warns_where_one_was_expected(tmp_path):
    model = scaling(tmp_path / "scale.onnx")
    done = tensoracle("build", model, "--plan", "m.plan", "-o", "m.engine")
    assert (done.status, "not a bare plan" in done.err) == (0, False)
    assert (tmp_path / "m.plan").read_bytes() in (tmp_path / "m.engine").read_bytes()[1:]
    assert "--plan FILE" in tensoracle("build", model, "--saveEngine=saved.engine").err
    assert (tmp_path / "saved.engine").read_bytes() == (tmp_path / "m.engine").read_bytes()
    for flags in (["--plan", model], ["--plan", "same", "-o", "same"]):
        assert tensoracle("build", model, *flags).status == 2


def test_a_bare_plan_runs_and_keeps_its_kernels_in_the_cache(run_affine, options, private_cache, tmp_path):
    build_engine(affine, **options).save_plan("m.plan")
    np.savez("x.npz", x=random_rows(3))
    run_affine(
        """
        from tensoracle.runtime.commands.program import main
        x = random_rows(3)
        with load_plan("m.plan", io={"y": "float32"}) as engine, engine.create_execution() as execution:
            assert all(np.allclose(execution.run({"x": x})["y"], 2 * x + 1, atol=1e-6) for _ in range(9))
            assert execution.statistics.replays and engine.profiles == [{"x": ROWS}]
            assert engine.entry.key == digest_file("m.plan")
            engine.entry.save_plan("again.plan")
        assert main(["run", "m.plan", "x.npz", "-o", "y.npz"]) == 0
        """
    )
    assert np.allclose(np.load("y.npz")["y"], 2 * random_rows(3) + 1, atol=1e-6)
    assert (tmp_path / "again.plan").read_bytes() == (tmp_path / "m.plan").read_bytes()
    assert not list(tmp_path.glob("*.kernels"))
    assert not active_backend().is_rtx or list(private_cache.glob("engines/plan.*.kernels"))


def test_latest_is_the_last_built_not_the_last_used(run_affine, options):
    first, second = (build_engine(affine, **options | {"graph_version": version}) for version in "12")
    os.utime(second.path, (1, 1))
    out, _ = run_affine("print(load_engine(name='affine', latest=True).entry.key)")
    assert out == second.key != first.key
    with pytest.raises(ArgumentError, match="give the name"):
        load_engine(key=first.key, latest=True)


@pytest.mark.gpu
def test_a_plan_that_tensorrt_built_alone_runs_and_is_measured(tmp_path):
    builder = trt.Builder(active_backend().logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    y = network.add_unary(network.add_input("x", trt.float32, (2, WIDTH)), trt.UnaryOperation.NEG).get_output(
        0
    )
    y.name = "y"
    network.mark_output(y)
    plan = bytes(builder.build_serialized_network(network, builder.create_builder_config()))
    (tmp_path / "theirs.engine").write_bytes(plan)
    assert np.array_equal(load_plan("theirs.engine")(x=random_rows(2))["y"], -random_rows(2))
    done = tensoracle("bench", "theirs.engine", "--duration", "0.1", "--warmup", "0.1")
    assert (done.status, "no checksum" in done.err) == (0, True), done
    with pytest.raises(SignatureError):
        load_plan("theirs.engine", io={"y": "int32"})
    (tmp_path / "other.plan").write_bytes(plan[:4] + b"\xff" * 12 + plan[16:])
    with pytest.raises(LoadError, match="A bare plan must be"):
        load_plan("other.plan")


@pytest.mark.gpu
def test_a_bare_plan_has_the_graphs_of_an_entry(mlp_engine):
    mlp_engine.entry.save_plan("mlp.plan")
    with load_plan("mlp.plan") as engine, engine.create_execution() as execution:
        assert all(close_to_mlp(execution.run({"x": random_rows(4)})["y"], random_rows(4)) for _ in range(20))
        assert execution.statistics.replays > 10


@pytest.mark.gpu
def test_a_bare_plan_with_a_shape_tensor_takes_its_range():
    sizes = Range((1, 1), (4, 6), (24, 24))
    build_engine(reshaped, name="r", inputs={"sizes": sizes}).save_plan("r.plan")
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    engine = load_plan("r.plan", value_ranges={"sizes": sizes})
    assert np.array_equal(engine(x=x, sizes=np.array([3, 8]))["y"], -x.reshape(3, 8))
    unaided = load_plan("r.plan")
    if "sizes" in unaided.profiles[0]:
        assert unaided.profiles == engine.profiles
    else:
        with pytest.raises(SignatureError, match="value_ranges"):
            unaided.create_execution()
