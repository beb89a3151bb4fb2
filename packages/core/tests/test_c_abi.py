"""Pins the C ABI of the installed library. After adding to it: python test_c_abi.py > data/abi_1.txt

A line of that file may be added, and a struct that starts with struct_size may grow. Any other change breaks
compiled model packages, and needs a new SONAME.
"""

import re
import subprocess
import tempfile
from pathlib import Path

from tensoracle.core import _native

SDK = Path(_native.__file__).parent
LIBRARY = SDK / "lib/libtensoracle.so.1"
HEADERS = sorted((SDK / "include/tensoracle/c").glob("*.h"))
SOURCE = re.sub(r"/\*.*?\*/", "", "".join(header.read_text() for header in HEADERS), flags=re.S)
FUNCTIONS = sorted(re.findall(r"^TENSORACLE_API [^(;]*?(\w+)\(", SOURCE, re.M))

PROGRAM = """
#include <cxxabi.h>
#include <cstdio>
#include <typeinfo>
#define TYPE(x) abi::__cxa_demangle(typeid(decltype(x)).name(), nullptr, nullptr, nullptr)
#define FUNCTION(f) std::printf(#f ": %s\\n", TYPE(f));
#define STRUCT(s) std::printf(#s ": %zu bytes\\n", sizeof(s));
#define FIELD(s, f) std::printf(#s "." #f " at %zu: %s\\n", offsetof(s, f), TYPE(s{}.f));
#define CONSTANT(c) std::printf(#c " = %d\\n", int(c));
"""


def fields(body):
    body = re.sub(
        r"union \{(.*?)\} (\w+);", lambda m: re.sub(r"(\w+);", rf"{m[2]}.\1;", m[1]), body, flags=re.S
    )
    body = re.sub(r"\(\*(\w+)\)\(.*?\)", r"\1", body, flags=re.S)
    return re.findall(r"([\w.]+)(?:\[\w+\])?[,;]", body)


def describe_abi(folder):
    lines = [f"FUNCTION({name})" for name in FUNCTIONS]
    for body, name in sorted(
        re.findall(r"^typedef struct \w+ \{(.*?)^\} (\w+);", SOURCE, re.S | re.M), key=lambda found: found[1]
    ):
        lines += [f"STRUCT({name})", *(f"FIELD({name}, {field})" for field in fields(body))]
    lines += [f"CONSTANT({name})" for name in re.findall(r"\b(TENSORACLE_\w+) (?:= )?\d", SOURCE)]
    includes = "".join(f'#include "{header}"\n' for header in HEADERS)
    source = includes + PROGRAM + "int main() {\n" + "\n".join(lines) + "\n}"
    command = ["c++", "-std=c++17", f"-I{SDK}/include", "-xc++", "-", "-o", folder / "abi"]
    subprocess.run(command, input=source, text=True, check=True)
    return subprocess.check_output([folder / "abi"], text=True)


def test_functions_layouts_and_constants_are_as_pinned(tmp_path):
    pinned = (Path(__file__).parent / "data/abi_1.txt").read_text()
    assert describe_abi(tmp_path).splitlines() == pinned.splitlines()


def test_exactly_the_declared_functions_are_exported_under_one_version():
    listing = subprocess.check_output(["nm", "-D", "--defined-only", LIBRARY], text=True)
    exported = {line.split()[-1] for line in listing.splitlines()} - {"TENSORACLE_1"}
    assert exported == {f"{name}@@TENSORACLE_1" for name in FUNCTIONS}


def test_the_library_has_a_versioned_soname_and_needs_neither_tensorrt_nor_cuda():
    dynamic = subprocess.check_output(["readelf", "-d", LIBRARY], text=True)
    assert re.findall(r"SONAME.*\[(.*)\]", dynamic) == ["libtensoracle.so.1"]
    assert not re.search("NEEDED.*(nvinfer|tensorrt|cuda|python)", dynamic)


def test_each_header_compiles_alone_as_c99():
    flags = ["-std=c99", "-pedantic-errors", "-Wall", "-Wextra", "-Wstrict-prototypes", "-Werror"]
    subprocess.run(["cc", *flags, f"-I{SDK}/include", "-fsyntax-only", "-xc", *HEADERS], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(describe_abi(Path(scratch)), end="")
