"""The core is compiled in a few large units, where two files' private functions of one name would overload each other."""

import collections
import re
from pathlib import Path

import pytest

CPP = Path(__file__).parents[3] / "cpp"
_PRIVATE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.S | re.M)
_DEFINED = re.compile(
    r"^(?:(?:struct|class|enum class|using) (\w+)|(?!template)[\w\[][^\n=(]*?[ &*](\w+)(?:\(| =| \{|\{|\[\]))",
    re.M,
)


@pytest.mark.parametrize("folder", ["src", "python"])
def test_no_two_files_define_one_private_name(folder):
    files = collections.defaultdict(set)
    for path in (CPP / folder).rglob("*.cpp"):
        source = path.read_text()
        namespace = re.search(r"^namespace (tensoracle::core::\w+) \{", source, re.M)
        for block in _PRIVATE.findall(source):
            for kind, name in _DEFINED.findall(block):
                files[f"{namespace[1] if namespace else ''}::{kind or name}"].add(str(path.relative_to(CPP)))
    assert len(files) > 50
    assert {name: sorted(paths) for name, paths in files.items() if len(paths) > 1} == {}
