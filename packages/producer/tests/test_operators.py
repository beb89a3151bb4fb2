"""Declaring operators in kernels.toml, and the formulas of a call."""

import hashlib
import itertools

import pytest

from tensoracle.bundle import load_bundle
from tensoracle.core import ArgumentError, BuildError
from tensoracle.core.operators import Operand, OperatorSpec, Size, bind, evaluate
from tensoracle.core.operators.formulas import parse_formula, substitute
from tensoracle.producer import operators
from tensoracle.producer.command import main
from tensoracle.producer.project import read_project

SIGNATURE = [["y", "*fp32"], ["x", "*fp32"], ["n", "i32"], ["factor", "fp32"]]
TOML = """
targets = ["sm80"]

[[kernel]]
name = "scale"
source = "scale.cu"
signature = { y = "*fp32", x = "*fp32", n = "i32", factor = "fp32" }

[[operator]]
name = "mylib::scale"
kernel = "scale"
inputs = { x = "fp32[*rows, columns]" }
outputs = { y = "fp32[*rows, columns]" }
arguments = { n = "rows * columns" }
defaults = { factor = 1e-5 }
grid = "cdiv(rows * columns, 256)"
block = 256
"""


def project_of(folder, text):
    (folder / "scale.cu").write_text(
        'extern "C" __global__ void scale(float* y, const float* x, int n, float factor) {}'
    )
    (folder / "kernels.toml").write_text(text)
    return read_project(folder / "kernels.toml")


def test_a_bundle_carries_its_operators(tmp_path):
    (declared,) = project_of(tmp_path, TOML).operators
    assert main(["build", str(tmp_path / "kernels.toml")]) == 0
    (stored,) = load_bundle(tmp_path / "bundle").manifest["operators"]
    assert OperatorSpec.from_manifest(stored) == declared


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[[operator]]", "[operator]", r"with a line \[\[operator\]\]"),
        ("mylib::scale", "scale", "give it a domain and a name"),
        ('kernel = "scale"', 'kernel = "scael"', "names the kernel 'scael'; the kernels are 'scale'"),
        ("block = 256", "blocks = 256", "unknown key 'blocks'; did you mean 'block'"),
        ("block = 256", "", "has no 'block'"),
        ("block = 256", "block = [1, 2, 3, 4]", "block has 4 sizes"),
        ("block = 256", "block = 2.5", "block is 2.5: expected an integer"),
        ("block = 256", 'block = "columns / 2"', "write a // b to round down"),
        ("block = 256", 'block = "columns +"', "which is no formula"),
        ("block = 256", 'block = "pow(2, 3)"', r"it has 'pow\(2, 3\)'"),
        ("block = 256", 'block = "factor"', "'factor', which is fp32 and no integer"),
        ("block = 256", 'block = "x"', "'x', which is a tensor"),
        ("block = 256", 'block = "n"', "has the argument 'n'; write its formula"),
        ("block = 256", 'block = 256\ninitial = { y = "z" }', "give 0, or an input of the same type"),
        ('x = "fp32[*rows, columns]"', 'x = "fp32"', "expected a type and its axes"),
        (
            'x = "fp32[*rows, columns]"',
            'x = "float[*rows, columns]"',
            "has the type 'float'; use one of fp32",
        ),
        ('x = "fp32[*rows, columns]"', 'x = "fp16[*rows, columns]"', r"but kernel 'scale' takes \*fp32"),
        ('x = "fp32[*rows, columns]"', 'x = "fp32[*rows, *columns]"', "of which one may start with"),
        ('x = "fp32[*rows, columns]"', 'z = "fp32[*rows, columns]"', "pointer 'x' is no input"),
        ('y = "fp32[*rows, columns]"', 'y = "fp32[*others]"', r"\*others, which no input has"),
        ('y = "fp32[*rows, columns]"', 'x = "fp32[*rows, columns]"', "name the input in `initial`"),
        ("block = 256", 'block = 256\nrequires = { it = "rows" }', "give a size and what it must be"),
        ("factor = 1e-5", "factr = 1e-5", "defaults names 'factr'"),
        ("block = 256", f"block = 256\n{TOML[TOML.index('[[operator]]') :]}", "is declared twice"),
    ],
)
def test_a_wrong_declaration_is_named(tmp_path, old, new, message):
    with pytest.raises(ArgumentError, match=f"kernels.toml: .*{message}"):
        project_of(tmp_path, TOML.replace(old, new))


@pytest.mark.parametrize("text", ["a - b * 3", "-a // b", "a % b", "cdiv(a, b) + min(a, max(b, 2))"])
def test_a_formula_means_what_python_means(text):
    formula = parse_formula(text, "it")
    for a, b in itertools.product((-7, 0, 6, 7), (-2, 3)):
        expected = eval(text, {"a": a, "b": b, "cdiv": lambda left, right: -(-left // right)})
        assert substitute(formula, {"a": (a,), "b": (b,)}) == (expected,)


def test_a_call_is_worked_out_as_far_as_its_sizes_are_fixed(tmp_path):
    (spec,) = project_of(tmp_path, TOML).operators
    bound = bind(spec, SIGNATURE, [Operand("float32", (2, -1, 300))], {}, "it")
    assert bound.results["y"].shape == [(2,), (Size(0, 1),), (300,)]
    assert (bound.arguments[:2], bound.arguments[3]) == (["y", "x"], 1e-5)
    assert [evaluate(one, lambda _: 5, None) for one in (bound.arguments[2], *bound.extents)] == [
        3000,
        12,
        1,
        1,
        256,
        1,
        1,
        0,
    ]
    with pytest.raises(BuildError, match=r"it: its input 'x' has the shape \(\)"):
        bind(spec, SIGNATURE, [Operand("float32", ())], {}, "it")


def test_a_required_size_is_checked_now_if_it_is_fixed_and_else_in_each_call(tmp_path):
    requiring = TOML + 'requires = { "the rest of its columns" = ["columns % 4", 0] }'
    (spec,) = project_of(tmp_path, requiring).operators
    assert OperatorSpec.from_manifest(spec.to_manifest()) == spec
    assert not bind(spec, SIGNATURE, [Operand("float32", (2, 8))], {}, "it").requirements
    ((found, wanted, _),) = bind(spec, SIGNATURE, [Operand("float32", (2, -1))], {}, "it").requirements
    assert (evaluate(found, lambda _: 7, None), wanted) == (3, (0,))
    with pytest.raises(BuildError, match="it: the rest of its columns is 3 instead of 0"):
        bind(spec, SIGNATURE, [Operand("float32", (2, 7))], {}, "it")


def test_a_change_to_our_own_operators_is_noticed():
    """Raise _REPAIRS_VERSION in tensoracle.runtime.graphs.onnx.rewrites, and then put the new digest here."""
    names = (
        "count_flags",
        "list_flags",
        "select_boxes",
        "join_boxes",
        "sort_rows",
        "roi_align",
        "scatter_rows",
    )
    listed = [spec for name in names for spec in operators.own_overloads(f"tensoracle::{name}")]
    every = [(spec.to_manifest(), operators.source_digest(spec.kernel)) for spec in listed]
    assert hashlib.sha256(repr(every).encode()).hexdigest()[:16] == "5b68354a4fb6b9fc"


FUSED = (
    *(
        "attention_192x128x64_mask",
        "attention_128x64x64_extra32_bias",
        "attention_mask",
        "rotate_heads_64_norm",
    ),
    *("grid_bias_64", "relative_bias_64", "depthwise_7x96_rows7_norm"),
)


def test_a_change_to_our_fused_kernels_is_noticed():
    """Raise _VERSION in tensoracle.runtime.graphs.onnx.forms, and then put the new digest here."""
    listed = [spec for name in FUSED for spec in operators.own_overloads(f"tensoracle::{name}")]
    for spec in listed:
        spec.check_against(operators.own_kernel(spec.kernel)[0].declaration()["signature"])
    every = [(spec.to_manifest(), operators.source_digest(spec.kernel)) for spec in listed]
    assert hashlib.sha256(repr(every).encode()).hexdigest()[:16] == "0382c80144c83f1f"


def test_the_attention_has_code_for_every_gpu_from_ampere_on(tmp_path):
    name = "attention_128x32x16_fp16"
    for file, content in operators.compile_own_kernel(name).items():
        (tmp_path / file).write_bytes(content)
    kernel, signature = load_bundle(tmp_path)[name], operators.own_kernel(name)[0].signature
    arguments = [None if kind.startswith("*") else 0 for _, kind in signature]
    chosen = {
        own: kernel.select(*arguments, compute_capability=own)["variant"] for own in (80, 89, 90, 100, 120)
    }
    assert chosen == dict.fromkeys(chosen, "portable") | {90: "hopper"}
