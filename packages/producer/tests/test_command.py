import json

import pytest

from tensoracle.bundle import inspect_bundle
from tensoracle.core.command import main as tensoracle
from tensoracle.producer.command import main

KERNEL = '[[kernel]]\nname = "scale"\nsource = "src/scale.cu"\nsignature = { y = "*fp32", n = "i32" }\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_project_builds_with_paths_relative_to_its_file(shop, capsys, encoding):
    shop.spec("#include <factor.h>\n")
    shop.write("include/factor.h", "static_assert(A == 1 && B == 3);\n#define FACTOR 2\n")
    shared = 'targets = ["sm86"]\nptx = true\ninclude_dirs = ["include"]\ndefines = { A = 1, B = 2 }\n'
    text = f"{shared}{KERNEL}defines = {{ B = 3 }}\n".replace("\n", "\r\n")
    project = str(shop.write("kernels.toml", text.encode(encoding)))
    assert tensoracle(["producer", "build", project]) == 0
    assert (
        capsys.readouterr().out
        == f"{shop.root}: 2 compiled, 0 unchanged, digest {inspect_bundle(shop.root)}\n"
    )
    assert main(["build", project, "--json", "--no-ptx", "--targets", "sm86,sm89"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [*result["reused"], *result["compiled"]] == [cubin["file"] for cubin in shop.cubins()]


def test_the_compilers_warnings_go_to_stderr(shop, capsys):
    shop.spec("#define FACTOR 2\n__device__ void f() { int idle; }\n")
    assert main(["build", str(shop.write("kernels.toml", KERNEL)), "--targets", "sm80,sm90"]) == 0
    assert capsys.readouterr().err.count("scale.cu:2: warning") == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "declares no kernels"),
        ("[[kernel]\n", "line 1"),
        (b"# \xe9\n", "not UTF-8"),
        (KERNEL.replace("[[kernel]]", "[kernel]"), "start each with a line [[kernel]]"),
        (KERNEL.replace("kernel", "kernels"), "did you mean 'kernel'?"),
        (KERNEL + "divisble_by = { y = 16 }", "did you mean 'divisible_by'?"),
        (KERNEL.replace('name = "scale"', ""), "kernel number 1 has no 'name'"),
        (KERNEL.replace("i32", "int"), "kernel 'scale': argument 'n' has the type 'int'"),
        ('options = "-O3"\n' + KERNEL, "expected a list"),
        ('ptx = "yes"\n' + KERNEL, "'yes' is not a target"),
        (KERNEL, "there is no file"),
    ],
)
def test_a_mistake_in_the_file_is_explained(shop, capsys, text, message):
    assert main(["build", str(shop.write("kernels.toml", text))]) == 1
    assert message in capsys.readouterr().err
