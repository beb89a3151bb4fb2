import hashlib
import json
import os
import shutil
import struct
import time
from datetime import timedelta

import pytest

from tensoracle.cache import Cache, parse_size
from tensoracle.core import ArgumentError, _native, digest_file

MONTH = timedelta(days=30)


def names(cache):
    return [entry.name for entry in cache.entries()]


def paths(items):
    return sorted(item.path for item in items)


def put(path, content=b"content"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("10GiB", 10 << 30),
        ("10GB", 10**10),
        ("500m", 500 << 20),
        ("1.5 G", 3 << 29),
        (" .5ki ", 512),
        ("4.35 MB", 4_350_000),
        ("0", 0),
        ("12 b", 12),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["--dry-run"],
        ["--unused-for", "1", "--max-size", "1G"],
        *([f"--max-size={text}"] for text in ("", "G", "-1", "1,5G", "1e3", "10 GiBs", "1iB", "nan")),
        *([f"--unused-for={text}"] for text in ("", "-1", "nan", "inf", "1e30", "week")),
    ],
)
def test_wrong_usage_exits_2(run, words):
    assert run("prune", *words).code == 2


@pytest.mark.parametrize(
    "rule",
    [
        {},
        {"unused_for": MONTH, "max_size": 1},
        {"unused_for": 30},
        {"unused_for": -MONTH},
        *({"max_size": size} for size in (-1, True, float("nan"), float("inf"))),
    ],
)
def test_the_api_takes_exactly_one_sound_rule(cache, rule):
    with pytest.raises(ArgumentError):
        cache.prune(**rule)


def test_unused_entries_go_with_their_side_files(cache, build, side_file, verdict, run):
    old, new = build("old", days=31), build("new", days=29)
    side_file(old), verdict(old, True)
    kept = side_file(new)
    result = run("prune", "--unused-for", "30")
    assert result.code == 0
    assert result.out.index("will be rebuilt") < result.out.index(f"removed old {old.key[:12]}")
    assert result.out.endswith("0 excluded, 0 missing, 0 failed\n")
    assert set((cache.path / "engines").iterdir()) == {new.path, kept}
    assert build("old").built


def test_the_least_recently_used_go_first_and_no_more_than_needed(cache, build, worker, side_file):
    for name, days in (("a", 9), ("b", 7), ("c", 8), ("d", 1)):
        side_file(build(name, days=days))
    worker.build("a")
    size = {entry.name: entry.size for entry in cache.entries()}
    assert cache.plan_prune(max_size=sum(size.values())).remove == ()
    assert [item.name for item in cache.plan_prune(max_size=size["a"] + size["d"] - 1).remove] == [
        "c",
        "b",
        "d",
    ]
    report = cache.prune(max_size=size["a"] + size["d"])
    assert names(cache) == ["a", "d"]
    assert report.freed == size["b"] + size["c"]


def test_a_dry_run_changes_nothing(cache, build, run, snapshot, age):
    entry = build("old", days=40)
    age(put(cache.path / "locks" / f"{entry.key}.lock", b""), days=2)
    before = snapshot(cache.path)
    assert "Would remove" in run("prune", "--max-size", "0", "--dry-run").out
    assert run("remove", "old", "--dry-run").code == 0
    printed = run("prune", "--unused-for", "30", "--dry-run", "--json").json()
    assert [item["kind"] for item in printed["plan"]["remove"]] == ["lock", "entry"]
    assert (printed["report"], printed["plan"]["size_after"]) == (None, 0)
    assert snapshot(cache.path) == before


def test_remove_takes_only_what_it_is_given(cache, build, side_file, run):
    first, second, other = build("bert"), build("bert", batch=16), build("other", days=400)
    side_file(first)
    leftover = put(cache.path / "engines" / f".{other.path.name}.{'0' * 16}.tmp")
    assert run("remove", first.key[:10]).code == 0
    assert set((cache.path / "engines").iterdir()) == {second.path, other.path, leftover}
    second.path.write_bytes(b"")
    assert run("remove", "bert", "other", "--json").json()["plan"]["size_after"] == 0
    assert names(cache) == []


def test_files_that_are_not_recognised_stay(cache, build, age, run):
    entry = build("old", days=40)
    strangers = [
        put(cache.path / name)
        for name in (
            "notes.txt",
            "engines/model.engine",
            f"engines/{entry.path.name}.bak",
            f"engines/{entry.path.stem}.notes.kernels",
            f"engines/.notes.{'0' * 16}.tmp",
            f"engines/folder.{'0' * 64}.engine/inside",
            f"backup/{entry.path.name}",
            "engines/" + os.fsdecode(b"\xff"),
            "locks/mine.lock",
            "digests/1-",
            "plugins/libmine.so",
            "timings/mine.timings",
        )
    ]
    os.mkfifo(cache.path / "engines" / f"pipe.{'1' * 64}.engine")
    age(*strangers, days=400)
    report = cache.prune(max_size=0)
    assert paths(report.removed) == [entry.path]
    assert [item.reason for item in report.excluded] == ["not recognised"] * (len(strangers) + 1)
    assert all(path.exists() for path in strangers)
    assert run("prune", "--max-size", "0").code == 0


@pytest.mark.parametrize("linked", ["file", "folder", "folder after the plan"])
def test_no_link_is_followed(cache, build, snapshot, tmp_path, linked):
    entry = build("old", days=40)
    plan, engines, outside = cache.plan_prune(max_size=0), entry.path.parent, tmp_path / "outside"
    shutil.move(engines, outside)
    if linked == "file":
        engines.mkdir()
        entry.path.symlink_to(outside / entry.path.name)
    else:
        engines.symlink_to(outside)
    before = snapshot(outside)
    report = plan.apply() if linked == "folder after the plan" else cache.prune(max_size=0)
    assert [item.reason for item in report.excluded] == ["a link, which is not followed"]
    assert snapshot(outside) == before
    assert names(cache) == ["old"]


def test_a_plan_is_checked_again_when_it_is_applied(cache, build, worker):
    used, gone, idle = (build(name, days=40) for name in ("used", "gone", "idle"))
    plan = cache.plan_prune(unused_for=MONTH)
    worker.build("used")
    gone.path.unlink()
    report = plan.apply()
    assert (paths(report.excluded), paths(report.missing)) == ([used.path], [gone.path])
    assert paths(report.removed) == [idle.path]


def test_a_file_that_cannot_be_removed_exits_1_and_the_rest_still_goes(cache, build, start, age):
    entry = build("old", days=40)
    timings = put(cache.path / "timings" / f"{'0' * 16}.timings")
    age(timings, days=35)
    entry.path.parent.chmod(0o500)
    process = start("unprivileged", "prune", "--unused-for", "30")
    out, _ = process.communicate()
    entry.path.parent.chmod(0o700)
    assert process.returncode == 1
    assert f"failed old {entry.key[:12]}: cannot remove" in out
    assert "Permission denied" in out
    assert (entry.path.exists(), timings.exists()) == (True, False)


def test_side_files_with_no_engine_beside_them(cache, build, side_file, age, tmp_path):
    layered = Cache(cache.path, cache_layers=tmp_path / "layer")
    baked = build("baked", days=400, cache_dir=tmp_path / "layer")
    away = build("away", cache_dir=tmp_path / "away")
    own = build("own", days=5)
    of_layer, fresh = (side_file(entry, folder=own.path.parent) for entry in (baked, away))
    stale = side_file(away, tag="f" * 16, folder=own.path.parent)
    age(of_layer, stale, days=40)
    assert paths(layered.prune(unused_for=MONTH).removed) == [stale]
    assert [item.path for item in layered.prune(max_size=0).removed] == [fresh, of_layer, own.path]
    assert baked.path.exists()


def test_a_plugin_library_goes_with_its_last_entry(cache, plugin_entry, age, tmp_path):
    def library(name, days):
        source = put(tmp_path / name, name.encode())
        stored = put(cache.path / "plugins" / f"{digest_file(source)}.so", name.encode())
        age(stored, days=days)
        return source, stored

    (shared_source, shared), (baked_source, baked) = library("shared", 90), library("baked", 90)
    (_, unused), (_, arriving) = library("unused", 1), library("arriving", 0)
    first, second = plugin_entry("first", shared_source), plugin_entry("second", shared_source)
    plugin_entry("baked", baked_source, tmp_path / "layer")
    layered = Cache(cache.path, cache_layers=tmp_path / "layer")
    age(first.path, days=40)
    assert paths(layered.prune(unused_for=MONTH).removed) == [first.path, unused]

    plan = layered.plan_prune(max_size=0)
    assert paths(plan.remove) == [second.path, shared]
    age(second.path, days=0)
    assert paths(plan.apply().excluded) == [second.path, shared]
    assert paths(layered.remove("second").removed) == [second.path, shared]
    assert set(shared.parent.iterdir()) == {baked, arriving}


def test_an_entry_of_a_later_format_keeps_every_plugin_library(cache, build, age):
    entry, library = build("future"), put(cache.path / "plugins" / f"{'0' * 64}.so")
    age(library, days=90)
    with entry.path.open("r+b") as file:
        file.seek(8)
        file.write(b"\x63")
    assert cache.prune(unused_for=MONTH).removed == ()
    assert paths(cache.prune(max_size=0).removed) == [entry.path, library]


def test_a_digest_record_goes_with_the_last_entry_that_has_its_digest(cache, build, age):
    # A digest is remembered only for a file that has not just changed.
    kept = build("kept", graph_files=[os.__file__])
    build("old", days=40, graph_files=[json.__file__])
    records = {path.read_text()[:64]: path for path in (cache.path / "digests").iterdir()}
    age(*records.values(), days=90)
    assert [item.kind for item in cache.prune(unused_for=MONTH).removed] == ["entry", "digest"]
    assert list((cache.path / "digests").iterdir()) == [records[kept.identity["graph"]["files"][0]]]


def test_a_build_in_progress_is_spared_and_a_dead_one_is_cleared(cache, build, start, run, age):
    entry, other = build("busy", days=40), build("other", days=10)
    builder = start("hold", "busy", until="building")
    writer = start("write", f"engines/{other.path.name}", until="writing")
    (lock,), (temporary,) = cache.path.glob("locks/*"), cache.path.glob("engines/.*.tmp")
    age(lock, temporary, days=400)
    report = cache.prune(max_size=0)
    assert paths(report.excluded) == sorted([entry.path, lock, temporary])
    assert paths(report.removed) == [other.path]
    assert run("remove", "busy").code == 1

    age(lock, temporary, entry.path, days=0)
    for process in (builder, writer):
        process.kill()
        process.wait()
    assert paths(cache.prune(unused_for=MONTH).removed) == sorted([lock, temporary])
    assert not build("busy").built


@pytest.mark.parametrize(
    ("content", "days", "removed"),
    [
        (b"", 0, False),
        (b"", 0.01, True),
        (b"process 7 on host far\n", 0.5, False),
        (b"process 7 on host far\n", 2, True),
    ],
)
def test_a_free_lock_that_may_have_an_owner_gets_time(cache, age, content, days, removed):
    lock = put(cache.path / "locks" / f"{'0' * 64}.lock", content)
    age(lock, days=days)
    cache.prune(max_size=0)
    assert lock.exists() != removed


def test_pruning_everything_while_others_build_and_open(cache, worker, start):
    workers = [start("churn") for _ in range(3)]
    removed = 0
    while any(process.poll() is None for process in workers):
        assert not [entry.problem for entry in cache.entries() if entry.problem]
        report = cache.prune(max_size=0)
        assert report.failed == ()
        assert not [item for item in report.removed if item.kind == "temporary"]
        removed += sum(item.kind == "entry" for item in report.removed)
        time.sleep(0.01)
    built = []
    for process in workers:
        out, err = process.communicate()
        assert process.returncode == 0, err
        assert [line for line in err.splitlines() if "waiting for" not in line] == []
        built += json.loads(out.splitlines()[-1])
    assert removed >= 3 * 12 - 3
    assert False in built
    assert not [result for result in cache.verify() if result.problem]


def test_keep_leaves_the_last_built_of_each_name_however_they_were_used(build, cache, run):
    old, middle, new = (build("m", batch=batch, days=batch) for batch in (2, 3, 4))
    other = build("other", days=100)
    assert {item.key for item in cache.plan_prune(keep=1).remove if item.key} == {old.key, middle.key}
    assert run("prune", "--keep", "2").code == 0
    assert {entry.key for entry in cache.entries()} == {middle.key, new.key, other.key}
    assert run("prune", "--keep", "-1").code == run("prune", "--keep", "1", "--max-size", "1").code == 2
    for wrong in (-1, True, 1.5, "2"):
        with pytest.raises(ArgumentError, match="keep is"):
            cache.prune(keep=wrong)


@pytest.mark.parametrize("fact", ["forward_only", "decisions_for"])
def test_keep_leaves_the_entries_of_a_pipeline(build, cache, monkeypatch, fact):
    monkeypatch.setattr("tensoracle.runtime.graphs.function.FunctionGraph.identify", lambda _: {fact: True})
    for batch in (2, 3):
        build("m", batch=batch)
    assert not [item for item in cache.plan_prune(keep=1).remove if item.key]


@pytest.mark.parametrize(("field", "part"), [("backend", "version"), ("platform", "cpu")])
def test_keep_leaves_what_only_other_machines_can_load(build, cache, field, part):
    moved, old, _ = (build("m", batch=batch) for batch in (2, 3, 4))
    own = moved.identity[field][part]
    other = own[:-1] + "9"
    identity = moved.identity | {field: moved.identity[field] | {part: other}}
    key = hashlib.sha256(json.dumps(identity, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    content = moved.path.read_bytes()
    head = bytearray(
        content[:4096].replace(own.encode(), other.encode()).replace(moved.key.encode(), key.encode())
    )
    head[12:16] = bytes(4)
    head[12:16] = struct.pack("<I", _native.crc32c(head))
    moved.path.unlink()
    moved.path.with_name(f"m.{key}.engine").write_bytes(head + content[4096:])
    assert [bool(entry.problem) for entry in cache.entries()] == [False] * 3
    assert {item.key for item in cache.plan_prune(keep=1).remove if item.key} == {old.key}
