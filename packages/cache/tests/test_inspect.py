"""list, show, diff, verify and dir."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from tensoracle.cache import Cache, Difference, SampleVerdict
from tensoracle.cache.display import format_target
from tensoracle.core import ArgumentError, CacheMissError, CorruptEngineError, digest_file


def test_a_cache_that_does_not_exist_is_empty_and_is_not_created(run, private_cache):
    assert run("dir").out == f"{private_cache}\n"
    assert run("list", "--json").json()["entries"] == []
    assert [run(*words).code for words in (["list"], ["prune", "--max-size", "0"])] == [0, 0]
    assert not private_cache.exists()


def test_verify_fails_for_a_folder_that_is_not_there(run, private_cache, tmp_path, monkeypatch):
    assert f"no cache folder '{private_cache}'" in run("verify").err
    assert run("verify", "--cache-dir", tmp_path).code == 0
    monkeypatch.setenv("TENSORACLE_CACHE_LAYERS", str(tmp_path))
    assert [run("verify").code, run("verify", "--cache-dir", tmp_path / "typo").code] == [0, 1]
    monkeypatch.setenv("TENSORACLE_CACHE_LAYERS", str(tmp_path / "typo"))
    assert run("verify", "--cache-dir", tmp_path).code == 1


def test_shared_options_go_before_or_after_the_command(run, tmp_path):
    assert run("--json", "--cache-dir", tmp_path, "dir").json() == {"path": str(tmp_path), "layers": []}
    assert run("dir", "--json", "--cache-dir", tmp_path).json() == {"path": str(tmp_path), "layers": []}


def test_a_cache_that_is_a_file_is_named(run, tmp_path):
    (tmp_path / "file").touch()
    result = run("list", "--cache-dir", tmp_path / "file")
    assert result.code == 1
    assert "Not a directory" in result.err


def test_list_gives_each_entrys_facts(cache, build, side_file, run):
    entry = build("bert", days=3, compute_capabilities=[86, 89])
    kernels = side_file(entry)
    (listed,) = cache.entries()
    assert (listed.name, listed.key, listed.path, listed.side_files) == (
        "bert",
        entry.key,
        entry.path,
        (kernels,),
    )
    assert listed.size == entry.path.stat().st_size + kernels.stat().st_size
    assert listed.last_use.timestamp() == pytest.approx(time.time() - 3 * 86400, abs=60)
    row = run("list").out.splitlines()[1].split()
    assert row[:5] == ["bert", entry.key[:12], "sm86,89", "rtx", entry.identity["backend"]["version"]]
    assert row[-3:] == ["3", "d", "ago"]
    assert run("list", "--json").json()["entries"][0]["target"] == {"compute_capabilities": [86, 89]}


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ({"name": "NVIDIA H200", "compute_capability": 90}, "H200"),
        ({"name": "NVIDIA RTX PRO 6000 Blackwell Workstation Edition"}, "RTX PRO 6000 ..."),
        ({"compute_capability": 90}, "sm90"),
        ({"min_compute_capability": 80}, "sm80+"),
    ],
)
def test_targets_are_short(target, text):
    assert format_target(target) == text


def test_a_hit_moves_the_time_of_use_and_no_command_does(cache, build, worker, run, snapshot):
    first, second = build("a", days=5), build("b", days=5)
    before = snapshot(cache.path)
    for words in (["list"], ["show", "a"], ["diff", first.key, second.key], ["verify"]):
        assert run(*words).code == 0
    assert snapshot(cache.path) == before
    worker.build("a")
    assert [time.time() - entry.last_use.timestamp() < 60 for entry in cache.entries()] == [True, False]


def test_output_fits_80_columns_and_cuts_no_name(build, run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    name = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    build(name, days=400, compute_capabilities=[80, 86, 89, 120])
    build("模型")
    for words in (["list"], ["prune", "--max-size", "0", "--dry-run"], ["show", name]):
        lines = [line for line in run(*words).out.splitlines() if "/cache" not in line]
        assert max(map(len, lines)) <= 80
        assert any(name in line for line in lines)


def test_names_are_printed_as_text(cache, build, run):
    name = "[red]a[/red]\x1b[2J\n\u202e"
    entry, other = build(name), build("plain")
    for words in (["list"], ["show", entry.key], ["remove", entry.key, "--dry-run"]):
        assert r"[red]a[/red]\x1b[2J\n\u202e" in run(*words).out
    assert run("diff", entry.key, other.key).out.replace("\n", "").isprintable()
    assert run("show", entry.key, "--json").json()["name"] == name


def test_show_gives_the_identity_io_limit_and_weights(cache, build, run, verdict, tmp_path):
    weights = tmp_path / "model.safetensors"
    save_file({"factor": np.ones((1, 4), np.float32)}, weights)
    entry = build("bert", weights=weights, workspace_limit=1 << 30)
    verdict(entry, False)
    verdict(entry, True, offset=1, tag="f" * 16)
    digest = digest_file(weights)
    weights.unlink()
    details = cache.show(entry.key[:6].upper())
    assert (details.identity, details.workspace_limit, details.weights) == (
        entry.identity,
        1 << 30,
        (weights,),
    )
    assert details.verdicts == (SampleVerdict("Test GPU", passed=False),)
    out = " ".join(run("show", "bert").out.split())
    for fact in (
        entry.key,
        digest,
        str(weights),
        "at most 1.0 GiB",
        "x float32 (-1, 4)",
        "inputs.x.max (8, 4)",
    ):
        assert fact in out


def test_an_engine_file_is_shown_wherever_it_is(cache, build, side_file, tmp_path):
    entry = build("bert")
    copy = shutil.copy(entry.path, tmp_path / "copy.engine")
    assert cache.show(str(copy)).key == entry.key
    assert [result.problem for result in cache.verify(copy)] == [None]
    with pytest.raises(CorruptEngineError, match="holds 'kernels', not an engine"):
        cache.show(side_file(entry))


def test_diff_says_what_a_miss_says(cache, build, run):
    small, large = build("bert"), build("bert", batch=16)
    assert cache.diff(small.key[:8], large.key[:8]) == [Difference("inputs.x.max", "(8, 4)", "(16, 4)")]
    assert run("diff", small.key, large.key).out == large.reason + "\n"
    assert cache.diff(small.key, small.path) == []


def test_a_selector_must_single_out_an_entry(cache, build, run):
    keys = [build("bert", batch=batch).key for batch in range(2, 19)]
    shared = next(key[0] for key in keys if sum(other[0] == key[0] for other in keys) > 1)
    for selector in ("bert", shared):
        with pytest.raises(ArgumentError, match="single one out"):
            cache.show(selector)
    with pytest.raises(ArgumentError):
        cache.remove("")
    with pytest.raises(CacheMissError, match="'gpt'"):
        cache.remove("bert", "gpt")
    assert run("remove", shared).code == 1
    assert len(cache.entries("bert")) == 17
    named = build(shared)
    assert cache.show(shared).key == named.key


@pytest.mark.parametrize("damage", ["empty", "truncated", "header", "plan", "swapped", "side"])
def test_verify_finds_damage_and_repairs_nothing(cache, build, run, flip, side_file, snapshot, damage):
    sound, entry = build("sound"), build("bad")
    path = side_file(entry) if damage == "side" else entry.path
    if damage in ("empty", "truncated"):
        os.truncate(path, 0 if damage == "empty" else 5000)
    elif damage == "swapped":
        shutil.copy(sound.path, path)
    else:
        flip(path, 100 if damage == "header" else 4100)
    before = snapshot(cache.path)
    assert [result.path for result in cache.verify() if result.problem] == [path]
    result = run("verify")
    assert result.code == 1
    assert path.name[:40] in result.out
    assert run("verify", "sound").code == 0
    assert ("(unreadable)" in run("list").out) == (damage not in ("plan", "side"))
    assert snapshot(cache.path) == before


def test_verify_checks_plugin_libraries(cache):
    library = cache.path / "plugins" / f"{'0' * 64}.so"
    library.parent.mkdir(parents=True)
    library.write_bytes(b"library")
    assert "does not have the digest" in cache.verify()[0].problem
    library.rename(library.with_stem(digest_file(library)))
    assert cache.verify()[0].problem is None


def test_layers_are_listed_first_and_cannot_be_removed(cache, build, run, tmp_path, monkeypatch):
    baked = build("baked", cache_dir=tmp_path / "layer")
    build("own")
    monkeypatch.setenv("TENSORACLE_CACHE_LAYERS", str(tmp_path / "layer"))
    assert [(entry.name, entry.read_only) for entry in Cache().entries()] == [("baked", True), ("own", False)]
    assert len(Cache(cache_layers=[]).entries()) == 1
    result = run("remove", "baked")
    assert result.code == 1
    assert "read-only layer" in result.err
    assert baked.path.exists()


def test_the_command_loads_neither_tensorrt_nor_the_runtime(build):
    build("bert")
    script = (
        "import sys; from tensoracle.core.command import main; main(['cache', 'list']); "
        "print([name for name in sys.modules if name.startswith(('tensorrt', 'tensoracle.runtime', 'fsspec'))])"
    )
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "bert" in out
    assert out.endswith("[]\n")


def test_show_takes_a_file_of_any_name_and_says_what_a_bare_plan_is(build, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    entry = build("m")
    (tmp_path / "copy.trt").write_bytes(entry.path.read_bytes())
    (tmp_path / "m").write_text("a file with an entry's name")
    entry.save_plan("m.plan")
    assert (
        run("show", "copy.trt", "--json").json()["key"]
        == run("show", "m", "--json").json()["key"]
        == entry.key
    )
    assert "is a bare TensorRT plan" in run("show", "m.plan").err
