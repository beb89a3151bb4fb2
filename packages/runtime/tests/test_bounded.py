"""What follows a size that depends on the data runs at its upper bound, and gives onnxruntime's answers."""

import types

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from bounded_models import CASES, bounded_inputs, bounded_model
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from program_graphs import model_of

from tensoracle.convert.onnx import rewrite
from tensoracle.convert.onnx.programs.bounded import run_at_upper_bounds
from tensoracle.core import BuildError
from tensoracle.runtime import from_onnx, open_engine
from tensoracle.runtime.graphs.onnx import forms

SUPPRESSION = """g (float[1, N, 4] b, float[1, 1, N] s, int64[1] most, float[1] overlap) => (int64[n, 3] y)
    { y = NonMaxSuppression(b, s, most, overlap) }"""


def answers(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


class StandIn(OpRun):
    """For a kernel, on the CPU. Past the true length it leaves the last valid index, where the kernels leave 0."""

    op_domain = "tensoracle"


class count_flags(StandIn):
    def _run(self, flags):
        return (np.zeros(1, np.int32),)


class list_flags(StandIn):
    def _run(self, flags, counts):
        found = np.flatnonzero(flags)
        return np.pad(found, (0, flags.size - found.size), constant_values=flags.size - 1), np.array(
            [found.size]
        )


class select_boxes(StandIn):
    def _run(self, boxes, scores, valid, most, overlap, least, bound, **attributes):
        given = {
            "b": boxes[:, : valid[0]],
            "s": scores[..., : valid[0]],
            "most": np.minimum(most, bound),
            "overlap": overlap,
        }
        chosen = answers(model_of(SUPPRESSION), given)[0][:, 2]
        return np.pad(chosen, (0, scores.size - chosen.size)), np.array([chosen.size])


class join_boxes(StandIn):
    def _run(self, chosen, counts):
        return np.stack([0 * chosen, 0 * chosen, chosen], 1), counts


class sort_rows(StandIn):
    def _run(self, x, valid, largest_first):
        return (np.pad(np.argsort(-x[: valid[0]], kind="stable"), (0, x.size - valid[0])),)


def at_upper_bounds(proto):
    """A function from inputs to the output, and to its shape before it is cut."""
    model = ir.from_proto(proto)
    rewrite(model)
    lengths = run_at_upper_bounds(model, {})
    evaluator = ReferenceEvaluator(
        ir.to_proto(model), new_ops=[count_flags, list_flags, select_boxes, join_boxes, sort_rows]
    )

    def run(inputs):
        with np.errstate(all="ignore"):
            found = dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))
        true = {axis: found[name].item() for axis, name in lengths.get("y", ())}
        shape = [true.get(axis, size) for axis, size in enumerate(found["y"].shape)]
        return found["y"].reshape(-1)[: int(np.prod(shape))].reshape(shape), found["y"].shape

    return run


@pytest.mark.parametrize("name", CASES)
def test_the_true_rows_are_the_models_and_no_shape_depends_on_the_data(name):
    model = bounded_model(name)
    run = at_upper_bounds(model)
    for inputs in bounded_inputs():
        found, bound = run(inputs)
        np.testing.assert_allclose(found, answers(model, inputs)[0], 1e-5, 1e-6, strict=True)
    assert run(inputs | {"s": -inputs["s"]})[1] == bound


@pytest.mark.parametrize(
    ("nodes", "why"),
    [
        ("y = Squeeze(k)", "name the axes to drop"),
        ("y, z = Split<num_outputs = 2>(k)", "take slices instead"),
        ('y = Einsum<equation = "ij->ji">(k)', "keep the rows past the true size out"),
        ("n = Shape(k) m = Div(nine, n) y = ConstantOfShape(m)", "has no upper bound"),
    ],
)
def test_a_node_that_cannot_run_at_a_bound_is_named_with_the_cause(nodes, why):
    model = model_of(
        f"g (float[4, 4] x, bool[4] m0) => (float[a, b] y) <int64 nine = {{9}}> {{ k = Compress<axis = 0>(x, m0) {nodes} }}"
    )
    with pytest.raises(BuildError, match=f"that computes 'y' follows a size that depends on the data.*{why}"):
        run_at_upper_bounds(ir.from_proto(model), {})


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_an_engine_gives_the_models_answers_at_their_true_length(name):
    model = bounded_model(name)
    engine = open_engine(from_onnx(model), name=name, dims={"N": (1, 8, 12)})
    for inputs in [*bounded_inputs()] * 2:
        np.testing.assert_allclose(engine(inputs)["y"], answers(model, inputs)[0], 1e-4, 1e-5, strict=True)


def test_full_tensorrt_is_left_what_cannot_run_at_a_bound(monkeypatch):
    model = model_of(
        """g (float[4, 4] x, bool[4] m) => (float[4] y) { k = Compress<axis = 0>(x, m) y = Einsum<equation = "ij->j">(k) }"""
    )
    parsed = []
    monkeypatch.setattr(forms, "active_backend", lambda: types.SimpleNamespace(is_rtx=False, version="11.0"))
    monkeypatch.setattr(forms, "parse_model", lambda _, path, source: parsed.extend(ir.load(path).graph))
    from_onnx(model)(None)
    assert [node.op_type for node in parsed] == ["Compress", "Einsum"]
