"""The remote tier, against moto's S3 server on loopback, and against a folder."""

import json
import logging
import os
import pty
import random
import subprocess
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tensoracle.cache import Cache, Remote, RemoteError
from tensoracle.core import ArgumentError, CacheMissError, CorruptEngineError, SampleCheckError

fsspec = pytest.importorskip("fsspec")
VERSION_1 = Path(__file__).parent / "data" / "version_1.toa"
pytestmark = pytest.mark.usefixtures("refusing_endpoint")


def stored(store):
    return {
        path.removeprefix(store.root + "/"): store.fs.cat_file(path) for path in store.fs.find(store.root)
    }


def files(cache):
    return stored(SimpleNamespace(fs=fsspec.filesystem("file"), root=str(cache.path)))


def test_two_caches_share_one_build(s3, worker, start, other):
    def report(**environment):
        out, err = start("build_and_report", "bert", TENSORACLE_REMOTE=s3.url, **environment).communicate()
        assert err == ""
        return json.loads(out)

    first = report(TENSORACLE_REMOTE_PUSH="1")
    second = report(TENSORACLE_CACHE_DIR=str(other.path), TENSORACLE_NO_BUILD="1")
    assert first["built"]
    assert second == {"key": first["key"], "built": False, "reason": "fetched"}
    assert files(other) == stored(s3)


def test_push_list_and_pull_by_hand(
    store, cache, other, build, side_file, verdict, run, snapshot, monkeypatch
):
    entry = build("org/bert", days=9, compute_capabilities=[89])
    build("org_bert")
    cache.import_archive(VERSION_1)
    side_file(entry, data=b"few")
    check = verdict(entry, True)
    monkeypatch.setenv("TENSORACLE_REMOTE", store.url)
    assert run("list", "--remote").out == f"0 entries, 0 B, in {store.url}\n"
    before = snapshot(cache.path)
    assert run("push", "--all").out.endswith("3 entries pushed\n")
    assert snapshot(cache.path) == before
    check.unlink()
    assert stored(store) == files(cache)

    row = next(line.split() for line in run("list", "--remote").out.splitlines() if entry.key[:12] in line)
    assert (row[0], row[2], row[-2:]) == ("org/bert", "sm89", ["just", "now"])
    assert run("pull", "org/bert", "--cache-dir", other.path).code == 0
    assert [pulled.key for pulled in other.entries()] == [entry.key]
    assert "already there" in run("pull", "--all", "--cache-dir", other.path).out
    assert files(other) == files(cache)
    assert "has the name 'gpt'" in run("pull", "gpt").err

    kernels = side_file(entry, data=b"few, and more")
    assert [one.size for one in Remote().push(cache, entry.key)] == [kernels.stat().st_size]
    assert [one.size for one in Remote().pull(other, entry.key[:8])] == [kernels.stat().st_size]
    assert [one.size for one in Remote().push(cache, entry.key)] == [0]


def test_a_file_of_many_blocks_arrives_whole(store, cache, other, plugin_entry, tmp_path):
    library = tmp_path / "large.so"
    library.write_bytes(random.Random(0).randbytes((21 << 20) + 1))
    plugin_entry("large", library)
    Remote(store.url).push(cache)
    Remote(store.url).pull(other)
    assert next(other.path.glob("plugins/*.so")).read_bytes() == library.read_bytes()


def test_an_interrupted_upload_leaves_nothing(store, cache, plugin_entry, tmp_path, monkeypatch):
    library = tmp_path / "large.so"
    library.write_bytes(bytes(9 << 20))
    plugin_entry("large", library)

    def interrupt(message, *arguments):
        if message.startswith("still"):
            raise KeyboardInterrupt

    monkeypatch.setattr("tensoracle.cache.progress._LOG_EVERY_SECONDS", 0)
    monkeypatch.setattr(logging.getLogger("tensoracle"), "info", interrupt)
    with pytest.raises(KeyboardInterrupt):
        Remote(store.url).push(cache)
    assert stored(store) == {}
    if hasattr(store, "bucket"):
        assert store.fs.list_multipart_uploads(store.bucket) == []


def test_a_build_pushes_only_when_asked_and_a_hit_never(folder, build, monkeypatch):
    monkeypatch.setenv("TENSORACLE_REMOTE", folder.url)
    build("unasked")
    build("unasked", push=True)
    monkeypatch.setenv("TENSORACLE_REMOTE_PUSH", "yes")
    build("refused", push=False)
    build("private", remote=False)
    assert stored(folder) == {}
    entry = build("asked", remote=Path(folder.url))
    assert stored(folder) == {f"engines/{entry.path.name}": entry.path.read_bytes()}


def test_a_miss_in_the_remote_is_quiet(s3, build, warnings):
    with pytest.raises(CacheMissError, match="building is forbidden"):
        build("bert", remote=s3.url, no_build=True)
    assert build("bert", remote=s3.url).built
    assert warnings() == []


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "another engine"])
def test_a_damaged_remote_costs_one_warning_and_is_repaired(store, other, build, warnings, damage):
    entry, decoy = build("bert", remote=store.url, push=True), build("bert", batch=9)
    sound = entry.path.read_bytes()
    damaged = {
        "empty": b"",
        "truncated": sound[:-1],
        "flipped": sound[:-1] + bytes([sound[-1] ^ 1]),
        "another engine": decoy.path.read_bytes(),
    }
    store.fs.pipe_file(f"{store.root}/engines/{entry.path.name}", damaged[damage])
    remote = Remote(store.url)
    assert (remote.entries()[0].problem is None) == (damage == "flipped")
    with pytest.raises(CorruptEngineError, match="unusable bert"):
        remote.pull(other)
    assert files(other) == {}
    assert build("bert", cache_dir=other.path, remote=store.url, push=True).built
    assert len(warnings()) == 1
    assert stored(store) == files(other)


def test_an_engine_needs_its_plugin_library_but_not_its_kernels(folder, cache, other, flip, warnings):
    cache.import_archive(VERSION_1)
    remote = Remote(f"file://{folder.root}")
    remote.push(cache)
    next(Path(folder.root).glob("plugins/*")).unlink()
    with pytest.raises(CorruptEngineError, match=r"plugin library .* is missing"):
        remote.pull(other)
    assert files(other) == {}
    remote.push(cache)
    flip(next(Path(folder.root).glob("engines/*.kernels")), 4097)
    remote.pull(other)
    assert [Path(name).suffix for name in sorted(files(other))] == [".engine", ".so"]
    assert len(warnings()) == 1
    remote.push(cache, force=True)
    assert stored(folder) == files(cache)


@pytest.mark.parametrize("fault", ["refused", "silent", "no bucket", "unknown protocol", "no URL"])
def test_an_unusable_remote_costs_one_warning_and_a_local_build(
    request, refusing_endpoint, build, warnings, run, monkeypatch, fault
):
    pytest.importorskip("s3fs")
    unique = uuid.uuid4().hex
    url = {"unknown protocol": f"s4://{unique}", "no URL": f"s3:/{unique}"}.get(fault, f"s3://{unique}/team")
    if fault == "silent":
        refusing_endpoint.listen()
        monkeypatch.setenv("TENSORACLE_REMOTE_TIMEOUT", "0.5")
    if fault == "no bucket":
        request.getfixturevalue("s3")
    start = time.monotonic()
    assert [build(name, remote=url, push=True).built for name in ("first", "second")] == [True, True]
    assert time.monotonic() - start < 20
    (warning,) = warnings()
    assert url in warning
    assert ("did not answer within 0.5 s" in warning) == (fault == "silent")
    result = run("list", "--remote", url)
    assert result.code == 1
    assert url in result.err


def test_a_push_that_fails_is_a_warning(folder, build, warnings):
    Path(folder.root).write_bytes(b"")
    assert build("bert", remote=folder.url, push=True, force_rebuild=True).built
    (warning,) = warnings()
    assert warning.endswith("'bert' was not pushed")


@pytest.mark.parametrize("missing", ["tensoracle.cache", "fsspec"])
def test_a_missing_package_is_named_once(folder, build, warnings, monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    assert [build(name, remote=folder.url, push=True).built for name in ("first", "second")] == [True, True]
    (warning,) = warnings()
    assert "tensoracle-cache[remote]" in warning


def test_a_hit_imports_nothing_for_the_remote(folder, build, monkeypatch):
    build("bert")
    monkeypatch.setenv("TENSORACLE_REMOTE", folder.url)
    script = "import sys, worker; print(worker.build('bert').reason, {'fsspec', 'tensoracle.cache'} & {*sys.modules})"
    out = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent, text=True)
    assert out == "hit set()\n"


def test_an_engine_that_gave_wrong_answers_is_not_pushed(folder, cache, build, verdict):
    build("a sound one")
    verdict(build("wrong"), False)
    with pytest.raises(SampleCheckError, match="'wrong'"):
        Remote(folder.url).push(cache)
    assert stored(folder) == {}


def test_an_engine_with_samples_is_pushed_from_a_machine_that_cannot_run_it(folder, build):
    from tensoracle.runtime import Sample

    x = np.ones((2, 4), np.float32)
    build("bert", samples=[Sample({"x": x}, {"y": 2 * x})], remote=folder.url, push=True)
    assert Cache(folder.root).show("bert").samples == 1


def test_wrong_settings_are_refused(build, run, folder, monkeypatch):
    for options in ({"push": True}, {"remote": 3}, {"remote": True}, {"remote": folder.url, "push": "yes"}):
        with pytest.raises(ArgumentError):
            build("bert", **options)
    monkeypatch.setenv("TENSORACLE_REMOTE_PUSH", "maybe")
    with pytest.raises(ArgumentError, match="TENSORACLE_REMOTE_PUSH"):
        build("bert", remote=folder.url)
    assert "TENSORACLE_REMOTE" in run("pull", "--all").err
    assert "above 0" in run("pull", "--all", "--remote", folder.url, "--timeout", "0").err


def test_a_password_is_not_printed():
    remote = Remote("nowhere://me:s3cr@t@server/engines?token=s3cr")
    with pytest.raises(RemoteError) as failure:
        remote.entries()
    assert remote.url == "nowhere://server/engines"
    assert "s3cr" not in str(failure.value)


def test_a_transfer_shows_a_bar_on_a_terminal(folder, cache):
    cache.import_archive(VERSION_1)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "tensoracle.cache", "push", "fixture", "--remote", folder.url, "--json"]
    out = subprocess.check_output(command, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    with os.fdopen(screen, "rb", buffering=0) as shown:
        assert b"pushing fixture" in shown.read(1 << 16)
    assert json.loads(out)["entries"][0]["name"] == "fixture"
