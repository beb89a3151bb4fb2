"""Files that torch 2.13 wrote, as users bring them, through the command."""

import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tensoracle.convert import pth_to_safetensors
from tensoracle.convert.command import main

DATA = Path(__file__).parent / "data"
# The file, and what is left out of it.
CONVERTED = {
    "plain_state_dict.pth": [],
    "tied_weights.bin": [],
    "non_contiguous.pt": [],
    "scalar_and_empty.pt": [],
    "module_prefix.pth": [],
    "bf16_fp8.pt": [],
    "nested_state_dict.ckpt": [],
    "legacy_non_zip.bin": [],
    "cuda_storages.pth": [],
    "sharded_index.bin.index.json": [],
    "lightning_checkpoint.ckpt": ["epoch: int", "optimizer_states: list, holding"],
    "argparse_namespace.pth": ["argparse.Namespace"],
    "numpy_scalars.pth": ["NumPy scalar"],
}
REFUSED = {
    "duplicate_flat_name.pt": ("duplicate_name", "both become"),
    "no_tensors.pt": ("no_tensors", "no tensors were found"),
    "sparse_coo.pt": ("sparse", "' is sparse; save `tensor.to_dense()`"),
    "quantized_qint8.pt": ("quantized", "' is quantized; save `tensor.dequantize()`"),
    "complex128.pt": ("dtype", "' has dtype complex128"),
    "sharded_missing_shard.bin.index.json": ("missing_shard", "absent-00002-of-00002.bin' is missing"),
    "torchscript_archive.pt": ("torchscript", "TorchScript"),
    "lfs_pointer.bin": ("lfs_pointer", "git lfs pull"),
    "truncated_zip.ckpt": ("truncated", "is incomplete"),
    "zero_bytes.pt": ("empty", "is empty"),
    "damaged_tensor_bytes.pt": ("checksum", "checksum mismatch"),
    "safetensors_named_bin.bin": ("safetensors", "already safetensors"),
}


def run(*arguments):
    return main(list(map(str, arguments)))


@pytest.mark.parametrize(("name", "left_out"), CONVERTED.items())
def test_it_gives_exactly_the_expected_tensors(forge, capsys, name, left_out):
    assert run(DATA / name, forge.output) == 0
    assert forge.read() == forge.read(DATA / "expected" / f"{name.split('.')[0]}.safetensors")
    notes = capsys.readouterr().err
    assert bool(notes) == bool(left_out)
    assert all(fragment in notes for fragment in left_out), notes
    first = forge.output.read_bytes()
    assert run(DATA / name, forge.output, "--strict") == (1 if left_out else 0)
    assert forge.output.read_bytes() == first


@pytest.mark.parametrize("name", REFUSED)
def test_it_names_the_cause_and_keeps_an_existing_file(forge, capsys, name):
    kind, fragment = REFUSED[name]
    assert forge.refusal(DATA / name).kind == kind
    forge.output.write_bytes(b"precious")
    assert run(DATA / name, forge.output) == 1
    assert fragment in capsys.readouterr().err
    assert forge.output.read_bytes() == b"precious"


@pytest.mark.parametrize("name", ["tied_weights.bin", "non_contiguous.pt"])
def test_no_flipped_bit_becomes_a_weight(forge, name):
    content, expected = (
        (DATA / name).read_bytes(),
        forge.read(DATA / "expected" / f"{Path(name).stem}.safetensors"),
    )
    outcomes = set()
    for at in range(0, len(content), 3 if name.startswith("tied") else 7):
        forge.path.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        outcomes.add(status := run(forge.path, forge.output))
        assert status or forge.read() == expected, at
    assert outcomes == {0, 1}


def test_a_legacy_file_that_is_cut_or_changed_never_gives_a_traceback(forge):
    content = (DATA / "legacy_non_zip.bin").read_bytes()
    for at in [*range(1, 470), len(content) - 1]:
        forge.path.write_bytes(content[:at])
        assert forge.refusal(forge.path).kind == "truncated", at
        forge.path.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        assert run(forge.path, forge.output) in (0, 1)


@pytest.mark.parametrize(
    ("content", "fragment"),
    [
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"\x1f\x8b\x08" + bytes(40), "unpack it first"),
        (b"GGUF" + bytes(40), "GGUF"),
        (b"\x80\x04" + bytes(40), "plain pickle"),
        (b'{"hidden_size": 8}', "weight_map"),
        (b'{"weight_map": {"a": ', "not a valid JSON"),
        (b"PK\x05\x06" + bytes(18), "torch.save did not write"),
        (b"Entry not found", "starts with b'Entry not fo'"),
    ],
)
def test_other_files_are_recognised(forge, content, fragment):
    forge.path.write_bytes(content)
    assert fragment in str(forge.refusal(forge.path))


def test_an_index_with_a_comment_is_called_invalid_json(forge, tmp_path):
    (tmp_path / "a.index.json").write_text('// exported\n{"weight_map": {}}')
    assert "not a valid JSON" in str(forge.refusal(tmp_path / "a.index.json"))


def test_paths_that_are_not_files(forge, tmp_path):
    assert "sharded_index.bin.index.json" in str(forge.refusal(DATA))
    os.mkfifo(forge.path)
    assert "pipe" in str(forge.refusal(forge.path))
    with pytest.raises(FileNotFoundError, match=r"cannot read .*gone"):
        pth_to_safetensors(tmp_path / "gone", forge.output)


def test_select_strip_and_json(forge, capsys):
    assert (
        run(DATA / "lightning_checkpoint.ckpt", "--select", "state_dict", forge.output, "--strict", "--json")
        == 0
    )
    expected = forge.read(DATA / "expected/lightning_checkpoint.safetensors")
    assert forge.read() == {name.removeprefix("state_dict."): tensor for name, tensor in expected.items()}
    report = json.loads(capsys.readouterr().out)
    assert (report["size"], report["checksums_verified"]) == (forge.output.stat().st_size, True)
    assert {"name": "0.weight", "dtype": "float32", "shape": [6, 4], "size": 96} in report["tensors"]
    assert (
        run(DATA / "module_prefix.pth", forge.output, "--strip-prefix", "module.", "--strip-prefix", "x.")
        == 0
    )
    assert forge.read().keys() == {name.removeprefix("state_dict.") for name in expected}
    assert capsys.readouterr().err == "tensoracle-convert: no name starts with 'x.', so it was not stripped\n"
    assert "its top level has 'state_dict'" in str(
        forge.refusal(DATA / "nested_state_dict.ckpt", select="state")
    )


def test_list_shows_everything_and_writes_nothing(forge, capsys):
    assert run(DATA / "lightning_checkpoint.ckpt", forge.output, "--list", "--dtype", "bfloat16") == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"state_dict.0.weight bfloat16 [6, 4] 48 B", "9 tensors, 144 B", "epoch: int"} <= set(lines)
    assert not forge.output.exists()
    assert run(DATA / "sparse_coo.pt", "--list", "--json") == 0
    assert "sparse" in json.loads(capsys.readouterr().out)["problems"][0]


@pytest.mark.parametrize("flags", [[], ["out", "--dtype", "int8"], ["out", "--max-expansion", "nan"]])
def test_wrong_usage_exits_with_2(flags):
    with pytest.raises(SystemExit, match="2"):
        run("in.pt", *flags)


def test_a_terminal_gets_a_progress_bar_and_torch_is_not_imported(forge):
    controller, terminal = pty.openpty()
    script = "import sys; sys.modules['torch'] = None; import tensoracle.convert.__main__"
    command = [sys.executable, "-c", script, DATA / "plain_state_dict.pth", forge.output]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=terminal, env={**os.environ, "TERM": "xterm"}
    )
    shown = os.read(controller, 1 << 16)
    os.close(terminal)
    os.close(controller)
    assert (done.returncode, b"#] 280 B of 280 B" in shown) == (0, True), shown
    assert done.stdout.startswith(b"wrote ")


def test_without_torch_the_extra_is_named(forge, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "tensoracle-convert[torch]" in str(forge.refusal(DATA / "tied_weights.bin", use_torch=True))


@pytest.fixture
def snapshot(tmp_path):
    folder = tmp_path / "snapshots" / "main"
    folder.mkdir(parents=True)
    for file in DATA.glob("sharded_index*"):
        shutil.copyfile(file, folder / file.name)
    return folder / "sharded_index.bin.index.json"


def test_links_of_the_hugging_face_cache_are_followed_and_others_are_not(forge, snapshot, tmp_path):
    for folder in ("blobs", "private"):
        (tmp_path / folder).mkdir()
        for number, file in enumerate(sorted(snapshot.parent.iterdir())):
            file.resolve().rename(tmp_path / folder / str(number))
            file.unlink(missing_ok=True)
            file.symlink_to(f"../../{folder}/{number}")
        if folder == "blobs":
            assert len(pth_to_safetensors(snapshot, forge.output).tensors) == 2
    assert "not inside" in str(forge.refusal(snapshot))


@pytest.mark.parametrize(
    ("shard", "fragment"),
    [
        ("../main/sharded_index-00001-of-00002.bin", "not inside"),
        (str(DATA / "sharded_index-00001-of-00002.bin"), "not inside"),
        ("a\0b", "not inside"),
        ("sharded_index.bin.index.json", "is JSON"),
        ("sharded_index-00002-of-00002.bin", "does not have it"),
    ],
)
def test_a_wrong_index_is_refused(forge, snapshot, shard, fragment):
    snapshot.write_text(json.dumps({"weight_map": {"weight": shard}}))
    assert fragment in str(forge.refusal(snapshot))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_index_decides_between_shards_that_share_a_name(forge, tmp_path, encoding):
    forge.save({"a": forge.tensor([1]), "b": forge.tensor([2])}, path=tmp_path / "1.bin")
    forge.save({"b": forge.tensor([3])}, path=tmp_path / "2.bin", legacy=True)
    forge.path.write_text(json.dumps({"weight_map": {"a": "1.bin", "b": "./2.bin"}}), encoding)
    result = pth_to_safetensors(forge.path, forge.output)
    assert forge.read()["b"][2][0] == 3
    assert ([entry.name for entry in result.left_out], result.checksums_verified) == (["b"], False)
