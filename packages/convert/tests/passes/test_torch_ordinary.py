"""Everyday modules give PyTorch's answers, at two sizes other than the example's."""

import pytest
from ordinary_modules import CASES, EXAMPLE, OTHER_SIZES, flat, torch

from tensoracle import compile_module
from tensoracle.convert.onnx import export_module, reference_session
from tensoracle.runtime.graphs.torch.replica import replicate


def assert_right(case, module, run, tolerance, device="cpu"):
    for sizes in OTHER_SIZES:
        inputs = [tensor.to(device) for tensor in case.inputs(sizes)]
        with torch.no_grad():
            expected = flat(module(*inputs))
        for found, own in zip(flat(run(*inputs)), expected, strict=True):
            scale = float(own.abs().max()) if own.is_floating_point() else 0
            torch.testing.assert_close(found, own, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize(
    "name",
    [name for name, case in CASES.items() if case.in_ci],
)
def test_the_graph_that_tensorrt_is_given(name):
    case = CASES[name]
    module, example = (
        case.module(),
        {f"inputs.{index}": own for index, own in enumerate(case.inputs(EXAMPLE))},
    )
    with torch.no_grad():
        outputs = [f"output.{index}" for index in range(len(flat(module(*example.values()))))]
        exported = export_module(
            replicate(module),
            lambda replica, tensors: flat(replica(*tensors)),
            example,
            case.options().get("axes", {}),
            outputs,
            {"dtype": None, "keep_fp32": (), "outputs": ()},
            lambda _: None,
            lambda _: None,
        )
    for node in exported.model.graph.all_nodes():
        assert node.op_type not in ("NonZero", "DFT", "Col2Im")
        assert node.attributes.get_string("reduction", "none") == "none"
    with reference_session(exported.model) as session:

        def run(*inputs):
            answers = session({name: own.numpy() for name, own in zip(example, inputs, strict=True)})
            return list(map(torch.from_numpy, answers.values()))

        assert_right(case, module, run, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, None) for name in CASES),
        *((name, "float16") for name in ("recurrent_layers", "transformer_masks", "spectra", "resampling")),
    ],
)
def test_the_engine(name, dtype):
    case = CASES[name]
    module, example = case.module().cuda(), tuple(tensor.cuda() for tensor in case.inputs(EXAMPLE))
    fast = compile_module(module, example, dtype=dtype, **case.options())
    assert_right(case, module, fast, 3e-2 if dtype else 3e-3, "cuda")
