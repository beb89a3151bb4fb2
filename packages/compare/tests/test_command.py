import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tensoracle.compare import compare_files
from tensoracle.compare.command import main
from tensoracle.core import TensoracleError

REFERENCE = {"logits": np.linspace(-2, 2, 24, dtype=np.float32).reshape(4, 6), "ids": np.arange(5)}
CANDIDATE = {"logits": REFERENCE["logits"].astype(np.float16), "ids": np.arange(5, dtype=np.int32)}
LOOSE, TIGHT = ["--atol", "1e-2", "--rtol", "0"], ["--atol", "1e-6", "--rtol", "0"]


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for side, tensors in (("a", CANDIDATE), ("b", REFERENCE)):
        np.savez(f"{side}.npz", **tensors)
        np.savez_compressed(f"{side}.small.npz", **tensors)
        save_file(tensors, f"{side}.safetensors")
        os.mkdir(side)
        for name, array in tensors.items():
            np.save(f"{side}/{name}.npy", np.asfortranarray(array))


@pytest.mark.parametrize("left", ["a.npz", "a.small.npz", "a.safetensors", "a"])
@pytest.mark.parametrize("right", ["b.npz", "b.safetensors", "b"])
def test_every_form_meets_every_other(left, right, capsys):
    assert main([left, right, *TIGHT]) == 1
    capsys.readouterr()
    assert main([left, right, *LOOSE, "--json"]) == 0
    outputs = json.loads(capsys.readouterr().out)["outputs"]
    error = np.abs(CANDIDATE["logits"].astype(float) - REFERENCE["logits"]).max()
    assert outputs["logits"]["comparison"]["max_absolute_error"] == error
    assert outputs["ids"]["comparison"]["mismatch_count"] == 0


def test_the_table_and_the_names_on_one_side(capsys):
    np.savez("c.npz", logits=CANDIDATE["logits"], **{"new\x1b[2J": np.ones(1)})
    assert main(["c.npz", "b.npz"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split()[:3] == ["logits", "4x6", "float16/float32"]
    assert lines[3:5] == ["only in the candidate: new\\x1b[2J", "only in the reference: ids"]
    assert lines[-1].startswith("FAIL: 1 compared, 0 failed, 2 on one side only, 1 only measured")
    assert main(["c.npz", "b.npz", "--allow-missing"]) == 0


def test_lone_arrays_meet_whatever_their_names():
    np.save("other.npy", REFERENCE["logits"])
    np.savez("one.npz", REFERENCE["logits"])
    assert list(compare_files("a/logits.npy", "other.npy").outputs) == ["other"]
    assert list(compare_files("one.npz", "other.npy").outputs) == ["arr_0"]


def test_two_folders_keep_their_files_apart():
    for side, tensors in (("a", CANDIDATE), ("b", REFERENCE)):
        os.mkdir(f"{side}-elsewhere")
        os.symlink(f"../{side}-elsewhere", f"{side}/step1")
        np.savez(f"{side}/step1/out.npz", **tensors)
        Path(side, "notes.txt").write_text("hello")
        Path(side, "._ids.npy").write_bytes(b"\0\5\x16\7")
    assert set(compare_files("a", "b").outputs) == {"ids", "logits", "step1/out/ids", "step1/out/logits"}
    with pytest.raises(ValueError, match="both give a tensor named"):
        compare_files("a", "b.npz")


def test_limits_for_one_name():
    assert main(["a", "b", *TIGHT, "--tolerance", "log*:atol=0.01"]) == 0
    assert main(["a", "b", *LOOSE, "--tolerance", "logits:max-relative-l2=1e-9"]) == 1


def test_json_stays_valid_with_nonfinite_values(capsys):
    np.save("nan.npy", [1, np.nan])
    assert main(["nan.npy", "nan.npy", "--json"]) == 1
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    first = report["outputs"]["nan"]["comparison"]["first_nonfinite"]
    assert first == {"index": [1], "candidate": "nan", "reference": "nan"}
    assert main(["nan.npy", "nan.npy", "--allow-matching-nonfinite"]) == 0


def test_bfloat16_saved_by_numpy_needs_its_type_named(capsys):
    np.save("bf16.npy", REFERENCE["logits"].astype(ml_dtypes.bfloat16))
    assert main(["bf16.npy", "b/logits.npy", *LOOSE]) == 1
    assert "--void-dtype bfloat16" in capsys.readouterr().err
    assert main(["bf16.npy", "b/logits.npy", *LOOSE, "--void-dtype", "bfloat16"]) == 0


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled(capsys):
    objects = np.array([MakesAFolder()])
    np.save("objects.npy", objects)
    np.savez("objects.npz", x=objects)
    Path("pickle.npy").write_bytes(pickle.dumps(objects))
    for name in ("objects.npy", "objects.npz", "pickle.npy"):
        assert main([name, name]) == 1
        assert "never loaded" in capsys.readouterr().err
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("name", ["b/logits.npy", "b.npz", "b.small.npz", "b.safetensors"])
def test_cut_files_are_refused_and_changed_bytes_never_crash(name):
    content, damaged = Path(name).read_bytes(), Path("damaged" + Path(name).suffix)
    for at in range(0, len(content), 3):
        damaged.write_bytes(content[:at])
        with pytest.raises(TensoracleError, match="damaged"):
            compare_files(damaged, name)
        damaged.write_bytes(content[:at] + bytes([content[at] ^ 0x51]) + content[at + 1 :])
        assert main([str(damaged), name]) in (0, 1)


def test_paths_without_tensors_are_named(capsys):
    os.mkdir("empty")
    Path("text.npy").write_text("1,2,3")
    Path("lfs.npz").write_text("version https://git-lfs.github.com/spec/v1\n")
    causes = {
        "gone.npy": "does not exist",
        "empty": "holds no tensors",
        "text.npy": "not a .npy",
        "lfs.npz": "LFS",
    }
    for name, cause in causes.items():
        assert main([name, "b"]) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        ["--atol", "1"],
        ["--atol", "nan", "--rtol", "0"],
        ["--min-cosine", "2"],
        ["--tolerance", "logits"],
        ["--tolerance", "logits:atoll=1"],
        ["--plot", "errors.doc"],
        ["--void-dtype", "half-ish"],
    ],
)
def test_wrong_usage_exits_with_2(flags):
    with pytest.raises(SystemExit, match="2"):
        main(["a", "b", *flags])


def test_the_dispatcher_and_the_module_run_the_command():
    for start in (["tensoracle.core.command", "compare"], ["tensoracle.compare"]):
        done = subprocess.run(
            [sys.executable, "-m", *start, "a", "b", *TIGHT], capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (1, "")
        assert "are outside atol=1e-06" in done.stdout


def test_a_plot_without_matplotlib_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="2"):
        main(["a", "b", "--plot", "errors.png"])
    assert "tensoracle-compare[plot]" in capsys.readouterr().err


def test_the_plot_shows_each_kind_of_tensor():
    pytest.importorskip("matplotlib")
    np.savez("c.npz", **CANDIDATE, scalar=np.nan, **{"$x^$": [True]})
    np.savez("d.npz", **REFERENCE, scalar=1.0, **{"$x^$": [False]})
    assert main(["c.npz", "d.npz", *TIGHT, "--plot", "errors.svg"]) == 1
    picture = Path("errors.svg").read_text()
    for title in ("logits (4, 6): FAIL", "ids (5,)", "$x^$ (1,): FAIL", "red: NaN or infinity"):
        assert title in picture


def test_one_wrong_element_in_a_million_shows_in_the_histogram_and_on_the_map():
    pytest.importorskip("matplotlib")
    from tensoracle.compare.plot import profile_errors

    reference = np.zeros((4, 256, 1024), np.float32)
    candidate = reference.copy()
    candidate[3, 255, 8], candidate[0, 0, 0], reference[0, 0, 0] = 0.5, -np.inf, -np.inf
    profile = profile_errors(candidate, reference, accept_matching=True)
    assert np.argwhere(profile.cells).tolist() == [[127, 1]]
    (used,) = np.flatnonzero(profile.histogram)
    assert profile.edge(used) <= 0.5 < profile.edge(used + 1)
    assert profile_errors(candidate, reference, accept_matching=False).cells[0, 0] == np.inf
