"""Hostile checkpoints, and failures while writing."""

import errno
import os
import pickle
import random
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from tensoracle.convert import CheckpointError, inspect_checkpoint, pth_to_safetensors
from tensoracle.convert.checkpoints import limits
from tensoracle.core import ArgumentError, FileError


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_that_a_checkpoint_names_is_imported_or_called(forge, tmp_path, monkeypatch):
    (tmp_path / "booby_trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    content = {
        "w": forge.tensor(),
        "call": MakesAFolder(tmp_path / "ran"),
        "load": forge.call("booby_trap.go"),
    }
    assert [entry.what for entry in forge.convert(content).left_out] == ["posix.mkdir", "booby_trap.go"]
    arguments = os.mkdir, None, (str(tmp_path / "ran"),), {}
    content["w"] = forge.call("torch._tensor._rebuild_from_type_v2", *arguments)
    assert forge.refusal(forge.save(content)).kind == "needs_torch"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [
        (1, (4,), (1,)),
        (-1, (1,), (1,)),
        (3, (2,), (-1,)),
        (0, (2, 2), (3, 1)),
        (0, (3,), (2**63 - 1,)),
        (0, (-1,), (1,)),
        (0, (2, 2), (1,)),
        (0, (2.0,), (1,)),
        (0, (0, 2**62, 2**62), (0, 0, 0)),
        (0, (1,) * 65, (1,) * 65),
    ],
)
def test_a_view_outside_its_storage_is_refused(forge, offset, shape, strides):
    error = forge.refusal(forge.save({"w": forge.view(forge.storage(np.ones(4)), offset, shape, strides)}))
    assert (error.kind, "tensor 'w' is damaged" in str(error)) == ("damaged", True)


def test_names_and_structures_that_cannot_be_written(forge):
    tensor, cyclic = forge.tensor(), {}
    cyclic["a"] = {"b": cyclic}
    cases = [
        (cyclic, "cycle", "'a.b'"),
        ({"__metadata__": tensor}, "reserved_name", "__metadata__"),
        ({"\ud800": tensor}, "reserved_name", "UTF-8"),
        (tensor, "no_tensors", "a bare tensor"),
        (forge.call("lab.Bag", tensor, tensor), "no_tensors", "lab.Bag, holding 2 tensors"),
        ({"w": forge.call("torch._utils._rebuild_meta_tensor_no_storage")}, "no_data", "'w' has no data"),
        ({"w": forge.view(forge.storage(np.ones(0)), 0, (2,), (1,))}, "no_data", "'w' has no data"),
        ({"w": forge.call("torch._utils._rebuild_tensor_v9")}, "needs_torch", "--use-torch"),
    ]
    for content, kind, fragment in cases:
        error = forge.refusal(forge.save(content))
        assert (error.kind, fragment in str(error)) == (kind, True), error
    clash = forge.refusal(forge.save({"module.w": tensor, "w": tensor}), strip_prefix="module.")
    assert "['module.w'] and ['w'] both become 'w'" in str(clash)


def test_expansion_past_the_limits_is_refused(forge, monkeypatch):
    deep, wide = {"w": forge.tensor()}, {}
    for _ in range(64):
        deep = {"k": deep}
    for _ in range(9):
        wide = dict.fromkeys("abcdefghij", wide)
    broadcast = {"w": forge.view(forge.storage(np.ones(1)), 0, (2**20, 2**20), (0, 0))}
    long_names = {"k" * 2**20: dict.fromkeys(map(str, range(200)))}
    for content, fragment in [
        (deep, "64 deep"),
        (wide, "entries"),
        (broadcast, "8.0 TiB"),
        (long_names, "of names"),
    ]:
        error = forge.refusal(forge.save(content))
        assert (error.kind, fragment in str(error)) == ("limit", True), error
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED_BYTES", 0)
    sliver = {"w": forge.view(forge.storage(np.zeros(1 << 20)), 0, (1,), (1,))}
    assert "--max-expansion" in str(forge.refusal(forge.save(sliver, compression=zipfile.ZIP_DEFLATED)))
    assert pth_to_safetensors(forge.path, forge.output, max_expansion=2000).tensors


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("limit", ["PICKLE_BYTES", "PICKLE_INSTRUCTIONS"])
def test_a_pickle_past_the_limits_is_refused(forge, monkeypatch, legacy, limit):
    monkeypatch.setattr(limits, limit, 1000)
    assert forge.refusal(forge.save({"w": forge.tensor(), "x": [0] * 2000}, legacy=legacy)).kind == "limit"


@pytest.mark.parametrize(
    ("program", "kind"),
    [
        pytest.param(b"})" + b"\x85" * 300_000 + b"Ns.", "no_tensors", id="a key too deep to hash"),
        pytest.param(b"})" + b"2\x86" * 200 + b"Ns.", "no_tensors", id="a key too slow to hash"),
        pytest.param(b"}r\xff\xff\xff\xff.", "no_tensors", id="a huge memo index"),
        pytest.param(b"\x96" + (2**60).to_bytes(8, "little"), "truncated", id="a huge bytearray"),
        pytest.param(b"ctorch._utils\n_rebuild_tensor_v2\n}b.", "no_tensors", id="state for a stand-in"),
        pytest.param(b"h\x01.", "damaged", id="an unset memo"),
        pytest.param(b"K\x01Q.", "damaged", id="a bad storage"),
    ],
)
def test_pickles_that_hurt_other_unpicklers(forge, program, kind):
    assert forge.refusal(forge.save(b"\x80\x02" + program)).kind == kind


def test_reusing_a_large_value_counts_against_the_limit(forge, monkeypatch):
    monkeypatch.setattr(limits, "PICKLE_INSTRUCTIONS", 10_000)
    copies = b"ccollections\nOrderedDict\nq\0}(" + b"NN" * 500 + b"u\x85q\1" + b"h\0h\1R" * 500
    names = b"U\xff" + b"n" * 255 + b"q\0" + b"h\0h\0\x93" * 500
    for program in (copies, names):
        assert forge.refusal(forge.save(program + b".")).kind == "limit"


def test_mutated_pickles_give_a_result_or_a_refusal(forge):
    content = {"a": {"w": forge.tensor([1.0], {"neg": True})}, "b": [{1}, forge.call("torch.Size", (1,))]}
    generator, outcomes = random.Random(5), set()
    opcodes = [getattr(pickle, name) for name in pickle.__all__ if isinstance(getattr(pickle, name), bytes)]
    for protocol in (0, 2, 4):
        original = forge.save(content, protocol=protocol, legacy=True).read_bytes()
        for _ in range(700):
            at = generator.randrange(len(original))
            inserted = b"".join(generator.choices(opcodes, k=generator.randrange(3)))
            forge.path.write_bytes(original[:at] + inserted + original[at + generator.randrange(3) :])
            try:
                outcomes.add(len(inspect_checkpoint(forge.path).tensors))
            except CheckpointError as error:
                outcomes.add(error.kind)
    assert {1, "damaged", "truncated"} <= outcomes


def test_damage_in_a_compressed_archive_is_found(forge):
    values = np.random.default_rng(0).integers(0, 16, 20_000, "u1")
    content = forge.save({"w": forge.tensor(values)}, compression=zipfile.ZIP_DEFLATED).read_bytes()
    for at in range(500, 10_000, 500):
        forge.path.write_bytes(content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :])
        assert forge.refusal(forge.path).kind in ("checksum", "damaged")
    assert "deflate" in str(forge.refusal(forge.save({}, compression=zipfile.ZIP_BZIP2)))


def test_a_source_that_is_rewritten_meanwhile_is_refused(forge):
    forge.save({"w": forge.tensor(np.ones(3 << 20, "u1"))}, legacy=True)
    assert forge.refusal(forge.path, progress=lambda *_: os.truncate(forge.path, 100)).kind == "changed"


@pytest.mark.parametrize("unnamed_files", [True, False])
@pytest.mark.parametrize("call", ["pwrite", "fsync", "replace"])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(forge, monkeypatch, call, unnamed_files):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    if not unnamed_files:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
    forge.output.write_bytes(b"precious")
    forge.output.chmod(0o600)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, fail)
        with pytest.raises(FileError, match=r"cannot write .*out.safetensors.*No space"):
            forge.convert({"w": forge.tensor()})
    assert forge.output.read_bytes() == b"precious"
    forge.convert({"w": forge.tensor()})
    assert (list(forge.read()), forge.output.stat().st_mode & 0o777) == (["w"], 0o600)
    assert set(forge.output.parent.iterdir()) == {forge.path, forge.output}


def test_a_killed_conversion_leaves_the_old_file(forge):
    forge.save({"w": forge.tensor()})
    forge.output.write_bytes(b"precious")
    script = """
import os, sys
from tensoracle.convert import pth_to_safetensors
pth_to_safetensors(*sys.argv[1:], progress=lambda *_: os.kill(os.getpid(), 9))
"""
    assert (
        subprocess.run([sys.executable, "-c", script, forge.path, forge.output]).returncode == -signal.SIGKILL
    )
    assert forge.output.read_bytes() == b"precious"


def test_destinations_that_cannot_have_been_meant_are_refused(forge, tmp_path):
    source, other = forge.save({"w": forge.tensor()}), forge.save({}, path=tmp_path / "shard-2.bin")
    forge.output.hardlink_to(source)
    for destination, fragment in [
        (forge.output, "is the source"),
        (other, "itself a checkpoint"),
        (tmp_path, "folder"),
    ]:
        with pytest.raises(ArgumentError, match=fragment):
            pth_to_safetensors(source, destination)
    with pytest.raises(FileNotFoundError, match="cannot write"):
        pth_to_safetensors(source, tmp_path / "absent" / "out.safetensors")


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"select": 1}, {"max_expansion": 0}])
def test_bad_options_are_value_errors(forge, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        forge.convert({"w": forge.tensor()}, **options)
