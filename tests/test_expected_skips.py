import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_skip_that_is_not_listed_fails_the_run(tmp_path, workers):
    shutil.copy(Path(__file__).parents[1] / "conftest.py", tmp_path)
    (tmp_path / "test_one.py").write_text(
        "import pytest\ndef test_a(): pytest.skip('no moon')\ndef test_b(): pass"
    )
    (tmp_path / "test_two.py").write_text("import pytest\npytest.skip('no sun', allow_module_level=True)")

    def run(listed):
        (tmp_path / "skips").write_text(listed)
        command = [sys.executable, "-m", "pytest", "-q", "-n", workers]
        environment = os.environ | {"TENSORACLE_EXPECTED_SKIPS": "skips"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done.returncode, [
            line.split(": ", 1)[1] for line in done.stdout.splitlines() if "UNEXPECTED" in line
        ]

    assert run("*: no moon\ntest_two.py: no sun") == (0, [])
    assert run("# none\ntest_two.py: no moon") == (1, ["test_two.py: no sun", "test_one.py::test_a: no moon"])
