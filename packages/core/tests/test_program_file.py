"""A stored program, which is an engine file of version 2, stays readable and stays a hit.

The C++ tests run it, and the fuzzer starts from it. Its plans are texts that their stand-in for TensorRT reads.
`python test_program_file.py FOLDER` writes such a file.
"""

import json
import platform
import shutil
import struct
import sys
from pathlib import Path

import pytest

from tensoracle.core import CorruptEngineError, _native

STORED = Path(__file__).parent / "data/version2.engine"
BUNDLE = Path(__file__).parents[2] / "bundle/tests/data/bundle_v1"
PROFILES = [{"x": {"min": [0, 4], "opt": [2, 4], "max": [64, 4]}}]
DECLARATION = {
    "name": "stored_program",
    "graph_version": "1",
    "profiles": PROFILES,
    "backend": {"name": "tensorrt_rtx", "version": "1.6.1.120"},
}
TENSORS = [{"name": name, "input": name == "x", "dtype": "float32", "shape": [-1, 4]} for name in "xy"]
COUNT = [[2, 0], [2, 1], "*"]
# y = (2x + 1) * 3 - 5
PROGRAM = {
    "tensors": TENSORS,
    "profiles": PROFILES,
    "values": [
        {"dtype": "float32", "rank": 2, "bytes": 1024},
        {"dtype": "float32", "rank": 2, "bytes": 1024},
        {"dtype": "float32", "shape": [1], "constant": "constant/0"},
    ],
    "bundles": ["bundle/0"],
    "steps": [
        {"plan": "plan/0", "inputs": {"in": 0}, "outputs": {"out": 2}},
        {
            "name": "test::scale",
            "bundle": 0,
            "kernel": "scale",
            "inputs": [2, 4],
            "outputs": [{"value": 3, "shape": [[[2, 0]], [4]], "initial": 2}],
            "requires": [{"equal": [[[2, 1]], [4]], "axis": "axis 1 of its input 'x'"}],
            "arguments": [
                {"value": 3},
                {"real": struct.unpack("<Q", struct.pack("<d", 3))[0]},
                {"integer": COUNT},
            ],
            "grid": [[*COUNT, 128, "cdiv"], [1], [1]],
            "block": [[32], [1], [1]],
            "shared_memory": [0],
        },
        {"plan": "plan/1", "inputs": {"in": 3}, "outputs": {"out": 1}},
    ],
}


def resolve(cache, program=PROGRAM, **changes):
    request = _native.Request(json.dumps(DECLARATION | {"cache_dir": str(cache)} | changes))

    def build(weights, define_only):
        sections = {"plan/0": b"2 1", "plan/1": b"1 -5", "constant/0": struct.pack("<f", 7)}
        sections |= {f"bundle/0/{path.name}": path.read_bytes() for path in sorted(BUNDLE.iterdir())}
        request.set_network(json.dumps({"tensors": TENSORS}))
        request.set_program(json.dumps(program), sections)

    return json.loads(request.resolve(build, None).describe())


def test_a_stored_program_opens_and_has_version_2():
    facts = json.loads(_native.open_entry(json.dumps({"path": str(STORED)})).describe())
    assert facts["build"]["program"] == {"plans": 2, "launches": ["test::scale"]}
    assert struct.unpack_from("<I", STORED.read_bytes(), 8) == (2,)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored entry is for x86-64")
def test_a_stored_program_stays_a_hit(tmp_path):
    fresh = resolve(tmp_path)
    shutil.copy(STORED, fresh["path"])
    assert resolve(tmp_path, no_build=True)["reason"] == "hit"


def test_a_program_that_a_load_would_refuse_is_not_saved(tmp_path):
    with pytest.raises(CorruptEngineError, match="step 0 reads value 3 too early"):
        resolve(tmp_path, PROGRAM | {"steps": PROGRAM["steps"][::-1]})
    assert not list(tmp_path.glob("engines/*"))


if __name__ == "__main__":
    print(resolve(sys.argv[1])["path"])
