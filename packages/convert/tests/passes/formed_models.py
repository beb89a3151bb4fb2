"""A model in one of its forms, beside onnxruntime's answer for the fp32 model."""

from onnx_models import relative_error

from tensoracle.convert.onnx import Target, load_model, reference_session, reform, rewrite
from tensoracle.runtime import from_onnx, open_engine

HEADER = '<ir_version: 10, opset_import: ["" : 23]>'


def checked_form(path, inputs, form="default", usual=None, **rewrites):
    """The model in that form, once its answer has been compared with the fp32 model's."""
    model = load_model(path)
    rewrite(model, dtype="float16", **rewrites)
    reform(model, form, target=Target(usual=usual or {name: own.shape for name, own in inputs.items()}))
    with reference_session(load_model(path)) as source, reference_session(model.clone()) as changed:
        expected, found = source(inputs), changed(inputs)
    for name in expected:
        assert found[name].shape == expected[name].shape
        assert relative_error(found[name], expected[name]) < 2e-3
    return model


def assert_runs_alike(path, inputs, dtype, dims):
    with (
        open_engine(from_onnx(path, dtype=dtype), name="m", dims=dims, verify=False) as engine,
        reference_session(load_model(path)) as source,
    ):
        assert relative_error(engine(inputs)["y"], source(inputs)["y"]) < (
            4e-3 if dtype == "float16" else 3e-2
        )


def count(model, operator):
    return sum(node.op_type == operator for node in model.graph)
