"""The outputs that a compiled module allocates ahead of a call are as good as that call's own."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch_models import torch

from tensoracle.core import ArgumentError, StateError
from tensoracle.runtime import Buckets, compile_module

pytestmark = pytest.mark.gpu
WIDTH = 128
MOST_ROWS = (4 << 20) // (4 * WIDTH)


class Twice(torch.nn.Module):
    def forward(self, x):
        return x + x


class Both(torch.nn.Module):
    def forward(self, a, b):
        return a + a, b + b


class Weighed(torch.nn.Module):
    def forward(self, a, b, *rest, c, gain=1):
        return (a + 2 * b + 4 * rest[0] + 8 * c if rest else a + 2 * b + 8 * c).sum(0) * gain


def rows(count, value=1.0):
    return torch.full((count, WIDTH), float(value), device="cuda")


@pytest.fixture(
    params=[{"dims": {"batch": (1, 4, 8)}}, {"dims": {"batch": Buckets(4, 8)}, "pad": 0}], ids=str
)
def fast(request):
    with compile_module(Twice().eval(), rows(2), **request.param) as compiled:
        yield compiled


def test_no_result_is_written_again_whatever_the_order_of_shapes(fast):
    counts = [2] * 6 + [4] * 6 + [2, 4] * 3 + [3, 3, 4, 4, 3, 3]
    results = [fast(rows(count, index)) for index, count in enumerate(counts)]
    for index, count in enumerate(counts):
        assert torch.equal(results[index], rows(count, 2 * index))


def test_threads_never_share_a_result(fast):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda index: fast(rows(4, index)), range(400)))
    assert all(torch.equal(result, rows(4, 2 * index)) for index, result in enumerate(results))


def test_a_result_has_the_place_mode_and_stream_of_its_own_call(fast):
    x, side = rows(4), torch.cuda.Stream()
    with torch.inference_mode():
        assert all(fast(x).is_inference() for _ in range(3))
    assert not any(fast(x).is_inference() for _ in range(3))
    assert fast(x.cpu()).device.type == "cpu"
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        result = fast(x)
    (segment,) = (
        one
        for one in torch.cuda.memory_snapshot()
        if 0 <= result.data_ptr() - one["address"] < one["total_size"]
    )
    assert segment["stream"] == side.cuda_stream


def test_a_refused_call_leaves_the_next_one_right(fast):
    for _ in range(3):
        fast(rows(4))
    with pytest.raises(ArgumentError, match="int32") as refusal:
        fast(rows(4).int())
    assert "cast" not in str(refusal.value)
    assert torch.equal(fast(rows(4, 3)), rows(4, 6))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_any_dense_tensor_is_read_as_torch_reads_it(fast, device):
    def random(*shape, **options):
        return torch.randn(*shape, device=device, **options)

    for x in [
        random(WIDTH, 4).t(),
        random(4, 2 * WIDTH)[:, ::2],
        random(1, WIDTH).expand(4, -1),
        random(4, WIDTH, requires_grad=True),
        random(WIDTH, 4, requires_grad=True).t() * 3,
        torch.nn.Parameter(random(4, WIDTH)),
        random(4, WIDTH, dtype=torch.complex64).conj().imag,
    ] * 2:
        result = fast(x)
        assert torch.equal(result, x + x)
        assert (type(result), result.requires_grad) == (torch.Tensor, x.requires_grad)


def test_a_tensor_with_no_dense_memory_is_refused(fast):
    for x in (rows(4).to_sparse(), rows(4).to("meta")):
        with pytest.raises(ArgumentError, match="input 'x'"):
            fast(x)


def test_each_output_has_its_own_shape_when_only_one_changes():
    axes, dims = {"a": ["n"], "b": ["m"]}, {"n": (1, 2, 4), "m": (1, 2, 4)}
    both = compile_module(Both().eval(), (rows(2), rows(3)), axes=axes, dims=dims)
    for _ in range(3):
        both(a=rows(2), b=rows(3))
    assert [len(one) for one in both(b=rows(2), a=rows(3))] == [3, 2]
    for count in (3, 3, 3, 1):
        first, second = both(rows(2, 1).cpu(), rows(count, 2))
        assert torch.equal(first, rows(2, 2))
        assert torch.equal(second, rows(count, 4))


def test_each_argument_reaches_its_own_input_however_it_is_given():
    a, b, c, more = (rows(1, 16**power) for power in range(4))
    module = Weighed().eval()
    with compile_module(module, (a, b), {"c": c}) as fast:
        for args, kwargs in [
            ((a, b), {"c": c}),
            ((b,), {"c": a, "b": c}),
            ((), {"c": b, "b": a, "a": c}),
            ((c, a), {"c": b, "gain": 1}),
        ] * 3:
            assert torch.equal(fast(*args, **kwargs), module(*args, **kwargs))
        for args, kwargs in [((a, b, c), {}), ((a, b), {"gain": c}), ((a, b), {}), ((a, 1), {"c": c})]:
            with pytest.raises(ArgumentError, match="the argument"):
                fast(*args, **kwargs)
        with pytest.raises(TypeError, match="multiple values for argument 'a'"):
            fast(a, b, a=c)
    with compile_module(module, (a, b, more), {"c": c}) as fast:
        assert torch.equal(fast(more, a, b, c=c), module(more, a, b, c=c))


def test_outputs_of_one_shape_serve_inputs_of_several():
    with compile_module(
        Weighed().eval(), (rows(2), rows(2)), {"c": rows(2)}, dims={"batch": (1, 2, 4)}
    ) as fast:
        counts = [1, 2, 3, 4, 4, 4, 2]
        results = [fast(rows(count), rows(count), c=rows(count)) for count in counts]
        with pytest.raises(ArgumentError, match="shape"):
            fast(rows(5), rows(5), c=rows(5))
    assert [result.unique().tolist() for result in results] == [[11 * count] for count in counts]


@pytest.mark.parametrize(("count", "held"), [(4, 4 * 4 * WIDTH), (MOST_ROWS + 1, 0)])
def test_one_small_set_is_held_once_a_call_repeats_until_closing(count, held):
    x = rows(count)
    fast = compile_module(Twice().eval(), x)

    def allocated():
        gc.collect()
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    fast(x)
    before = allocated()
    for _ in range(5):
        fast(x)
    assert allocated() - before == held
    fast.close()
    assert allocated() == before
    with pytest.raises(StateError):
        fast(x)
