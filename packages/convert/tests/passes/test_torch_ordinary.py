"""Everyday modules give PyTorch's answers, at two sizes other than the example's."""

import pytest
from ordinary_modules import CASES, EXAMPLE, OTHER_SIZES, Holder, flat, nn, torch

from tensoracle import compile_module
from tensoracle.convert.onnx import export_module, reference_session, reform
from tensoracle.runtime.graphs.torch.replica import replicate


def exported(module, example, axes, dtype=None):
    def call(replica, tensors):
        return flat(replica(*tensors))

    with torch.no_grad():
        outputs = [f"output.{index}" for index in range(len(call(module, example.values())))]
        rewrites = {"dtype": dtype, "keep_fp32": (), "outputs": ()}
        return export_module(replicate(module), call, example, axes, outputs, rewrites, id, id).model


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
def test_the_graph_that_tensorrt_is_given(name, caplog):
    case = CASES[name]
    module, example = (
        case.module(),
        {f"inputs.{index}": own for index, own in enumerate(case.inputs(EXAMPLE))},
    )
    model = exported(module, example, case.options().get("axes", {}))
    assert ("every expert for every token" in caplog.text) == (name == "masks")
    for node in model.graph.all_nodes():
        assert node.op_type not in ("NonZero", "DFT", "Col2Im")
        assert node.attributes.get_string("reduction", "none") == "none"
    with reference_session(model) as session:

        def run(*inputs):
            answers = session({name: own.numpy() for name, own in zip(example, inputs, strict=True)})
            return list(map(torch.from_numpy, answers.values()))

        assert_right(case, module, run, 1e-4)


def test_layers_that_share_their_weights_have_one_copy_of_them():
    def twice(parts, x):
        for norm in parts.norms:
            q, k, v = (layer(norm(x)).unflatten(2, (2, 16)).transpose(1, 2) for layer in parts.layers)
            x = x + torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x

    layers = nn.ModuleList(nn.Linear(32, 32) for _ in "qkv")
    module = Holder(
        twice, {"layers": layers, "norms": nn.ModuleList([nn.Identity(), nn.LayerNorm(32)])}
    ).eval()
    model = exported(module, {"x": torch.randn(2, 3, 32)}, {}, "float16")
    reform(model, "default")
    assert sum(value.shape == [32, 32] for value in model.graph.initializers.values()) == 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, None) for name in CASES),
        *((name, "float16") for name in ("a_projected_lstm", "transformer_masks", "spectra", "resampling")),
    ],
)
def test_the_engine(name, dtype):
    case = CASES[name]
    module, example = case.module().cuda(), tuple(tensor.cuda() for tensor in case.inputs(EXAMPLE))
    fast = compile_module(module, example, dtype=dtype, **case.options())
    assert_right(case, module, fast, 3e-2 if dtype else 3e-3, "cuda")
