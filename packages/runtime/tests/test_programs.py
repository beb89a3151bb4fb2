"""Building programs: what goes into the entry, and what is refused. Running them is in test_gpu_programs.py."""

import contextlib
import json
import shutil
import struct

import numpy as np
import pytest
from program_graphs import (
    LAYER_NORM,
    LOOPING,
    ROWS,
    SOURCES,
    WIDTH,
    alone,
    attending,
    between,
    build_bundle,
    bundle,
    deep,
    mark,
    model_of,
    product,
    rows_input,
)

from tensoracle.cache import Cache, Remote
from tensoracle.core import ArgumentError, BuildError, CorruptCubinError, SignatureError
from tensoracle.runtime import add_operator, build_engine, from_onnx, trt


def build(graph, **options):
    return build_engine(graph, **{"name": "m", "kernels": [bundle()], "dims": ROWS} | options)


def sections_of(entry):
    content = entry.path.read_bytes()
    version, _, header_size, chunks = struct.unpack_from("<4I", content, 8)
    body = -(-(32 + header_size + 4 * chunks) // 4096) * 4096
    places = json.loads(content[32 : 32 + header_size])["sections"]
    return version, {
        name: content[body + start : body + start + size] for name, (start, size) in places.items()
    }


def steps_of(entry):
    return [step.get("name", "plan") for step in json.loads(sections_of(entry)[1]["program"])["steps"]]


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    return build(between, cache_dir=tmp_path_factory.mktemp("programs"))


def test_a_kernel_runs_between_two_plans_in_a_file_of_version_2(entry):
    version, sections = sections_of(entry)
    assert (version, steps_of(entry), entry.launches) == (
        2,
        ["plan", "mylib::scale", "plan"],
        ("mylib::scale",),
    )
    for cubin in bundle().glob("*.cubin"):
        assert sections[f"bundle/0/{cubin.name}"] == cubin.read_bytes()


def test_a_program_is_fetched_from_the_remote(entry, tmp_path, monkeypatch):
    pytest.importorskip("fsspec")
    monkeypatch.setenv("TENSORACLE_REMOTE", str(tmp_path / "remote"))
    (tmp_path / "remote").mkdir()
    Remote().push(Cache(entry.path.parents[1]), entry.key)
    fetched = build(between, cache_dir=tmp_path / "other")
    assert (fetched.reason, fetched.launches) == ("fetched", entry.launches)
    assert fetched.path.read_bytes() == entry.path.read_bytes()


def test_an_engine_that_calls_no_operator_stays_a_plan_of_version_1():
    plain = build(
        lambda network, _: mark(network, y=product(network, rows_input(network), np.eye(WIDTH, dtype="f4")))
    )
    version, sections = sections_of(plain)
    assert (version, "plan" in sections, plain.launches) == (1, True, ())


def test_a_kernel_alone_needs_no_plan():
    assert steps_of(build(alone)) == ["mylib::scale"]


def test_each_weight_is_in_one_plan_and_a_call_that_nothing_reads_is_left_out():
    weights = np.random.default_rng(0).standard_normal((2, 512, 512)).astype(np.float32)

    def graph(network, _):
        x = network.add_input("x", trt.float32, (-1, 512))
        x.set_dimension_name(0, "rows")
        add_operator(network, "mylib::variant", x)
        scaled = add_operator(network, "mylib::scale", product(network, x, weights[0]), factor=2)
        mark(network, y=product(network, scaled, weights[1]))

    built = build(graph, tf32=True)
    assert built.launches == ("mylib::scale",)
    plans = [content for name, content in sections_of(built)[1].items() if name.startswith("plan/")]
    assert [len(plan) // weights[0].nbytes for plan in plans] == [1, 1]


def test_a_tensor_that_crosses_several_cuts_is_computed_once():
    program = json.loads(sections_of(build(deep))[1]["program"])
    plans = [step for step in program["steps"] if "plan" in step]
    first = [tensor["name"] for tensor in program["tensors"]].index("first")
    assert [first in plan["outputs"].values() for plan in plans] == [True, False, False, False]
    assert [first in plan["inputs"].values() for plan in plans] == [False, True, True, True]


def test_a_changed_kernel_is_a_miss_that_names_it_even_with_a_graph_version(tmp_path):
    source = shutil.copytree(SOURCES, tmp_path / "source")
    assert build(alone, graph_version="1").built
    assert not build(alone, graph_version="1", kernels=shutil.copytree(bundle(), tmp_path / "moved")).built
    code = source / "operators.cu"
    code.write_text(code.read_text().replace("* factor", "/ factor"))
    changed = build(alone, graph_version="1", kernels=build_bundle(source, tmp_path / "changed", ["sm80"]))
    assert changed.built
    assert "model.kernels.scale:" in changed.reason


def test_another_attribute_is_another_entry():
    def graph(factor):
        return lambda network, _: mark(
            network, y=add_operator(network, "mylib::scale", rows_input(network), factor=factor)
        )

    assert [build(graph(factor)).built for factor in (2.0, 2.0, 2.5)] == [True, False, True]


def test_a_damaged_cubin_is_refused_before_anything_is_built(tmp_path):
    damaged = shutil.copytree(bundle(), tmp_path / "damaged")
    cubin = next(damaged.glob("scale*.cubin"))
    cubin.write_bytes(cubin.read_bytes()[:-1] + b"x")
    with pytest.raises(CorruptCubinError, match="SHA-256"):
        build(alone, kernels=damaged)


def test_the_source_of_a_bundle_is_not_taken_for_one():
    with pytest.raises(ArgumentError, match="tensoracle producer build"):
        build(alone, kernels=SOURCES)


def calling(name, shape=(-1, WIDTH), dtype="float32", **named):
    def graph(network, _):
        x = network.add_input("x", getattr(trt, dtype), shape)
        x.set_dimension_name(0, "rows")
        mark(network, y=add_operator(network, name, x, **named))

    return graph


ADDED = {"rows": np.zeros((3, 5), np.float32), "places": np.zeros(3, np.int64)}


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (calling("mylib::scael"), "there is no operator 'mylib::scael'. Did you mean 'mylib::scale'"),
        (calling("mylib::scale"), r"needs the attribute 'factor' \(fp32\)"),
        (calling("mylib::scale", factor="2"), "attribute 'factor' is '2', which is no fp32"),
        (calling("mylib::scale", factor=2, shift=1), "the attribute 'shift'; its attributes are factor"),
        (
            calling("mylib::scale", dtype="float16", factor=2),
            r"'x' is float16, and is declared fp32\[rows, columns\]",
        ),
        (calling("mylib::scale", (-1, 2, 4), factor=2), r"'x' has the shape \(-1, 2, 4\), and is declared"),
        (calling("mylib::add_rows"), "needs the input 'rows'"),
        (calling("mylib::add_rows", **ADDED), r"'rows' has the shape \(3, 5\).*axis 1 must be 8"),
        (calling("mylib::add_rows", **ADDED, bins=1 << 40), "'bins' is 1099511627776, which is no i32"),
        (
            calling("mylib::variant", (-1, 128)),
            r"\(16, 128\): its grid is \(1, 1, 1\) and its block \(2048, 1, 1\)",
        ),
    ],
)
def test_a_wrong_call_is_named_at_the_build(graph, message):
    with pytest.raises(BuildError, match=message):
        build(graph)


def test_what_takes_one_plan_says_why_it_cannot_take_a_program(entry, tmp_path):
    from tensoracle.cache import Cache

    with pytest.raises(ArgumentError, match="is a program: it launches kernels between its plans"):
        entry.save_plan(tmp_path / "model.plan")
    with pytest.raises(SignatureError, match="is a program: it launches 'mylib::scale'"):
        Cache(entry.path.parents[1]).export_triton(tmp_path / "repository")
    assert not list(tmp_path.iterdir())


SCALED = "g (float[rows, 8] x) => (float[rows, 8] y) {{ r = Relu(x) s = mylib.scale{} (r) y = Neg(s) }}"


def test_an_onnx_node_calls_the_operator_of_its_name(caplog):
    built = build(from_onnx(model_of(SCALED.format("<factor = 2.0>"))))
    assert steps_of(built) == ["plan", "mylib::scale", "plan"]
    assert "nothing but its kernel can compute 'mylib::scale'" in caplog.text


def test_a_wrong_onnx_node_is_named():
    with pytest.raises(BuildError, match="in the scale that computes 's': it needs the attribute 'factor'"):
        build(from_onnx(model_of(SCALED.format(""))))


def test_an_onnx_node_with_no_bundle_is_told_of_kernels():
    with pytest.raises(BuildError, match=r"kernels="):
        build(from_onnx(model_of(SCALED.format("<factor = 2.0>"))), kernels=None)


def test_a_kernels_constants_are_in_the_program_and_in_no_plan():
    model = model_of(
        """g (float[rows, 2] x) => (float[rows, 2] y) <float[2] gamma = {1, 2}, float[2] beta = {3, 4}>
        { y = example.residual_layer_norm(x, x, gamma, beta) }"""
    )
    built = build(from_onnx(model, dtype="float16"), kernels=bundle(LAYER_NORM), verify=False)
    constants = [content for name, content in sections_of(built)[1].items() if name.startswith("constant/")]
    assert constants == [np.array(values, np.float16).tobytes() for values in ([1, 2], [3, 4])]


def test_a_local_function_of_an_operators_name_is_its_reference(caplog):
    body = """<domain: "mylib", opset_import: ["" : 18]>
        scale <factor> (x) => (y) { f = Constant<value_float: float = @factor>() y = Mul(x, f) }"""
    built = build(from_onnx(model_of(SCALED.format("<factor = 2.0>") + body)))
    assert built.launches == ("mylib::scale",)
    assert any(name.startswith("sample/") for name in sections_of(built)[1])
    assert "not checked" not in caplog.text


def test_tensorrts_own_selecting_layer_is_told_of_our_kernels():
    def graph(network, _):
        mark(network, y=network.add_non_zero(rows_input(network)).get_output(0))

    with pytest.raises((BuildError, SignatureError), match="ONNX"):
        build(graph)


def test_a_program_cannot_be_refittable(monkeypatch):
    monkeypatch.setattr(
        "tensoracle.runtime.resolving.entries.DeviceScope", lambda _: contextlib.nullcontext()
    )
    with pytest.raises(BuildError, match="cannot be refittable: it launches 'mylib::scale'"):
        build(between, refittable=True)


def test_an_attention_may_come_before_a_cut_whose_sizes_vary():
    assert steps_of(build(attending, kernels=bundle(LAYER_NORM))) == [
        "plan",
        "example::residual_layer_norm",
        "plan",
    ]


def test_loops_and_conditionals_go_whole_into_one_plan():
    built = build(from_onnx(model_of(LOOPING)), verify=False)
    assert steps_of(built) == ["plan", "mylib::scale", "plan", "mylib::scale 2"]
