"""Modules that call a custom operator, or whose sizes depend on the data."""

import pytest
from program_graphs import LAYER_NORM, bundle
from torch_models import torch

from tensoracle.core import BuildError, SampleCheckError
from tensoracle.runtime import build_engine, compile_module, debug, from_torch

nn = torch.nn


@torch.library.custom_op("mylib::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float = 2.0) -> torch.Tensor:
    # With a factor of 5, it is not what the kernel computes.
    return x * factor + (factor == 5)


@torch.library.custom_op("example::residual_layer_norm", mutates_args=())
def layer_norm(
    gamma: torch.Tensor, beta: torch.Tensor, x: torch.Tensor, residual: torch.Tensor
) -> torch.Tensor:
    return nn.functional.layer_norm(x + residual, gamma.shape, gamma, beta)


scale.register_fake(lambda x, factor=2.0: torch.empty_like(x))
layer_norm.register_fake(lambda gamma, beta, x, residual: torch.empty_like(x))


class Computes(nn.Module):
    def __init__(self, function, width=4):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.linear = function, nn.Linear(width, width)
        self.gamma, self.beta = (nn.Parameter(torch.randn(width)) for _ in range(2))
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.function(self, x)


def normalised(module, x):
    return module.linear(layer_norm(module.gamma, module.beta, module.linear(x), x))


def vision():
    try:
        import torchvision
    except (ImportError, RuntimeError):
        pytest.skip("torchvision is not installed")
    return torchvision.ops


def build(module, x, **options):
    keywords = {"dtype": options.pop("dtype", None), "axes": {"x": {0: "rows"}}}
    return build_engine(from_torch(module, x, **keywords), name="m", dims={"rows": (1, 4, 9)}, **options)


def test_a_custom_operator_becomes_a_launch_in_the_modules_type():
    entry = build(Computes(normalised), torch.randn(3, 2, 4), dtype="float16", kernels=bundle(LAYER_NORM))
    assert len(entry.launches) == 1
    assert "residual_layer_norm" in entry.launches[0]


def test_a_custom_operator_that_is_not_declared_is_told_of_kernels():
    with pytest.raises(BuildError, match=r"(?s)It has no scale.*test_torch_programs.py.*kernels="):
        build(Computes(lambda _, x: scale(x)), torch.randn(3, 4))


def test_a_custom_operator_of_the_wrong_type_is_named_with_its_line():
    with pytest.raises(
        BuildError, match=r"test_torch_programs.py.*its input 'x' is float32, and is declared fp16"
    ):
        build(Computes(normalised), torch.randn(3, 4), kernels=bundle(LAYER_NORM))


@pytest.mark.gpu
@pytest.mark.parametrize("half", [True, False])
def test_the_examples_layer_norm_gives_the_modules_answers(half):
    module, x = Computes(normalised, 768).cuda(), torch.randn(2, 5, 768, device="cuda")
    if half:
        module, x = module.half(), x.half()
    options = {"axes": {"x": {1: "length"}}, "dims": {"length": (1, 5, 20)}, "kernels": [bundle(LAYER_NORM)]}
    fast = compile_module(module, x, dtype="float16", **options)
    for length in (1, 20):
        x = torch.randn(2, length, 768, device="cuda", dtype=x.dtype)
        torch.testing.assert_close(fast(x), module(x), rtol=0.02, atol=0.02)


@pytest.mark.gpu
def test_the_operators_own_implementation_is_the_checks_reference():
    x = torch.randn(3, 4, device="cuda")
    module = Computes(lambda module, x: scale(module.linear(x))).cuda()
    torch.testing.assert_close(compile_module(module, x, kernels=bundle())(x), module(x))
    with pytest.raises(SampleCheckError, match="gives wrong answers"):
        compile_module(Computes(lambda _, x: scale(x, 5)).cuda(), x, kernels=bundle())


@pytest.mark.gpu
def test_live_weights_reach_a_kernel_and_the_plans_around_it():
    module, x = Computes(normalised, 64).cuda().half(), torch.randn(3, 64, device="cuda").half()
    fast = compile_module(module, x, kernels=bundle(LAYER_NORM), live_weights=True)
    module.gamma.mul_(2)
    module.linear.weight.neg_()
    fast.update()
    torch.testing.assert_close(fast(x), module(x), rtol=0.02, atol=0.02)


def corners(x):
    return torch.cat([x[:, :2], x[:, :2] + x[:, 2:].abs() + 1], 1)


def detect(_, x):
    passing = x[:, 0] > 0
    boxes, scores, labels = corners(x)[passing], x[passing, 1], (x[passing, 2] > 0).long()
    kept = vision().batched_nms(boxes, scores, labels, 0.2)[:5]
    return boxes[kept], scores[kept], labels[kept]


def pool(module, x):
    image = torch.linspace(0, 9, 2 * 8 * 8, device=x.device).sin().reshape(1, 2, 8, 8)
    pooled = vision().roi_align(image, [corners(x)[x[:, 0] > 0] + 2], (2, 1), 1.5, aligned=True)
    return module.linear(pooled.flatten(1)).softmax(1)


def best_first(_, x):
    kept = x[x[:, 0] > 0]
    return kept[kept[:, 1].argsort(descending=True)[:4]]


def written_back(module, x):
    rows = torch.where(x[:, 0] > 0)[0]
    return x.index_put((rows,), module.linear(x[rows]))


SELECTING = {
    "mask": lambda _, x: x[x[:, 0] > 0],
    "elements": lambda _, x: (x[x > 0], torch.masked_select(x, x < 0).exp()),
    "nonzero": lambda _, x: ((x > 0).nonzero(), *torch.where(x < 0)),
    "reduced": lambda _, x: x[x[:, 0] > 0].sum(0) / (1 + x[x > 0].numel()),
    "joined": lambda _, x: torch.cat([x[x[:, 0] > 0], torch.ones_like(x[x[:, 1] > 0])]).T,
    "best_first": best_first,
    "written_back": written_back,
    "swapped_corners": lambda _, x: vision().nms(x, x.sum(1), 0.1),
    "detect": detect,
    "pool": pool,
}


def test_a_mask_gives_an_output_of_true_length():
    assert len(build(Computes(SELECTING["mask"]), torch.randn(3, 4)).launches) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", SELECTING)
def test_a_module_that_selects_gives_pytorchs_answers_from_no_rows_up(name):
    module = Computes(SELECTING[name]).cuda()
    fast = compile_module(
        module, torch.randn(9, 4, device="cuda"), axes={"x": {0: "rows"}}, dims={"rows": (1, 9, 60)}
    )
    for rows, shift in ((1, 0), (60, 0), (9, -99), (9, 9), *[(23, 0)] * 6):
        x = torch.randn(rows, 4, device="cuda") + shift
        torch.testing.assert_close(fast(x), module(x))


@pytest.mark.gpu
def test_debug_finds_a_kernel_that_differs_from_its_operator():
    module = Computes(lambda module, x: module.linear(scale(module.linear(x), 5))).cuda()
    diagnosis = debug(from_torch(module, torch.randn(3, 4, device="cuda")), kernels=bundle())
    assert diagnosis.faults[0].operator == "scale"
