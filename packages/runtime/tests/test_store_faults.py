"""The store under damage, kills and failing disks, with real processes."""

import errno
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from small_graphs import affine, affine_options

from tensoracle.core import CacheMissError, CorruptEngineError, IncompatibleEngineError, WeightsError
from tensoracle.runtime import build_engine, load_engine

BUILD = "print(build_engine(affine, **options).built)"


@pytest.fixture(scope="session")
def fault_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("faults") / "io_faults.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("io_faults.c"), "-ldl"], check=True
    )
    return library


@pytest.fixture
def fault(fault_library, private_cache):
    def environment(function, call, code, under="engines"):
        return {
            "LD_PRELOAD": str(fault_library),
            "FAULT": f"{function} {call} {code}",
            "FAULT_UNDER": str(private_cache / under),
        }

    return environment


def flip(position):
    def damage(content):
        content[position] ^= 0x10
        return content

    return damage


DAMAGE = {
    "empty": lambda content: b"",
    "cut in the header": lambda content: content[:100],
    "cut in the plan": lambda content: content[:-1],
    "longer": lambda content: content + b"\0",
    "zeroed": lambda content: bytes(len(content)),
    "bit in the header": flip(200),
    "bit in the padding": flip(4095),
    "bit in the plan": flip(50_000),
    "last bit": flip(-1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_costs_one_warning_and_one_rebuild(options, damage, caplog):
    path = build_engine(affine, **options).path
    path.write_bytes(DAMAGE[damage](bytearray(path.read_bytes())))
    with pytest.raises(CorruptEngineError):
        load_engine(path)
    rebuilt = build_engine(affine, **options)
    assert rebuilt.built
    assert str(path) in rebuilt.reason
    assert not build_engine(affine, **options).built
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_another_engine_under_the_keys_name_is_not_served(options):
    first, second = (build_engine(affine, **options | {"graph_version": version}) for version in "12")
    shutil.copy(second.path, first.path)
    assert "holds another engine" in build_engine(affine, **options).reason


def test_foreign_files_are_named(options, tmp_path):
    content = build_engine(affine, **options).path.read_bytes()
    for bytes_, error, message in [
        (content[4096:], CorruptEngineError, "not a tensoracle engine file"),
        (b"version https://git-lfs.github.com/spec/v1\n", CorruptEngineError, "git lfs pull"),
        (content[:8] + b"\x03" + content[9:], IncompatibleEngineError, "format version 3.*Upgrade"),
    ]:
        (tmp_path / "file").write_bytes(bytes_)
        with pytest.raises(error, match=message):
            load_engine(tmp_path / "file")


@pytest.mark.parametrize(
    ("function", "call", "under", "saved"),
    [
        ("write", 1, "locks", False),
        ("write", 1, "engines", False),
        ("write", 2, "engines", False),
        ("write", 3, "engines", False),
        ("fsync", 1, "engines", False),
        ("rename", 1, "engines", False),
        ("fsync", 2, "engines", True),
        ("unlink", 1, "locks", True),
    ],
)
def test_after_a_kill_at_any_step_of_a_write_the_next_open_works(
    options, start_python, fault, caplog, function, call, under, saved
):
    assert start_python(BUILD, options=options, env=fault(function, call, 0, under)).wait() == -signal.SIGKILL
    assert build_engine(affine, **options, lock_timeout=0).built == (not saved)
    assert not caplog.records


@pytest.mark.parametrize(
    ("function", "call", "code"),
    [
        ("write", 1, errno.ENOSPC),
        ("write", 2, errno.EDQUOT),
        ("fsync", 1, errno.ENOSPC),
        ("rename", 1, errno.EIO),
    ],
)
def test_a_failed_save_names_path_and_cause_and_keeps_the_older_entry(
    options, start_python, fault, function, call, code
):
    path = build_engine(affine, **options).path
    inode = path.stat().st_ino
    process = start_python(BUILD, options=options | {"force_rebuild": True}, env=fault(function, call, code))
    message = process.communicate()[1].splitlines()[-1]
    assert all(part in message for part in ("FileError", str(path), os.strerror(code)))
    assert list(path.parent.iterdir()) == [path]
    assert path.stat().st_ino == inode


def test_an_engine_that_is_to_be_loaded_survives_a_full_disk(options, run_python, fault):
    code = """
        from tensoracle.runtime.resolving.entries import resolve
        from tensoracle.runtime.graphs.function import FunctionGraph
        entry = resolve(FunctionGraph(affine, options), options, None, will_load=True)
        print(json.loads(entry.describe())["path"], entry.plan().size > 1000)
    """
    out, err = run_python(code, options=options, env=fault("write", 0, errno.ENOSPC))
    assert out == "None True"
    assert "WARNING" in err
    assert "No space left on device" in err


def test_an_unreadable_entry_is_rebuilt(options, run_python, fault):
    build_engine(affine, **options)
    out, err = run_python(BUILD, options=options, env=fault("pread", 0, errno.EIO, "engines/affine"))
    assert out == "True"
    assert "Input/output error" in err


@pytest.mark.parametrize("code", [errno.ENOLCK, -1], ids=["fail", "do nothing"])
def test_where_locks_do_not_work_builds_repeat_and_the_entry_is_good(
    options, start_python, fault, private_cache, code
):
    source = """
        def graph(network, weights):
            print("building"); input()
            affine(network, weights)
        build_engine(graph, **options)
    """
    processes = [start_python(source, options=options, env=fault("flock", 0, code, "")) for _ in range(3)]
    assert [process.stdout.readline() for process in processes] == ["building\n"] * 3
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [process.wait() for process in processes] == [0] * 3
    assert not build_engine(affine, **options).built
    assert len(list((private_cache / "engines").iterdir())) == 1


@pytest.mark.parametrize("how", ["in place", "replaced"])
def test_weights_that_change_during_a_build_are_never_stored(options, tmp_path, private_cache, how):
    path = Path(options["weights"])
    (tmp_path / "new").mkdir()
    new = Path(affine_options(tmp_path / "new", scale=3.0)["weights"])

    def graph(network, weights):
        if how == "replaced":
            new.replace(path)
        else:
            with path.open("r+b") as file:
                file.write(new.read_bytes())
        affine(network, weights)

    with pytest.raises(WeightsError, match="changed while it was in use"):
        build_engine(graph, **options)
    assert not list(private_cache.glob("engines/*"))
    assert build_engine(affine, **options).built


def test_a_hit_needs_no_write_no_root_and_no_home(run_python):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options = affine_options(folder) | {"cache_dir": str(folder / "cache")}
        build_engine(affine, **options)
        everything = [folder, *folder.rglob("*")]
        for path in everything:
            path.chmod(0o555 if path.is_dir() else 0o444)
        before = [path.stat().st_mtime_ns for path in everything]
        code = f"""
            active_backend()
            if os.getuid() == 0:
                os.setgid(54321); os.setuid(54321)
            {BUILD}
            print(build_engine(affine, **options | dict(cache_dir=None, cache_layers=options["cache_dir"])).built)
        """
        out, err = run_python(
            code, options=options, env=dict.fromkeys(["HOME", "XDG_CACHE_HOME", "TENSORACLE_CACHE_DIR"])
        )
        assert (out.split(), err) == (["False", "False"], "")
        assert sorted(folder.rglob("*")) == sorted(everything[1:])
        # The owner of a read-only file may still set its time.
        assert os.getuid() != 0 or before == [path.stat().st_mtime_ns for path in everything]


def test_a_cache_is_private_unless_its_folder_is_shared(options, tmp_path, private_cache):
    path = build_engine(affine, **options).path
    assert [item.stat().st_mode & 0o777 for item in (private_cache, path.parent, path)] == [
        0o700,
        0o700,
        0o600,
    ]
    (tmp_path / "shared").mkdir()
    assert (
        build_engine(affine, **options, cache_dir=tmp_path / "shared").path.stat().st_mode & 0o777
        == (tmp_path / "shared").stat().st_mode & 0o666
    )


def test_the_cache_folder_is_chosen_in_the_documented_order(options, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert build_engine(affine, **options, cache_dir="~/named").path.parents[1] == tmp_path / "home/named"
    monkeypatch.delenv("TENSORACLE_CACHE_DIR")
    assert build_engine(affine, **options).path.parents[1] == tmp_path / "xdg/tensoracle"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert build_engine(affine, **options).path.parents[1] == tmp_path / "home/.cache/tensoracle"


def test_any_name_stays_inside_the_cache(options, private_cache):
    entry = build_engine(affine, **options | {"name": "../../ünï/\x1b[31m" + "x" * 200})
    assert entry.path.parent == private_cache / "engines"
    assert entry.name.startswith("../../ünï")


def test_a_hit_records_the_time_of_use(options):
    path = build_engine(affine, **options).path
    os.utime(path, (0, 0))
    build_engine(affine, **options)
    assert path.stat().st_mtime > 1e9


def test_layers_come_first_and_a_damaged_one_is_passed_over(options, tmp_path, monkeypatch, caplog):
    in_layer = build_engine(affine, **options, cache_dir=tmp_path / "layer").path
    writable = build_engine(affine, **options).path
    monkeypatch.setenv("TENSORACLE_CACHE_LAYERS", f"{tmp_path}/absent:{tmp_path}/layer")
    assert build_engine(affine, **options).path == in_layer
    in_layer.write_bytes(b"")
    assert build_engine(affine, **options).path == writable
    assert "is empty" in caplog.text
    assert in_layer.read_bytes() == b""


def test_with_building_forbidden_a_miss_names_the_differing_fields(options, monkeypatch):
    build_engine(affine, **options)
    monkeypatch.setenv("TENSORACLE_NO_BUILD", "1")
    assert not build_engine(affine, **options).built
    with pytest.raises(CacheMissError, match=r"building is forbidden: settings.tf32: false -> true"):
        build_engine(affine, **options, tf32=True)
    assert build_engine(affine, **options, tf32=True, no_build=False).built
    with pytest.raises(CacheMissError, match="there is no entry named 'absent'"):
        load_engine(name="absent")
