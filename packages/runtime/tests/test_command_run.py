"""The parts of `run` and `bench` that need no GPU."""

import resource
import time
from contextlib import ExitStack
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from onnx_models import scaling, tensoracle
from safetensors.numpy import save_file

from tensoracle.core import ArgumentError, FileError, Weights
from tensoracle.runtime import Range, TensorSpec
from tensoracle.runtime.commands.bench import choose_shapes, summarize, time_calls
from tensoracle.runtime.commands.input_files import list_inputs, read_inputs
from tensoracle.runtime.commands.output_files import write_outputs

VALUES = np.array([[1, -2, 0.5], [3, 4, 8]], np.float32)
OUTPUTS = {
    "file": VALUES.astype(ml_dtypes.float8_e4m3fn)[:1],
    "a/b:0": VALUES.astype(ml_dtypes.bfloat16),
    "mask": VALUES[0] > 0,
    "scalar": np.array(7, np.int64),
    "empty": np.zeros((0, 3), np.float16),
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(arguments, *, cast=False, partial=False, **dtypes):
    specs = {name: TensorSpec(np.dtype(dtype)) for name, dtype in dtypes.items()}
    with ExitStack() as stack:
        return read_inputs(list_inputs(arguments.split(), stack), specs, cast=cast, partial=partial)


@pytest.mark.parametrize("name", ["out.safetensors", "out.NPZ"])
def test_compare_reads_outputs_of_every_type(name):
    write_outputs(Path(name), OUTPUTS)
    expected = {key: a.astype(np.float32) if "float" in a.dtype.name else a for key, a in OUTPUTS.items()}
    save_file(expected, "expected.safetensors")
    result = tensoracle("compare", name, "expected.safetensors", "--atol", 0, "--rtol", 0)
    assert result.status == 0, result


def test_safetensors_keeps_each_type_and_byte():
    write_outputs(Path("out.safetensors"), OUTPUTS)
    found = dict(safetensors.deserialize(Path("out.safetensors").read_bytes()))
    for name, array in OUTPUTS.items():
        assert (bytes(found[name]["data"]), found[name]["shape"]) == (array.tobytes(), list(array.shape))
        assert Weights("out.safetensors")[name].dtype == array.dtype


@pytest.mark.parametrize("name", ["out.safetensors", "out.npz"])
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(name):
    Path(name).write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(FileError, match="too large"):
            write_outputs(Path(name), {"y": np.zeros(1 << 20, np.float32)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_inputs_come_from_several_kinds_of_file(caplog):
    np.savez_compressed("a.npz", a=VALUES.astype(">f4"), e=VALUES.astype(ml_dtypes.bfloat16), labels=[1])
    save_file({"b": VALUES}, "b.safetensors")
    np.save("c.npy", np.asfortranarray(VALUES))
    dtypes = dict.fromkeys("abcd", np.float32) | {"e": ml_dtypes.bfloat16}
    found = read("a.npz b.safetensors c.npy d=c.npy", **dtypes)
    assert {name: array.dtype for name, array in found.items()} == dtypes
    assert all((array == VALUES).all() for array in found.values())
    assert "no input 'labels'" in caplog.text
    assert list(read("c.npy", pixels=np.float32)) == ["pixels"]
    assert list(read("b.safetensors", partial=True, b=np.float32, z=np.float32)) == ["b"]
    with pytest.raises(ArgumentError, match="needs 'z' too; the input files hold 'b'"):
        read("b.safetensors", partial=True, z=np.float32)
    with pytest.raises(ArgumentError, match="both give the input 'b'"):
        read("b.safetensors b=c.npy", b=np.float32)


def test_types_change_only_when_asked_and_never_wrap():
    np.savez("x.npz", x=[0.1, 2.0])
    with pytest.raises(ArgumentError, match="is float64, and the engine takes float16; pass --cast"):
        read("x.npz", x=np.float16)
    assert read("x.npz", cast=True, x=np.float16)["x"].tolist() == np.float16([0.1, 2]).tolist()
    for values, dtype in (
        ([0.5], np.int32),
        ([2**31], np.int32),
        ([-1], np.uint8),
        ([2], bool),
        ([1e6], np.float16),
    ):
        np.savez("x.npz", x=values)
        with pytest.raises(ArgumentError, match="cannot represent"):
            read("x.npz", cast=True, x=dtype)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("name", ["x.npz", "x.npy"])
def test_nothing_is_unpickled(name):
    (np.savez if name.endswith("z") else np.save)(name, np.array([Trap()]))
    with pytest.raises(ArgumentError, match="pickled"):
        read(name, x=np.float32)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("run e x.npz", 2, "--output"),
        ("run e x.npz -o y.txt", 2, ".safetensors or .npz"),
        ("run e -o x.npz x.npz", 2, "also an input"),
        ("run m.onnx x.npz -o y.npz", 2, "tensoracle build"),
        ("run e absent.npz -o y.npz", 1, "does not exist"),
        ("run e m.onnx -o y.npz", 1, "not a .npy, .npz or .safetensors file"),
        ("run e x.npz -o absent/y.npz", 1, "there is no folder"),
        ("run absent.engine x.npz -o y.npz", 1, "absent.engine"),
        ("run absent x.npz -o y.npz", 1, "no entry named 'absent'"),
        ("bench ABCDEF", 1, "no entry with key 'abcdef'"),
        ("bench x.npz", 1, "not a"),
        ("bench e --duration nan", 2, "above 0"),
        ("bench e --iterations 0", 2, "above 0"),
        ("bench e --iterations 5 --duration 1", 2, "not both"),
        ("bench e --shapes x:1/2/3", 2, "one shape"),
    ],
)
def test_a_failure_is_a_message_and_an_exit_code(arguments, status, words):
    np.savez("x.npz", x=VALUES)
    scaling(Path("m.onnx"))
    result = tensoracle(*arguments.split())
    assert (result.status, result.out) == (status, "")
    assert words in result.err
    assert not Path("y.npz").exists()


def test_percentiles_are_numpys_nearest_ranks():
    for count in (1, 10, 101, 1000):
        seconds = np.random.default_rng(count).random(count)
        found = summarize(seconds)
        expected = np.percentile(1000 * seconds, [0, 50, 90, 95, 99, 100], method="inverted_cdf")
        assert list(found.values()) == pytest.approx([*expected, 1000 * seconds.mean()])


def test_calls_go_on_until_both_the_time_and_the_count_are_reached():
    assert len(time_calls(lambda: None, 0, 7)) == 7
    seconds = time_calls(lambda: time.sleep(0.002), 0.02, 1)
    assert min(seconds) >= 0.002
    assert sum(seconds[:-1]) < 0.02 <= sum(seconds)


def test_shapes_not_given_come_from_the_profile_that_takes_the_others():
    specs = {"a": TensorSpec(shape=(-1,)), "b": TensorSpec(shape=(-1,)), "c": TensorSpec(shape=(3,))}
    profiles = [dict.fromkeys("ab", Range((low,), (low + 1,), (low + 2,))) for low in (1, 10)]
    assert choose_shapes(specs, profiles, {}) == {"a": (2,), "b": (2,), "c": (3,)}
    assert choose_shapes(specs, profiles, {"a": (12,)}) == {"a": (12,), "b": (11,), "c": (3,)}
    with pytest.raises(ArgumentError, match="inputs are 'a', 'b', 'c'"):
        choose_shapes(specs, profiles, {"z": (1,)})
