"""The graph that TensorRT gets for a module, run carelessly on the CPU and compared with PyTorch."""

import number_cases as cases
import numpy as np
import pytest
from careless_evaluator import built_graph, run_carelessly
from torch_models import torch

from tensoracle.core import BuildError
from tensoracle.runtime import build_engine, from_torch
from tensoracle.runtime.arrays.torch_tensors import to_array, to_tensor


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def on_the_cpu(module, args, *, axes=None, dtype=None, **options):
    graph = from_torch(module, args, axes=axes, dtype=dtype)
    model = built_graph(graph, **options)[1]

    def run(*tensors):
        inputs = dict(zip(graph.input_names, map(to_array, tensors), strict=True))
        return [to_tensor(np.array(result), "cpu") for result in run_carelessly(model, inputs)]

    return run


def test_functions_are_right_for_large_tiny_zero_and_non_finite_values():
    cases.check_functions(on_the_cpu)


def test_quotients_and_remainders_are_exact():
    cases.check_division(on_the_cpu)


@pytest.mark.parametrize("halved", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_functions_are_right_in_16_bits(dtype, halved):
    cases.check_functions_in_16_bits(on_the_cpu, dtype, halved=halved)


def test_arguments_that_the_exporter_ignores_are_honoured():
    cases.check_arguments(on_the_cpu)


def test_a_convolution_that_two_norms_share_keeps_the_weights_of_each():
    class Levels(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.shared = torch.nn.Conv2d(2, 2, 1)
            self.norms = torch.nn.ModuleList(torch.nn.BatchNorm2d(2, eps=eps) for eps in (0.1, 3))

        def forward(self, x):
            return [norm(self.shared(x + index)) for index, norm in enumerate(self.norms)]

    module, x = Levels().eval(), torch.randn(1, 2, 3, 3)
    torch.testing.assert_close(on_the_cpu(module, (x,))(x), module(x))


@pytest.mark.parametrize("include_self", [False, True])
def test_a_scattered_mean_is_written_with_sums(include_self):
    from tensoracle.convert.onnx.export.replacements import scatter_reduce

    arguments = torch.randn(2, 4), 1, torch.tensor([[0, 0, 2], [3, 3, 3]]), torch.randn(2, 3), "mean"
    expected = torch.scatter_reduce(*arguments, include_self=include_self)
    torch.testing.assert_close(scatter_reduce(*arguments, include_self), expected)


def test_a_masked_placeholder_does_not_reach_the_real_tokens():
    cases.check_masked_placeholder(on_the_cpu)


@pytest.mark.parametrize("halved", [False, True])
def test_left_padding_gets_the_answer_of_fp32(halved):
    cases.check_left_padding(on_the_cpu, halved=halved)


def test_alibi_is_right_at_the_largest_length():
    cases.check_alibi(on_the_cpu, 512)


def test_a_call_that_no_engine_can_answer_is_refused_with_its_line():
    class Updating(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.batch_norm(x, torch.zeros(3), torch.ones(3), training=True)

    with pytest.raises(
        BuildError, match=r"aten\.batch_norm.*test_torch_numbers\.py:\d+.*\n.*running statistics"
    ):
        build_engine(from_torch(Updating().eval(), torch.randn(4, 3)), name="m")
