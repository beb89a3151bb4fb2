"""What running a pass tells: whether it changed the model, and what went wrong."""

import onnx_ir as ir
import pytest
from onnx_models import written
from sample_networks import digest, samples

from tensoracle.convert.onnx import Target, load_model, reform, rewrite
from tensoracle.convert.onnx.graph.passes import FunctionPass, run_passes
from tensoracle.core import BuildError


@pytest.fixture
def model(tmp_path):
    return load_model(
        written(tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { a = Neg(x)  y = Abs(a) }")
    )


def measured_target(model, varying_size):
    shapes = {value.name: value.shape or () for value in model.graph.inputs}
    usual = {
        name: [size if isinstance(size, int) else varying_size for size in own]
        for name, own in shapes.items()
    }
    return Target(capability=90, usual=usual)


def test_each_pass_says_whether_it_changed_the_model_and_changes_some_sample(tmp_path, monkeypatch):
    call, outcomes = FunctionPass.call, {}

    def watched(self, model):
        before = digest(model)
        result = call(self, model)
        outcomes.setdefault(self.name, set()).add((result.modified, digest(model) != before))
        return result

    monkeypatch.setattr(FunctionPass, "call", watched)
    for name, source in samples(tmp_path).items():
        for dtype in (None, "float16"):
            model = source.clone()
            rewrite(model, dtype=dtype)
            # Its pass pays only for large batches, and the others' for small ones.
            reform(
                model, "default", target=measured_target(source, 1000 if name == "squeeze and excite" else 2)
            )
            reform(model, "as_written", accumulate="float32")
    assert outcomes == {name: {(True, True), (False, False)} for name in outcomes}
    assert {"guard_indices", "change_precision", "fuse_qkv_projections"} < outcomes.keys()


def test_rewriting_a_clone_leaves_the_model_as_it_was(tmp_path):
    for name, source in samples(tmp_path).items():
        before, model = str(source), source.clone()
        rewrite(model, dtype="float16")
        reform(model, "default")
        assert str(source) == before, name


def test_a_refusal_reaches_the_caller_as_it_was_raised(model):
    refusal, cause = BuildError("refused"), KeyError("x")

    def refuse(model):
        raise refusal from cause

    with pytest.raises(BuildError) as caught:
        run_passes(model, [refuse])
    assert (caught.value, caught.value.__cause__) == (refusal, cause)


def test_a_pass_that_leaves_a_value_out_of_scope_is_named(model):
    def lose_a_value(model):
        model.graph[1].replace_input_with(0, ir.Value(name="lost"))
        return True

    with pytest.raises(BuildError, match="pass lose_a_value, the graph reads 'lost'"):
        run_passes(model, [lose_a_value])
