"""Writes, state, random draws and branches on a size: done as the module does them, or refused with the line."""

import itertools
import random
import time

import numpy as np
import pytest
from torch_engines import Does, device, onnxruntime_for_a_gpu  # noqa: F401
from torch_models import library, torch

from tensoracle.core import ArgumentError, BuildError
from tensoracle.runtime import build_engine, compile_module, from_torch

nn, F = torch.nn, torch.nn.functional
library("onnxscript")
HERE = r"test_torch_effects.py:\d+"
LENGTH = {"axes": {"x": {1: "length"}}}


def refusal(module, example, *, axes=None, **options):
    with pytest.raises(BuildError) as caught:
        build_engine(from_torch(module, example, axes=axes), name="m", **options)
    return caught


class Step(nn.Module):
    def forward(self, x, state, place):
        state[place] = state[place] * 0.5 + x
        return state.sum(0).tanh()


def test_a_write_to_an_input_is_done_on_a_build_and_on_a_hit(device):  # noqa: F811
    module, x = Step().eval(), torch.randn(1, 8, device=device)
    for built in (True, False):
        ours, theirs = torch.zeros(2, 8, 4, device=device).mT
        fast = compile_module(module, (x, ours, torch.tensor([3], device=device)))
        assert (fast.engine.entry.built, bool(ours.any())) == (built, False)
        for row in (0, 2, 0):
            place = torch.tensor([row], device=device)
            torch.testing.assert_close(fast(x, ours, place), module(x, theirs, place))
        torch.testing.assert_close(ours, theirs)
    with pytest.raises(ArgumentError, match="writes to its input 'state', which shares memory with 'x'"):
        fast(ours[:1], ours, place)
    refusal(module, (x, ours, place)).match("writes to its argument 'state'")


@pytest.mark.parametrize(
    "write",
    [
        lambda _, x: F.relu(x, inplace=True) + 1,
        lambda _, x: x.data.view(-1)[::2].zero_() + x.sum(),
        lambda _, x: torch.add(x, 1, out=x) * 2,
    ],
)
def test_a_bare_engine_is_refused_for_any_write_to_its_input(write):
    refusal(Does(write), torch.randn(2, 4)).match(f"writes to its argument 'x', at .*{HERE}")


def test_what_a_module_puts_into_its_arguments_is_put_there(device):  # noqa: F811
    def remember(_, x):
        x["steps"].append(x["last"])
        x["last"] = x["last"] * 2
        return x.pop("bias") + 1

    def arguments():
        return {"last": torch.ones(3, device=device), "steps": [], "bias": torch.zeros(3, device=device)}

    ours, theirs, module = arguments(), arguments(), Does(remember)
    steps = ours["steps"]
    torch.testing.assert_close(compile_module(module, (arguments(),))(ours), module(theirs))
    torch.testing.assert_close(ours, theirs)
    assert ours["steps"] is steps
    refusal(module, (arguments(),)).match("writes to its argument 'x'")


class Keeping(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.register_buffer("cache", torch.zeros(4, 8))
        self.weight = nn.Parameter(torch.ones(8))
        self.function, self.hidden, self.calls, self.seen = function, None, 0, []
        self.eval()

    def forward(self, x):
        return self.function(self, x)


OUTSIDE = torch.zeros(4, 8)


def buffer_in_place(self, x):
    self.cache[:2] = x[:2]
    return x + self.cache


def buffer_replaced(self, x):
    self.cache = x * 2
    return x + 1


def buffer_counts(self, x):
    self.cache += 1e-9
    return x + self.cache


def attribute_read_by_the_next_call(self, x):
    before, self.hidden = self.hidden, x * 2
    return x * 2 if before is None else torch.maximum(before, x * 2)


def weight_written(self, x):
    self.weight.data[:4].mul_(2)
    return x * self.weight


def global_written(self, x):
    return x + OUTSIDE.add_(x)


def counter_decides_later(self, x):
    self.calls += 1
    return x * 2 if self.calls % 100 == 0 else x + 1


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (buffer_in_place, "writes to its 'cache'"),
        (buffer_replaced, "sets its buffer 'cache'"),
        (buffer_counts, "each call changes its 'cache'"),
        (attribute_read_by_the_next_call, "a tensor that an earlier call computed"),
        (weight_written, "writes to its 'weight'"),
        (global_written, "a tensor that outlives the call"),
        (counter_decides_later, "counts its calls in 'calls'"),
    ],
)
def test_state_is_refused_with_its_line_and_nothing_is_written(function, words, half):
    module, x = Keeping(function), torch.randn(4, 8)
    caught = refusal(module.half(), x.half()) if half else refusal(module, x)
    assert caught.value.kind == "state"
    caught.match(f"{words}.*{HERE}")
    assert (module.weight.sum(), module.cache.any(), OUTSIDE.any(), module.calls) == (8, False, False, 0)


def test_caches_logs_counters_and_ignored_draws_are_no_state(device):  # noqa: F811
    def harmless(self, x):
        if self.hidden is None:
            self.hidden = torch.arange(8, device=x.device).sin()
        self.calls += 1
        self.seen.append(x * 3)
        self.started = time.time()
        skips = self.training and torch.rand([]) < random.random()
        scratch = torch.tensor([1.0] * 8, device=x.device)
        scratch += x[0] + torch.rand([]).numel() + 0 * np.sign(np.random.random())
        return x if skips else F.dropout(x, 0.5, self.training) * self.hidden + scratch

    module, x = Keeping(harmless).to(device), torch.randn(4, 8, device=device)
    fast = compile_module(module, x)
    for _ in range(2):
        torch.testing.assert_close(module(x), fast(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: (x - torch.rand_like(x).log().neg().log()).argmax(-1),
        lambda _, x: torch.multinomial(x.softmax(-1), 1),
        lambda _, x: x + 1e-9 * torch.empty_like(x).normal_(),
        lambda _, x: F.dropout(x, 1e-9, training=True),
        lambda _, x: x * 2 if torch.rand([]) < 1e-9 else x + 1,
        lambda _, x: F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=1e-9),
    ],
)
def test_a_random_draw_is_refused_even_if_the_example_hides_it(function):
    example = torch.zeros(1, 50)
    example[0, 3] = 30
    caught = refusal(Does(function), example)
    assert caught.value.kind == "random"
    caught.match(HERE)


@pytest.mark.parametrize(
    "limit",
    [lambda: 1e6 + random.randrange(2), lambda: 1e6 + np.random.rand(), itertools.count(10**6).__next__],
)
def test_a_number_that_python_changes_on_each_call_is_refused(limit):
    random.seed(0)
    refusal(Does(lambda _, x: x.clamp(max=limit())), torch.randn(4)).match(f"each time.*clamp.*{HERE}")


def one_size(_, x):
    if x.shape[1] == 37:
        return x * 2
    return x + 1


def a_little(_, x):
    if x.shape[1] > 40:
        return x * 1.002
    return x * 1.001


def for_large_values(_, x):
    if x.shape[1] % 16 == 0:
        return x.clamp(max=20)
    return x * 1


def for_one_token(_, x):
    return x.cumsum(1) * (1 if x.shape[1] > 1 else 2)


def twice(_, x):
    if x.shape[1] > 20:
        return x * (2 if x.shape[1] > 50 else 1)
    return x * 1


@pytest.mark.parametrize(
    ("function", "length"),
    [(one_size, 37), (a_little, 41), (for_large_values, 16), (for_one_token, 1), (twice, 64)],
)
def test_a_branch_on_a_size_is_refused_with_its_line_and_the_advice_works(function, length):
    module, x = Does(function), torch.randn(2, 5)
    caught = refusal(module, x, dims={"length": (1, 8, 64)}, **LENGTH)
    caught.match(f"branches on a size, at .*{HERE}.*for length = {length} than for length = 5")
    assert build_engine(from_torch(module, x, **LENGTH), name="m", dims={"length": (2, 8, 15)}).built


def test_a_branch_on_two_sizes_together_is_refused():
    module = Does(lambda _, x: x * 2 if x.shape[0] * x.shape[1] > 500 else x + 1)
    dims = {"batch": (1, 2, 32), "length": (1, 8, 32)}
    refusal(module, torch.randn(2, 5), axes={"x": ["batch", "length"]}, dims=dims).match(
        "batch = 32, length = 32"
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: (x[:, :12] if x.shape[1] > 12 else x).mean(1),
        lambda _, x: x[:, 0] if x.shape[1] == 1 else x.sum(1),
        lambda _, x: (F.pad(x, (0, -x.shape[1] % 4)) if x.shape[1] % 4 else x).sum(1),
    ],
)
def test_a_branch_of_which_one_side_is_right_for_both_builds(function, device):  # noqa: F811
    module = Does(function)
    fast = compile_module(module, torch.randn(2, 5, device=device), dims={"length": (1, 8, 64)}, **LENGTH)
    for length in (1, 8, 13, 64):
        torch.testing.assert_close(fast(x := torch.randn(2, length, device=device)), module(x))
