"""What other tools save, and folders with files that cannot be read."""

import base64
import io
import json
import os
import pickle
import resource
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tensoracle.compare import compare_files
from tensoracle.compare.command import main
from tensoracle.core import ArgumentError

LOGITS, IDS = np.linspace(-2, 2.5, 10, dtype=np.float32).reshape(2, 5), np.arange(4)
WRONG = LOGITS + np.float32(0.5) * (np.arange(10).reshape(2, 5) == 7)
EXACT = {"atol": 0, "rtol": 0}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("reference.npz", logits=LOGITS, ids=IDS)
    for side in "ab":
        os.mkdir(side)
        np.save(f"{side}/ids.npy", IDS)


def errors(*sides, **options):
    outputs = compare_files(*sides, **EXACT, **options).outputs
    return {
        name: verdict.comparison.worst and verdict.comparison.worst.index for name, verdict in outputs.items()
    }


def encoded(array):
    file = io.BytesIO()
    np.save(file, array)
    return {"array": base64.b64encode(file.getvalue()).decode(), "polygraphy_class": "ndarray"}


def polygraphy(path, runs):
    def iteration(runner, arrays):
        outputs = {
            name: {"values": encoded(one), "polygraphy_class": "LazyArray"} for name, one in arrays.items()
        }
        return {
            "outputs": outputs,
            "runtime": None,
            "runner_name": runner,
            "polygraphy_class": "IterationResult",
        }

    runs = [[runner, [iteration(runner, one) for one in iterations]] for runner, iterations in runs.items()]
    Path(path).write_text(json.dumps({"lst": runs, "polygraphy_class": "RunResults"}, indent=4))
    return path


def trtexec(path, **outputs):
    """As its C++ streams print it."""
    items = (
        f'{{ "name" : "{name}"\n  , "dimensions" : "{shape}"\n  , "values" : [ {values} ]\n  }}\n'
        for name, (shape, values) in outputs.items()
    )
    Path(path).write_text("[\n  " + ", ".join(items) + "]\n")
    return path


def test_polygraphys_outputs_meet_a_reference():
    saved = polygraphy("out.json", {"onnxrt": [{"logits": LOGITS, "ids": IDS}]})
    assert errors(saved, "reference.npz") == {"logits": None, "ids": None}


def test_each_of_polygraphys_runners_meets_the_other_side():
    runs = {"trt-runner-N0-01/02/26-10:00:00": [{"logits": WRONG}], "onnxrt": [{"logits": LOGITS}]}
    assert errors(polygraphy("out.json", runs), "reference.npz") == {
        "trt-runner-N0/logits": (1, 2),
        "onnxrt/logits": None,
    }


def test_polygraphys_iterations_meet_in_order_and_its_inputs_are_read():
    saved = polygraphy("out.json", {"trt": [{"x": LOGITS}, {"x": WRONG}]})
    Path("inputs.json").write_text(json.dumps([{"x": encoded(LOGITS)}] * 2))
    assert errors(saved, "inputs.json") == {"0/x": None, "1/x": (1, 2)}


def test_pickles_in_polygraphys_file_are_never_loaded():
    saved = polygraphy("out.json", {"trt": [{"logits": np.array([print])}]})
    torch = {"tensor": base64.b64encode(pickle.dumps(print)).decode()}
    Path("torch.json").write_text(
        json.dumps({"outputs": {"logits": {"values": torch}}, "runner_name": "trt"})
    )
    for path in (saved, "torch.json"):
        with pytest.raises(ArgumentError, match="never loaded"):
            compare_files(path, "reference.npz")


def test_trtexecs_outputs_take_the_other_sides_kind():
    mask, special = np.array([True, False]), np.array([np.nan, np.nan, np.inf, -np.inf, 1e-5], "f4")
    np.savez("all.npz", logits=LOGITS, ids=IDS, mask=mask, whole=np.float16(3), nan_inf=special)
    saved = trtexec(
        "out.json",
        logits=("2x5", ", ".join(f"{value:g}" for value in WRONG.flat)),
        ids=("4", "0, 1, 2, 4"),
        mask=("2", "1, 0"),
        whole=("", "3"),
        nan_inf=("5", "nan, -nan, inf, -inf, 1e-05"),
    )
    expected = {"logits": (1, 2), "ids": (3,), "mask": None, "whole": None, "nan_inf": None}
    assert errors(saved, "all.npz", allow_matching_nonfinite=True) == expected
    logits = compare_files(saved, "all.npz", **EXACT).outputs["logits"].comparison
    assert (logits.outside_tolerance_count, logits.max_absolute_error) == (1, 0.5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[{"name": "logits", "dimensions": "2x5", "values": [1, 2]}]', "do not fill"),
        ('[{"name": "logits", "dimensions": "1", "values": ["1"]}]', "not all numbers"),
        ('[{"name": "logits", "dimensions": "2x5", "values": [1, ', "damaged JSON"),
        ('{"lst": [["trt", [3]]]}', "damaged JSON"),
        ('{"lst": [["trt", [{"outputs": {"logits": {"array": "?"}}}]]]}', "damaged"),
        ('{"hidden_size": 8}', "Polygraphy or trtexec"),
    ],
)
def test_other_json_is_refused_with_the_cause(text, cause):
    Path("out.json").write_text(text)
    with pytest.raises(ArgumentError, match=cause):
        compare_files("out.json", "reference.npz")


def test_a_dump_takes_its_type_and_shape_from_the_other_side():
    WRONG.tofile("a/logits.bin")
    np.save("b/logits.npy", LOGITS)
    for sides in (("a", "b"), ("b", "a"), ("a", "reference.npz")):
        assert errors(*sides) == {"ids": None, "logits": (1, 2)}
    os.rename("a/logits.bin", "out.raw")
    assert errors("out.raw", "b/logits.npy") == {"logits": (1, 2)}


def test_flags_describe_a_dump(capsys):
    WRONG.astype(ml_dtypes.bfloat16).tofile("a/logits.bin")
    LOGITS.astype(ml_dtypes.bfloat16).tofile("b/logits.bin")
    assert errors("a", "b", raw_dtype="bf16")["logits"] == (7,)
    flags = ["--raw-dtype", "int8", "--raw-dtype", "log*:bfloat16", "--raw-shape=logits:-1x5"]
    assert main(["a", "b", *flags, "--atol", "0", "--rtol", "0"]) == 1
    assert "the largest error is at [1, 2]" in capsys.readouterr().out
    with pytest.raises(ArgumentError, match=r"20 bytes, so it is not float32 \(2, 5\).*--raw-dtype"):
        compare_files("a", "reference.npz")
    assert errors("a", "reference.npz", raw_dtype=ml_dtypes.bfloat16)["logits"] == (1, 2)
    with pytest.raises(ArgumentError, match="--raw-dtype"):
        compare_files("a/logits.bin", "b/logits.bin")


@pytest.mark.parametrize("file", ["out.bin", "a/_head_y_0.bin"])
def test_a_rule_may_name_a_dump_as_the_other_side_does(file):
    WRONG.astype(ml_dtypes.bfloat16).tofile(file)
    np.savez("half.npz", **{"/head/y:0": LOGITS.astype("f2")})
    sides = file.partition("/")[0], "half.npz"
    for name in ("/head/y:0", "/head/*", Path(file).stem):
        assert errors(*sides, raw_dtype={name: "bf16"}) == {"/head/y:0": (1, 2)}
    for rule in ({"raw_dtype": {"head": "bf16"}}, {"raw_shape": {"head": (5, 2)}}):
        with pytest.raises(ArgumentError, match="for 'head', but no such raw dump among '/head/y:0'"):
            compare_files(*sides, **rule)


def test_trtexecs_dumps_describe_themselves():
    WRONG.astype("f2").tofile("a/_head_out_0.output.2.5.fp16.raw")
    np.savez("named.npz", **{"/head/out:0": LOGITS, "ids": IDS})
    assert errors("a", "named.npz") == {"/head/out:0": (1, 2), "ids": None}


@pytest.mark.parametrize("start", [b"\x80\x02\0\0", b"\0\0\0\0\0\0\0\0{\0\0\0", b"[{ 1"])
def test_a_dump_may_start_like_another_format(start):
    Path("out.bin").write_bytes(start)
    np.save("out.npy", np.frombuffer(start, "i4"))
    assert errors("out.bin", "out.npy") == {"out": None}


@pytest.mark.parametrize(
    ("name", "left", "right", "passes"),
    [
        ("logits.bin", b"1234", b"1235", False),
        ("logits.bin", b"1234", b"1234", True),
        ("step/logits.txt", b"1", b"2", False),
        ("out.json", b'{"y": 1}', b'{"y": 2}', False),
        ("out.pt", b"\x80", None, False),
        ("run.log", b"10:00", b"10:01", True),
        ("config.json", None, b"{}", True),
    ],
)
def test_an_unread_file_is_named_and_is_in_the_verdict(capsys, name, left, right, passes):
    for side, content in (("a", left), ("b", right)):
        if content:
            Path(side, name).parent.mkdir(exist_ok=True)
            Path(side, name).write_bytes(content)
    assert main(["a", "b"]) == (0 if passes else 1)
    out = capsys.readouterr().out
    assert f"not read: {name} (" in out
    assert f"{'PASS' if passes else 'FAIL'}: 1 compared, 0 failed, 1 file not read" in out
    assert main(["a", "b", "--allow-unread", "--json"]) == 0
    assert [one["name"] for one in json.loads(capsys.readouterr().out)["unread"]] == [name]


def test_more_archives_than_descriptors():
    for number in range(150):
        np.savez(f"a/{number}.npz", x=IDS, y=IDS + number)
        np.savez(f"b/{number}.npz", x=IDS, y=IDS + min(number, 148))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * len(os.listdir("/proc/self/fd")) + 30, limits[1]))
    try:
        found = errors("a", "b")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (len(found), [name for name in found if found[name]]) == (301, ["149/y"])


def test_a_pipe_or_a_dead_link_in_a_folder_is_only_unread():
    os.symlink("gone", "a/config.json")
    for side in "ab":
        os.mkfifo(f"{side}/stream.bin")
    unread = compare_files("a", "b").unread
    assert [(one.name, one.state) for one in unread] == [
        ("config.json", "only in the candidate"),
        ("stream.bin", "different"),
    ]


def test_links_to_folders_are_followed_but_not_in_circles():
    for side in "ab":
        os.mkdir(f"{side}/step")
        np.save(f"{side}/step/x.npy", IDS)
        os.symlink("step", f"{side}/latest")
        os.symlink("..", f"{side}/step/run")
    assert list(errors("a", "b")) == ["ids", "latest/x", "step/x"]


def test_a_zipped_folder_does_not_pass_on_its_npy_files_alone():
    Path("a/run.log").write_text("10:00")
    assert errors(shutil.make_archive("a", "zip", "a"), "b") == {"ids": None}
    WRONG.tofile("a/logits.bin")
    LOGITS.tofile("b/logits.bin")
    with pytest.raises(ArgumentError, match=r"a\.zip' also holds 'logits\.bin'.*unpack"):
        compare_files(*(shutil.make_archive(side, "zip", side) for side in "ab"))
