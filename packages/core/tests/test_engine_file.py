"""Stored engine files stay readable, and stay hits."""

import hashlib
import json
import platform
import shutil
import struct
from pathlib import Path

import pytest

from tensoracle.core import _native

DATA = Path(__file__).parent / "data"
DECLARATION = {
    "name": "stored",
    "graph_version": "1",
    "params": {"layers": 2, "scale": 0.5},
    "weights": [str(DATA / "read_bf16.safetensors")],
    "profiles": [{"x": {"min": [1], "opt": [2], "max": [4]}}],
    "backend": {"name": "tensorrt_rtx", "version": "1.6.1.120"},
}
PLAN = b"not a real plan"


def crc32c(content):
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def read_as_documented(content):
    magic, version, header_crc, header_size, chunks, body_size = struct.unpack_from("<8sIIIIQ", content)
    start = -(-(32 + header_size + 4 * chunks) // 4096) * 4096
    assert (magic, version, len(content)) == (b"\x89TORCL\r\n", 1, start + body_size)
    assert crc32c(content[:12] + bytes(4) + content[16:start]) == header_crc
    assert struct.unpack_from("<I", content, 32 + header_size) == (crc32c(content[start:]),)
    header = json.loads(content[32 : 32 + header_size])
    canonical = json.dumps(header["identity"], sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    assert header["key"] == hashlib.sha256(canonical.encode()).hexdigest()
    return header, {
        name: content[start + offset :][:size] for name, (offset, size) in header["sections"].items()
    }


def write_entry():
    request = _native.Request(json.dumps(DECLARATION))

    def build(weights, define_only):
        tensors = [{"name": name, "input": name == "x", "dtype": "float32", "shape": [-1]} for name in "xy"]
        request.set_network(json.dumps({"tensors": tensors}))
        request.set_plan(PLAN)

    return json.loads(request.resolve(build, None).describe())


def test_a_new_file_has_the_documented_format():
    entry = write_entry()
    header, sections = read_as_documented(Path(entry["path"]).read_bytes())
    assert (header["key"], sections["plan"]) == (entry["key"], PLAN)


def test_a_version_1_file_opens():
    entry = _native.open_entry(json.dumps({"path": str(DATA / "version1.engine")}))
    assert entry.plan().tobytes() == PLAN
    assert json.loads(entry.describe())["identity"]["inputs"] == DECLARATION["profiles"][0]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored entry is for x86-64")
def test_a_version_1_entry_is_still_a_hit(private_cache):
    header, _ = read_as_documented((DATA / "version1.engine").read_bytes())
    (private_cache / "engines").mkdir(parents=True)
    shutil.copy(DATA / "version1.engine", private_cache / "engines" / f"stored.{header['key']}.engine")
    assert write_entry()["reason"] == "hit"
