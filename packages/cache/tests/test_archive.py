import hashlib
import json
import os
import random
import resource
import shutil
import struct
from pathlib import Path

import pytest

from tensoracle.cache import Cache
from tensoracle.core import (
    ArgumentError,
    CacheMissError,
    CorruptEngineError,
    IncompatibleEngineError,
    MissingFileError,
    SampleCheckError,
    _native,
    digest_file,
)

VERSION_1 = Path(__file__).parent / "data" / "version_1.toa"


def files(cache):
    return {
        path.relative_to(cache.path).as_posix(): path.read_bytes()
        for path in cache.path.rglob("*")
        if path.is_file()
    }


def pack(path, members):
    """An archive, written from the format's description."""
    manifest = json.dumps({"files": [{"name": name, "size": len(data)} for name, data in members]}).encode()
    body = b"\x89TORAR\r\n" + struct.pack("<II", 1, len(manifest)) + manifest
    body += b"".join(data for _, data in members)
    path.write_bytes(body + hashlib.sha256(body).digest())
    return path


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "engines.toa"


@pytest.fixture
def other(tmp_path):
    return Cache(tmp_path / "other")


@pytest.fixture
def library(tmp_path):
    path = tmp_path / "libplugin.so"
    path.write_bytes(b"a plugin library")
    return path


def test_an_imported_engine_is_a_hit_where_building_is_forbidden(
    cache, other, archive, build, side_file, verdict, run, snapshot
):
    entry = build("bert", days=9)
    build("left behind")
    kernels = side_file(entry)
    verdict(entry, True)
    before = snapshot(cache.path)
    assert run("export", "bert", "-o", archive).out.startswith(f"exported bert {entry.key[:12]}")
    assert snapshot(cache.path) == before
    imported = run("import", archive, "--cache-dir", other.path, "--json").json()
    assert imported["entries"] == [{"name": "bert", "key": entry.key}]
    assert files(other) == {f"engines/{path.name}": path.read_bytes() for path in (entry.path, kernels)}
    assert build("bert", cache_dir=other.path, no_build=True).reason == "hit"


def test_the_format_is_as_described_and_version_1_is_still_read(cache, archive, tmp_path):
    (key,) = cache.import_archive(VERSION_1)
    details = cache.show(key)
    assert (details.name, len(details.side_files)) == ("fixture", 1)
    assert [result.problem for result in cache.verify()] == [None] * 3
    cache.export_archive(archive)
    members = sorted(files(cache).items(), key=lambda item: item[0].rpartition(".")[2], reverse=True)
    assert archive.read_bytes() == pack(tmp_path / "described", members).read_bytes()


def test_plugin_libraries_travel_and_are_found_by_digest(
    cache, other, archive, plugin_entry, library, tmp_path
):
    entry = plugin_entry("first", library)
    plugin_entry("second", library)
    stored = other.path / "plugins" / f"{digest_file(library)}.so"
    moved = library.rename(tmp_path / "moved.so")
    library.write_bytes(b"another build of it")
    with pytest.raises(MissingFileError, match=r"libplugin\.so.*--plugin"):
        cache.export_archive(archive)
    cache.export_archive(archive, plugins=moved)
    assert archive.read_bytes().count(b"a plugin library") == 1
    moved.unlink()
    other.import_archive(archive)
    query = {"path": str(other.show(entry.key).path), "cache_dir": str(other.path)}
    assert json.loads(_native.open_entry(json.dumps(query)).describe())["plugins"] == [str(stored)]
    assert other.export_archive(archive, "first") == [entry.key]


def test_an_entry_in_a_layer_is_exported_with_its_newest_kernels(
    cache, other, archive, build, side_file, tmp_path
):
    entry = build("baked", cache_dir=tmp_path / "layer")
    side_file(entry, data=b"old")
    newer = side_file(entry, data=b"old and new", folder=cache.path / "engines")
    Cache(cache.path, cache_layers=tmp_path / "layer").export_archive(archive)
    other.import_archive(archive)
    assert files(other)[f"engines/{newer.name}"] == newer.read_bytes()


def test_an_import_repairs_an_entry_and_keeps_a_fuller_kernel_cache(cache, archive, build, side_file, flip):
    entry = build("bert")
    side_file(entry, data=b"few")
    cache.export_archive(archive)
    side_file(entry, data=b"few, and more")
    expected = files(cache)
    flip(entry.path, 5000)
    cache.import_archive(archive)
    assert files(cache) == expected


@pytest.mark.parametrize("in_layer", [False, True])
def test_an_engine_that_gave_wrong_answers_is_not_exported(
    cache, archive, build, verdict, tmp_path, in_layer
):
    entry = build("bert", cache_dir=tmp_path / "layer" if in_layer else cache.path)
    layered = Cache(cache.path, cache_layers=tmp_path / "layer")
    verdict(entry, False, folder=cache.path / "engines")
    with pytest.raises(SampleCheckError, match="failed its sample check on Test GPU"):
        layered.export_archive(archive)
    assert not archive.exists()
    verdict(entry, False, offset=1, folder=cache.path / "engines")
    assert layered.export_archive(archive) == [entry.key]


def test_a_damaged_engine_stops_an_export_and_damaged_kernels_do_not(
    cache, other, archive, build, side_file, flip, caplog
):
    entry = build("bert")
    flip(side_file(entry), 4097)
    cache.export_archive(archive)
    assert "going on without it" in caplog.text
    flip(entry.path, 5000)
    with pytest.raises(CorruptEngineError):
        cache.export_archive(archive)
    other.import_archive(archive)
    assert list(files(other)) == [f"engines/{entry.path.name}"]


def test_an_export_replaces_only_an_archive(cache, archive, run, tmp_path):
    with pytest.raises(CacheMissError, match="no entries"):
        cache.export_archive(archive)
    cache.import_archive(VERSION_1)
    archive.write_bytes(b"my notes")
    for path in (archive, tmp_path):
        with pytest.raises(ArgumentError, match="is not an archive"):
            cache.export_archive(path)
    assert archive.read_bytes() == b"my notes"
    assert "folder does not exist" in run("export", "--all", "-o", tmp_path / "no" / "such").err
    assert [run("export", *words, "-o", archive).code for words in ([], ["fixture", "--all"])] == [2, 2]


@pytest.mark.parametrize("command", ["export", "import"])
def test_a_write_that_fails_leaves_what_was_there(cache, archive, run, tmp_path, command):
    cache.import_archive(VERSION_1)
    shutil.copy(VERSION_1, archive)
    before = files(cache)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4100, limits[1]))
    try:
        result = run("export", "--all", "-o", archive) if command == "export" else run("import", archive)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.code == 1
    assert "File too large" in result.err
    assert (list(tmp_path.iterdir()), archive.read_bytes()) == ([archive], VERSION_1.read_bytes())
    assert files(cache) == before


def test_any_damage_is_refused_and_adds_nothing(cache, archive):
    sound, chance = VERSION_1.read_bytes(), random.Random(1)
    damaged = [sound + b"\0", sound + sound]
    for offset in [*range(400), *chance.sample(range(len(sound)), 200), *range(len(sound) - 33, len(sound))]:
        flipped = bytearray(sound)
        flipped[offset] ^= 1 << chance.randrange(8)
        damaged += [flipped, sound[:offset]]
    for content in damaged:
        archive.write_bytes(content)
        with pytest.raises((CorruptEngineError, IncompatibleEngineError)):
            cache.import_archive(archive)
        assert files(cache) == {}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04 and so on", "not an archive"),
        (b"\x89TORAR\r\n" + struct.pack("<II", 2, 0), "format version 2"),
        (b"\x89TORAR\r\n" + struct.pack("<II", 1, 1 << 30), "the limit is"),
        (b"\x89TORAR\r\n" + struct.pack("<II", 1, 99_999) + b"[" * 99_999, "manifest is malformed"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_with_a_file_is_named(archive, run, private_cache, content, words):
    if content is not None:
        archive.write_bytes(content)
    result = run("import", archive)
    assert result.code == 1
    assert words in result.err
    assert not private_cache.exists()


def test_a_sound_checksum_does_not_excuse_the_contents(cache, other, archive, verdict, tmp_path):
    other.import_archive(VERSION_1)
    engine, kernels, plugin = sorted(files(other).items(), key=lambda item: item[0].rpartition(".")[2])
    check = verdict(other.entries()[0], True)
    outside = tmp_path / "outside"
    cases = {
        "does not name an engine": [(os.path.relpath(outside, cache.path), b"x")],
        "does not name an": [(str(outside), b"x")],
        "holds a NUL": [(engine[0] + "\0", engine[1])],
        "another engine": [plugin, (f"engines/fixture.{'0' * 64}.engine", engine[1])],
        "does not have the digest": [(plugin[0], b"other code"), engine],
        "lacks 'plugins/": [engine],
        "must not hold 'plugins/": [plugin],
        "must not hold .*kernels": [kernels],
        "must not hold .*check": [plugin, engine, (f"engines/{check.name}", check.read_bytes())],
        "a file twice": [plugin, engine, engine],
    }
    for words, members in cases.items():
        with pytest.raises(CorruptEngineError, match=words):
            cache.import_archive(pack(archive, members))
        assert (files(cache), outside.exists()) == ({}, False)


def test_an_archive_with_more_files_than_descriptors(cache, other, archive, side_file, flip):
    cache.import_archive(VERSION_1)
    (entry,) = cache.entries()
    for tag in range(300):
        side_file(entry, tag=f"{tag:016x}")
    cache.export_archive(archive)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        flip(archive, -1)
        with pytest.raises(CorruptEngineError, match="fails its checksum"):
            other.import_archive(archive)
        assert files(other) == {}
        flip(archive, -1)
        other.import_archive(archive)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert files(other) == files(cache)
