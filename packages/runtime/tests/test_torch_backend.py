"""torch.compile(model, backend="tensoracle")."""

import gc
import weakref

import pytest
from torch_engines import close, device, exports, onnxruntime_for_a_gpu  # noqa: F401
from torch_models import library, torch

from tensoracle.runtime.pytorch.dynamo import pieces

nn, F = torch.nn, torch.nn.functional
library("onnxscript")


@pytest.fixture(autouse=True)
def made(monkeypatch):
    """The pieces that the backend makes."""
    torch.compiler.reset()
    found, create = [], pieces.LazyPiece.__init__

    def note(self, *arguments):
        create(self, *arguments)
        found.append(self)

    monkeypatch.setattr(pieces.LazyPiece, "__init__", note)
    with torch.no_grad():
        yield found


def calls(made):
    return [(piece.tally.by_engine, piece.tally.by_pytorch) for piece in made]


def compiled(function, **options):
    return torch.compile(function, backend="tensoracle", options=options or None)


def perceptron(place):
    return (
        nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Linear(16, 4))
        .eval()
        .to(place)
    )


def test_weights_are_live_and_gradients_stay_in_pytorch(device, made, exports):
    model, x = perceptron(device), torch.randn(4, 16, device=device)
    fast = compiled(model)
    before = fast(x)
    assert close(before, model(x))
    with torch.enable_grad():
        fast.train()(x).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert close(fast.eval()(x), model(x))
    assert not close(fast(x), before)
    other = perceptron(device)
    assert close(compiled(other)(x), other(x))
    assert (sum(count for count, _ in calls(made)), exports) == (4, ["Piece"])
    memory = weakref.ref(other[0].weight.untyped_storage())
    del other
    gc.collect()
    gc.collect()
    assert memory() is None


def test_frozen_keeps_the_weights_and_a_later_run_exports_nothing(device, made, exports):
    model, x = perceptron(device), torch.randn(4, 16, device=device)
    expected = model(x)
    for _ in range(2):
        torch.compiler.reset()
        fast = compiled(model, frozen=True)
        assert close(fast(x), expected)
    model[0].weight.neg_()
    assert close(fast(x), expected)
    assert (calls(made), exports) == ([(1, 0), (2, 0)], ["Piece"])


@torch.library.custom_op("tensoracle_tests::shifted", mutates_args=())
def shifted(x: torch.Tensor) -> torch.Tensor:
    return x + x.stride(0)


shifted.register_fake(torch.empty_like)


def test_sizes_vary_across_a_custom_operator(device, made, exports):
    layer = nn.Linear(8, 8).to(device)

    def function(x):
        batch, length, _ = x.shape
        y = shifted(layer(x).tanh().cos().flatten(0, 1))
        return (y.sin() * 2).reshape(batch, length, -1).sum(1) / length, length + 1

    fast = torch.compile(function, backend="tensoracle", dynamic=True)
    for shape in [(2, 5), (3, 7), (4, 4), (40, 30)]:
        x = torch.randn(*shape, 8, device=device)
        found, length = fast(x)
        assert close(found, function(x)[0])
        assert length == shape[1] + 1
    assert (calls(made), len(exports)) == ([(4, 0), (4, 0)], 4)


def test_views_strides_and_writes_are_as_in_pytorch(device, made):
    def function(x, total):
        y = (x * 2).tanh().exp()
        row, flipped = y[0], y.t().sin()
        y += 1
        total.add_(row)
        row.zero_()
        noise = torch.rand_like(y)
        return y, row, shifted(flipped), x[1:], (y + noise - noise).relu()

    x = torch.randn(3, 5, device=device)
    totals = torch.ones(2, 5, device=device)
    found, expected = compiled(function)(x, totals[0]), function(x, totals[1])
    assert all(map(close, found, expected))
    assert close(totals[0], totals[1])
    assert found[0].data_ptr() == found[1].data_ptr()
    assert found[3].data_ptr() == x[1].data_ptr()
    assert calls(made) == [(1, 0), (1, 0)]


def test_an_operator_that_does_not_build_is_cut_out_once(device, made, exports):
    def function(x):
        y = torch.linalg.matrix_exp((x * 0.5).tanh() - 0.25)
        return (y + 1).sigmoid() * 3

    x = torch.randn(4, 4, device=device)
    assert close(compiled(function)(x), function(x))
    assert calls(made) == [(0, 0), (1, 0), (1, 0)]
    torch.compiler.reset()
    exports.clear()
    assert close(compiled(function)(x), function(x))
    assert (calls(made)[3:], exports) == ([(0, 0), (1, 0), (1, 0)], [])
    with pytest.raises(Exception, match="matrix_exp"):
        compiled(function, strict=True)(x)


def test_a_small_graph_has_no_piece_and_a_wrong_option_is_named(device, made):
    x = torch.randn(4, device=device)
    assert torch.equal(compiled(lambda x: x.sin().cos())(x), x.sin().cos())
    assert not made
    with pytest.raises(Exception, match="unexpected keyword argument 'dtpye'"):
        compiled(lambda x: x + 1, dtpye="float16")(x)


@pytest.mark.gpu
def test_a_triton_kernel_runs_between_two_pieces(made):
    from triton_model import WithTriton

    model = WithTriton(256, 1).eval().cuda().half()
    fast = compiled(model)
    for rows in (8, 24, 16):
        x = torch.randn(rows, 256, device="cuda").half()
        assert close(fast(x), model(x), 5e-3)
    assert calls(made) == [(1, 0), (1, 0), (2, 0), (2, 0)]


def test_pytorch_answers_forward_mode_differentiation(device):
    model, x, forward_ad = perceptron(device), torch.randn(4, 16, device=device), torch.autograd.forward_ad
    fast = compiled(model)
    fast(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        found, expected = (forward_ad.unpack_dual(one) for one in (fast(dual), model(dual)))
        assert close(found.tangent, expected.tangent)
