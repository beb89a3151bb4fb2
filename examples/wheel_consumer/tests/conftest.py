import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def scenario(compile_cpp, runtime_library):
    """Runs one function of scenarios.cpp, with TensorRT-RTX, and returns its report."""
    library = runtime_library("tensorrt_rtx")
    linking = [library, f"-Wl,-rpath,{library.parent}", "-pthread"]
    program = compile_cpp(HERE / "scenarios.cpp", *linking, rtx=True)

    def run(name, path="", *, may_fail=False, **environment):
        done = subprocess.run(
            [program, name, path], capture_output=True, text=True, env=os.environ | environment, timeout=120
        )
        assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
        report = json.loads(done.stdout) | {"log": done.stderr}
        assert may_fail or report["outcome"] == "no error", done.stdout + done.stderr
        return report

    return run


@pytest.fixture
def weights(tmp_path):
    """For the scenarios' y = x * scale + shift."""
    path = tmp_path / 'the "weights" \\ é.safetensors'
    save_file({"scale": np.float32([[1, 2, 3, 4]])}, path)
    return path
