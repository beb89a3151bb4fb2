"""Engines on values unlike their example, against PyTorch on the CPU."""

import number_cases as cases
import pytest
from torch_models import torch

from tensoracle.runtime import compile_module

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def on_the_gpu(module, args, **options):
    fast = compile_module(module, args, **options)
    return lambda *tensors: [result.cpu() for result in fast(*tensors)]


def test_functions_are_right_for_large_tiny_zero_and_non_finite_values():
    cases.check_functions(on_the_gpu)


def test_quotients_and_remainders_are_exact():
    cases.check_division(on_the_gpu)


@pytest.mark.parametrize(("dtype", "halved"), [(torch.float16, False), (torch.bfloat16, True)])
def test_functions_are_right_in_16_bits(dtype, halved):
    cases.check_functions_in_16_bits(on_the_gpu, dtype, halved=halved)


def test_arguments_that_the_exporter_ignores_are_honoured():
    cases.check_arguments(on_the_gpu)


def test_a_masked_placeholder_does_not_reach_the_real_tokens():
    cases.check_masked_placeholder(on_the_gpu)


def test_left_padding_gets_the_answer_of_fp32():
    cases.check_left_padding(on_the_gpu, halved=False)


def test_alibi_is_right_at_the_largest_length():
    cases.check_alibi(on_the_gpu, 4096)
