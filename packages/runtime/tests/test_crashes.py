"""A build that crashes, or whose check fails at one size only, says what happened."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from onnx_models import written

from tensoracle.core import _native
from tensoracle.runtime import build_engine, from_onnx
from tensoracle.runtime.graphs.references import host_tensors

CRASHING = """
import ctypes, os, sys
from tensoracle.core.command import main
from tensoracle.runtime.backend import builder
builder._configure = lambda *_: {crash}
sys.exit(main(["build", sys.argv[1]]))
"""


@pytest.mark.parametrize(("crash", "name"), [("ctypes.string_at(0)", "SIGSEGV"), ("os.abort()", "SIGABRT")])
def test_a_crash_of_the_builder_ends_the_command_with_a_message(tmp_path, crash, name):
    model = written(tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { y = Neg(x) }")
    done = subprocess.run(
        [sys.executable, "-c", CRASHING.format(crash=crash), model], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert f"the build of {str(model)!r} crashed, with {name}" in done.stderr
    assert "--optimization-level 0" in done.stderr


def test_the_earlier_handlers_come_back():
    code = "import os; from tensoracle.core import _native as n; n.report_crashes('', '', 1); n.stop_reporting_crashes(); os.abort()"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGABRT


def test_a_large_error_at_another_size_is_not_blamed_on_the_precision(tmp_path):
    model = written(tmp_path / "m.onnx", "g (float[b,8] x) => (float[b,8] y) { y = Neg(x) }")
    entry = build_engine(from_onnx(model, dtype="float16"), name="m", dims={"b": (1, 2, 4)})
    header = json.loads(
        _native.open_entry(json.dumps({"path": str(entry.path), "will_load": False})).describe()
    )
    first, *_, last = (sample["rule"] for sample in header["samples"])

    def words(rule, factor):
        found, expected = (host_tensors({"y": np.full(8, own, np.float32)}) for own in (factor, 1))
        return json.loads(_native.judge_outputs(found, expected, json.dumps(rule)))["words"]

    assert "a size was built into it" in words(last, 2)
    assert "Try" not in words(last, 2)
    for rule, factor in [(first, 2), (last, 1 + 2 * last["outputs"]["y"]["limit"]), (last, np.inf)]:
        assert "Try" in words(rule, factor)
