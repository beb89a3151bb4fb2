import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensoracle.bundle import (
    BundleError,
    CorruptCubinError,
    CubinArchitectureError,
    MissingCubinError,
    PluginBundleMismatchError,
    inspect_bundle,
    load_bundle,
)
from tensoracle.bundle.command import main
from tensoracle.core import MissingFileError, _native

STORED = Path(__file__).parent / "data/bundle_v1"


def test_the_digest_is_sha256_of_the_canonical_manifest(stored):
    recorded = stored.manifest["digest"]
    stored.save()
    assert inspect_bundle(stored.root) == inspect_bundle(str(STORED / "bundle.json")) == recorded
    assert stored.manifest["digest"] == recorded


def test_a_manifest_saved_on_windows_keeps_its_digest(stored, plugin):
    path = stored.root / "bundle.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert inspect_bundle(stored.root, plugin) == stored.manifest["digest"]


def test_a_missing_cubin_is_named(stored):
    stored.first_path.unlink()
    with pytest.raises(MissingCubinError, match=stored.first["file"]):
        inspect_bundle(stored.root)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda code: code[:900] + bytes([code[900] ^ 1]) + code[901:], "SHA-256"),
        (lambda code: code[:-1], "bytes; the manifest says"),
        (lambda code: b"", "has 0 bytes"),
        (lambda code: code + b"\0", "is longer than"),
    ],
)
def test_changed_bytes_are_found(stored, damage, message):
    stored.first_path.write_bytes(damage(stored.first_path.read_bytes()))
    with pytest.raises(CorruptCubinError, match=message):
        inspect_bundle(stored.root)


def test_a_huge_file_is_refused_without_being_read(stored):
    os.truncate(stored.first_path, 1 << 38)
    with pytest.raises(CorruptCubinError, match="is longer than"):
        inspect_bundle(stored.root)


def test_an_edited_manifest_fails_its_own_digest(stored):
    stored.first["dynamic_shared_memory"] = 64
    stored.save(reseal=False)
    with pytest.raises(BundleError, match="its own digest"):
        inspect_bundle(stored.root)


def test_a_cubin_for_another_gpu_is_found_although_its_digest_is_right(stored):
    stored.replace_first((stored.root / stored.manifest["cubins"][1]["file"]).read_bytes())
    with pytest.raises(CubinArchitectureError, match="is for sm90; the manifest says sm80"):
        inspect_bundle(stored.root)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (lambda cubin: b"version https://git-lfs", "not a cubin, a fatbin or PTX"),
        (lambda cubin: cubin[:1000], "truncated"),
        (lambda cubin: Path(_native.__file__).read_bytes(), "for a CPU"),
    ],
)
def test_a_listed_file_must_be_gpu_code(stored, code, message):
    stored.replace_first(code(stored.first_path.read_bytes()))
    with pytest.raises(CorruptCubinError, match=message):
        inspect_bundle(stored.root)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"architecture": "sm86"}, CubinArchitectureError, "is for sm80"),
        ({"architecture": "sm80a"}, CubinArchitectureError, "is for sm80"),
        ({"architecture": "hopper"}, BundleError, "unknown architecture"),
        ({"registers": 255}, CorruptCubinError, "registers a thread; the manifest says 255"),
        ({"shared_memory": 4}, CorruptCubinError, "static shared memory"),
        ({"symbol": "other"}, CorruptCubinError, "has no kernel 'other'; it has '_Z"),
        ({"format": "ptx"}, CorruptCubinError, "has the format 'cubin'"),
        ({"size": 1 << 40}, BundleError, "the limit is"),
        ({"size": -1}, BundleError, "whole number"),
        ({"signature": 5}, BundleError, "malformed"),
        ({"divisible_by": {"y": 12}}, BundleError, "power of two"),
        ({"signature": [["y", "*fp32"]]}, BundleError, "two signatures"),
        ({"architecture": "sm90"}, BundleError, "twice for sm90"),
        ({"divisible_by": {"y": 64}}, BundleError, "two variants"),
        *(
            ({"file": path}, BundleError, "not a path inside the bundle")
            for path in ["../x.cubin", "/x.cubin", "a/../../x", "a\\b", "", "./x", "x\0y", "C:x"]
        ),
    ],
)
def test_a_resealed_manifest_is_checked_against_the_code(stored, change, error, message):
    stored.first.update(change)
    stored.save()
    with pytest.raises(error, match=message) as raised:
        inspect_bundle(stored.root)
    assert raised.type is error


@pytest.mark.parametrize(
    ("index", "kind", "message"), [(2, "i64", "8 bytes at offset 16"), (0, "i32", "4 bytes")]
)
def test_the_signature_is_checked_against_the_parameter_layout(stored, index, kind, message):
    for cubin in stored.manifest["cubins"]:
        cubin["signature"][index][1] = kind
    stored.save()
    with pytest.raises(CorruptCubinError, match=f"declared {kind} .{message}"):
        inspect_bundle(stored.root)


def test_a_file_listed_twice_is_refused(stored):
    stored.manifest["cubins"][1]["file"] = stored.first["file"]
    stored.save()
    with pytest.raises(BundleError, match=r"\.cubin' twice"):
        inspect_bundle(stored.root)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[]", "malformed"),
        ('{"schema_version": 2}', "schema version 2"),
        ('{"schema_version": 1, "schema_version": 1}', "twice"),
        ('{"schema_version": 1, "cubins": [], "digest": ""}', "lists no cubins"),
        pytest.param(" " * (17 << 20), "manifest of over", id="huge"),
    ],
)
def test_a_bad_manifest_says_what_is_wrong(stored, text, message):
    (stored.root / "bundle.json").write_text(text)
    with pytest.raises(BundleError, match=message):
        inspect_bundle(stored.root)


def test_links_may_not_leave_the_bundle(stored, tmp_path):
    stored.first_path.symlink_to(stored.first_path.rename(stored.root / "inside"))
    (tmp_path / "alias").symlink_to(stored.root)
    assert inspect_bundle(tmp_path / "alias") == stored.manifest["digest"]
    (stored.root / "inside").symlink_to((stored.root / "inside").rename(tmp_path / "bundle-sibling"))
    with pytest.raises(BundleError, match="leaves the bundle"):
        inspect_bundle(stored.root)


def test_a_pipe_is_refused_without_blocking(stored):
    stored.first_path.unlink()
    os.mkfifo(stored.first_path)
    with pytest.raises(BundleError, match="not a regular file"):
        inspect_bundle(stored.root)


def test_a_path_that_is_no_bundle_is_explained(tmp_path):
    with pytest.raises(MissingFileError, match="no bundle folder"):
        inspect_bundle(tmp_path / "absent")
    with pytest.raises(BundleError, match=r"has no bundle\.json"):
        inspect_bundle(tmp_path)


@settings(max_examples=300, deadline=None, database=None)
@given(
    st.sampled_from(sorted(STORED.glob("scale-generic*"))),
    st.lists(st.tuples(st.integers(0, 1 << 14), st.integers(0, 255)), min_size=1, max_size=12),
)
def test_damaged_code_is_either_read_or_refused(path, edits):
    code = bytearray(path.read_bytes())
    for position, value in edits:
        code[position % len(code)] = value
    try:
        description = _native.describe_cubin(bytes(code), "damaged")
    except CorruptCubinError:
        return
    assert description["format"] == path.suffix[1:]


def test_a_plugin_is_checked_without_being_loaded(plugin, stored):
    assert inspect_bundle(STORED, plugin=plugin) == stored.manifest["digest"]
    loading = subprocess.run([sys.executable, "-c", f"import ctypes; ctypes.CDLL({str(plugin)!r})"])
    assert loading.returncode < 0


@pytest.mark.parametrize("victim", ["cubin", "bundle.json"])
def test_a_patched_plugin_is_found(plugin, stored, tmp_path, victim):
    original = (stored.first_path if victim == "cubin" else stored.root / victim).read_bytes()
    library = bytearray(plugin.read_bytes())
    library[library.index(original) + len(original) // 2] ^= 1
    (tmp_path / "patched.so").write_bytes(library)
    with pytest.raises(PluginBundleMismatchError, match=f"changed copy of .*{victim}"):
        inspect_bundle(STORED, tmp_path / "patched.so")


def test_a_plugin_of_another_bundle_is_found(plugin, stored):
    stored.manifest["cubins"].pop()
    stored.save()
    with pytest.raises(PluginBundleMismatchError, match=r"does not embed 'bundle\.json'"):
        inspect_bundle(stored.root, plugin)
    stored.replace_first(stored.first_path.read_bytes() + b"\0")
    with pytest.raises(PluginBundleMismatchError, match=f"does not embed '{stored.first['file']}'"):
        inspect_bundle(stored.root, plugin)


def test_a_plugin_with_an_extra_cubin_is_found(link, embedding, tmp_path):
    extra = tmp_path / "extra.cpp"
    extra.write_text(
        'extern "C" __attribute__((visibility("default"))) const char tensoracle_cubin_00[] = "x";'
    )
    with pytest.raises(PluginBundleMismatchError, match="also embeds 'tensoracle_cubin_00'"):
        inspect_bundle(STORED, link(embedding, extra))


def test_a_file_that_embeds_nothing_is_explained(tmp_path):
    with pytest.raises(PluginBundleMismatchError, match="exports no embedded cubins"):
        inspect_bundle(STORED, _native.__file__)
    with pytest.raises(PluginBundleMismatchError, match="not an ELF file"):
        inspect_bundle(STORED, __file__)
    with pytest.raises(MissingFileError):
        inspect_bundle(STORED, tmp_path / "absent.so")


def test_a_bundle_is_a_mapping_of_kernels():
    bundle = load_bundle(STORED)
    assert list(bundle) == ["scale"]
    assert bundle["scale"].signature == (("y", "*fp32"), ("factor", "fp32"), ("n", "i32"))
    assert bundle.get("other") is None
    with pytest.raises(KeyError, match="no kernel 'other'; it has 'scale'"):
        bundle["other"]


def test_the_command_prints_a_table_or_json_and_fails_on_damage(stored, capsys):
    assert main(["inspect", str(stored.root)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split()[:4] == ["scale", "generic", "sm80", str(stored.first["registers"])]
    assert "scale(y: *fp32, factor: fp32, n: i32)" in lines
    assert main(["inspect", str(stored.root), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == stored.manifest
    stored.first_path.unlink()
    assert main(["inspect", str(stored.root)]) == 1
    assert "is missing" in capsys.readouterr().err


def test_verifying_imports_no_compiler():
    script = "import sys, tensoracle.bundle as b; b.inspect_bundle(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, STORED], text=True).split()
    assert not {"cuda.bindings", "tensoracle.producer"} & set(modules)
