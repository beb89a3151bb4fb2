"""An index outside its table gives NaN in its row, and leaves the other rows alone."""

import numpy as np
import pytest
from onnx_models import written
from repaired_models import (
    BAD_INDICES,
    BATCH,
    GOOD_INDICES,
    IDS,
    NAN,
    ROWS,
    TABLE,
    Case,
    X,
    after_lookup,
    with_bad_rows,
)

from tensoracle.convert.onnx import load_model, rewrite
from tensoracle.convert.onnx.rewriting import prepare
from tensoracle.core import BuildError
from tensoracle.runtime import build_engine, from_onnx


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("name", BAD_INDICES)
def test_a_bad_index_is_never_a_plausible_answer(tmp_path, name, dtype):
    BAD_INDICES[name].assert_right_without_a_gpu(tmp_path, dtype)


@pytest.mark.parametrize("name", GOOD_INDICES)
def test_a_guard_changes_nothing_for_good_indices(tmp_path, name):
    GOOD_INDICES[name].assert_right_without_a_gpu(tmp_path)


@pytest.mark.parametrize("opset", [9, 11, 13])
def test_older_operator_sets(tmp_path, opset):
    case = after_lookup("float[b,2,4]", "y = Relu(e)", with_bad_rows(ROWS.clip(0)))
    case.opset = opset
    case.assert_right_without_a_gpu(tmp_path)


@pytest.mark.parametrize("batch", ["b", "3"])
def test_rows_that_were_merged_are_told_apart(tmp_path, batch):
    text = f"""g (int64[{batch},2] ids) => (float[{batch},8] y) {{
        all = Reshape(ids, flat)  e = Gather(table, all)  r = Relu(e)  y = Reshape(r, rows) }}"""
    constants = {"table": TABLE, "flat": np.array([-1]), "rows": np.array([-1, 8])}
    expected = with_bad_rows(ROWS.clip(0).reshape(3, 8))
    Case(
        text, {"ids": IDS}, constants, [expected], BATCH if batch == "b" else None
    ).assert_right_without_a_gpu(tmp_path)


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Gather<axis=1>(x, i)  y = Relu(c)",
        "e = Gather(table, i)  t = Transpose(e)  p = MatMul(e, t)  y = Relu(p)",
    ],
    ids=["columns", "all pairs"],
)
def test_an_index_that_every_row_depends_on_marks_them_all_although_the_sizes_agree(tmp_path, nodes):
    text = f"g (float[3,10] x, int64[3] i) => (float[3,3] y) {{ {nodes} }}"
    case = Case(text, {"x": X, "i": np.array([0, 10, 1])}, {"table": TABLE}, [np.full((3, 3), NAN)])
    case.assert_right_without_a_gpu(tmp_path)


def test_only_the_outputs_that_depend_on_it_are_marked(tmp_path):
    text = "g (int64[3] i, float[3,10] x) => (int8[3] y, float[3,10] z) { e = Gather(t, i)  y = Cast<to=3>(e)  z = Relu(x) }"
    expected = [np.int8([6, -128, 5]), X.clip(0)]
    Case(
        text, {"i": np.array([1, 2, 0]), "x": X}, {"t": np.float32([5, 6])}, expected
    ).assert_right_without_a_gpu(tmp_path)


@pytest.mark.parametrize(("index", "expected"), [(3, TABLE[3]), (10, np.full(4, NAN))])
def test_in_a_branch(tmp_path, index, expected):
    text = """g (int64 i, bool c) => (float[4] y) { y = If(c) <
        then_branch = a () => (float[4] p) { p = Gather(table, i) }, else_branch = b () => (float[4] q) { q = Neg(ones) }> }"""
    constants = {"table": TABLE, "ones": np.ones(4, "f4")}
    for taken, result in ((True, expected), (False, -constants["ones"])):
        Case(
            text, {"i": np.array(index), "c": np.array(taken)}, constants, [result]
        ).assert_right_without_a_gpu(tmp_path)


@pytest.mark.parametrize(("last", "expected"), [(3, TABLE[[1, 3]].cumsum(0)), (10, np.full((2, 4), NAN))])
def test_in_a_scan(tmp_path, last, expected):
    text = """g (int64[2] ids) => (float[2,4] y) { end, y = Scan(zeros, ids) <num_scan_inputs = 1,
        body = body (float[4] total, int64 id) => (float[4] more, float[4] each) {
            row = Gather(table, id)  more = Add(total, row)  each = Identity(more) }> }"""
    constants = {"table": TABLE, "zeros": np.zeros(4, "f4")}
    Case(text, {"ids": np.array([1, last])}, constants, [expected]).assert_right_without_a_gpu(tmp_path)


@pytest.mark.parametrize(("last", "expected"), [(1, TABLE[[7, 5]]), (3, np.full((2, 4), NAN))])
@pytest.mark.parametrize("lookup", ["Gather(table, k)", "Gather(rows, i)"], ids=["as indices", "as a table"])
def test_behind_a_branch_that_has_a_guard_of_its_own(tmp_path, lookup, last, expected):
    text = f"""g (int64[2] i, bool c) => (float[2,4] y) {{
        k, rows = If(c) <
            then_branch = a () => (int64[2] p, float[?,4] u) {{ p = Gather(order, i)  u = Gather(table, order) }},
            else_branch = b () => (int64[2] q, float[?,4] v) {{ q = Neg(i)  v = Neg(table) }}>
        y = {lookup} }}"""
    inputs, constants = (
        {"i": np.array([2, last]), "c": np.array(True)},
        {"table": TABLE, "order": np.array([3, 5, 7])},
    )
    case = Case(text, inputs, constants, [expected])
    case.assert_right(tmp_path, case.rewritten_answer(tmp_path), 1e-5)


def test_a_cache_is_not_written_past_its_end(tmp_path):
    text = "g (float[2,1,4,8] past, float[2,1,2,8] new, int64[2] at) => (float[2,1,4,8] y) { y = TensorScatter(past, new, at) }"
    expected = np.zeros((2, 1, 4, 8))
    expected[0, :, 2:], expected[1, :, :2] = 1, NAN
    inputs = {
        "past": np.zeros((2, 1, 4, 8), "f4"),
        "new": np.ones((2, 1, 2, 8), "f4"),
        "at": np.array([2, 3]),
    }
    Case(text, inputs, expected=[expected], opset=24).assert_right_without_a_gpu(tmp_path)


@pytest.mark.parametrize(
    ("nodes", "is_guarded"),
    [
        ("k = ArgMax<axis=1>(x)  y = Gather(table, k)", False),
        ("k = ArgMax<axis=0>(x)  y = Gather(x, k)", False),
        ("k = ArgMax<axis=0>(x)  y = Gather(table, k)", True),
        ("v, k = TopK(x, two)  y = ScatterElements<axis=1>(x, k, v)", False),
        ("k = Clip(i, zero, nine)  y = Gather(table, k)", False),
        ("c = Clip(i, zero, nine)  k = Add(c, one)  y = Gather(table, k)", True),
        ("k = Mod(i, nine)  y = Gather(table, k)", False),
        ("k = Min(i, nine)  y = Gather(table, k)", True),
        ("p = Less(i, nine)  k = Cast<to=7>(p)  y = Gather(table, k)", False),
        ("y = Gather<axis=1>(x, nine)", False),
        ("s = Shape(x)  n = Gather(s, zero)  k = Range(zero, n, one)  y = Gather(x, k)", False),
    ],
)
def test_indices_that_are_sure_to_be_valid_get_no_guard(tmp_path, nodes, is_guarded):
    numbers = {"zero": 0, "one": 1, "nine": 9, "two": [2]}
    path = written(
        tmp_path / "m.onnx",
        f"g (float[b,10] x, int64[b] i) => (float[] y) {{ {nodes} }}",
        table=TABLE,
        **numbers,
    )
    assert prepare(load_model(path)) == ["guard_indices"] * is_guarded


def test_a_guarded_embedding_is_in_16_bits_and_its_output_needs_no_mark(tmp_path):
    model = load_model(BAD_INDICES["an embedding"].write(tmp_path))
    rewrite(model, dtype="float16")
    floats = [
        (node.op_type, node.outputs[0].dtype.name)
        for node in model.graph
        if node.outputs[0].dtype.is_floating_point()
    ]
    assert floats == [("Gather", "FLOAT16"), ("Where", "FLOAT16"), ("MatMul", "FLOAT16"), ("Cast", "FLOAT")]


def test_a_model_whose_outputs_could_not_show_it_is_refused(tmp_path):
    case = after_lookup("bool[b,2,4]", "y = Less(e, zero)", None, zero=np.float32(0))
    with pytest.raises(
        BuildError, match=r"the Gather that computes 'e' .* no value to spare.* clip the indices"
    ) as caught:
        build_engine(from_onnx(case.write(tmp_path)), name="m", dims=BATCH)
    assert caught.value.kind == "index"
