"""Runs the manual's Python: each page as one program, in an empty folder.

`<!-- test: gpu -->` before a block says that it needs a GPU, and `<!-- test: skip -->` that it cannot run at all.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^(?:<!-- test: (\w+) -->\n+)?```python\n(.*?)^```", re.M | re.S)


def programs():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        blocks = BLOCK.findall(page.read_text())
        for kind, marks in (("", []), ("gpu", [pytest.mark.gpu])):
            if any(needs == kind for needs, _ in blocks):
                program = "\n".join(code for needs, code in blocks if needs in ("", kind))
                yield pytest.param(program, id=f"{page.stem} {kind}".strip(), marks=marks)


@pytest.mark.parametrize("program", list(programs()))
def test_the_python_of_a_page_runs(program, tmp_path):
    (tmp_path / "page.py").write_text(program)
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
