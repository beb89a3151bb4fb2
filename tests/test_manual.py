"""Runs the manual's Python: each page as one program, in an empty folder.

`<!-- test: gpu -->` before a block says that it needs a GPU, and `<!-- test: skip -->` that it cannot run at all.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The Python of the last release's manual. It must keep running as it is, so it is never edited.
RELEASED = ROOT / "tests/released_manual"
BLOCK = re.compile(r"^(?:<!-- test: (\w+) -->\n+)?```python\n(.*?)^```", re.M | re.S)


def programs():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(RELEASED.glob("*.md"))]:
        name = f"released {page.stem}" if page.parent == RELEASED else page.stem
        blocks = BLOCK.findall(page.read_text())
        for kind, marks in (("", []), ("gpu", [pytest.mark.gpu])):
            if any(needs == kind for needs, _ in blocks):
                program = "\n".join(code for needs, code in blocks if needs in ("", kind))
                yield pytest.param(program, id=f"{name} {kind}".strip(), marks=marks)


@pytest.mark.parametrize("program", list(programs()))
def test_the_python_of_a_page_runs(program, tmp_path):
    (tmp_path / "page.py").write_text(program)
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_readme_shows_the_example_that_is_tested():
    ((_, shown),) = BLOCK.findall((ROOT / "README.md").read_text())
    tested = (ROOT / "examples/torch_model/encode.py").read_text()
    assert tested.replace("sys.argv[1] if len(sys.argv) > 1 else ", "").endswith(shown)
