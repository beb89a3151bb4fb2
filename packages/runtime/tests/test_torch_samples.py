"""What a module's entry stores to check its engine by: made-up inputs, at which shapes, and in how much room."""

import json

import numpy as np
import pytest
from onnx_models import stored
from torch_engines import Does
from torch_models import library, torch

from tensoracle.core import BuildError, _native
from tensoracle.runtime import Buckets, build_engine, from_torch
from tensoracle.runtime.graphs.references import stored_references
from tensoracle.runtime.graphs.torch.like_example import candidates

nn = torch.nn
library("onnxscript")
BOTH = {"x": ["batch", "length"]}


def opened(entry):
    return _native.open_entry(json.dumps({"path": str(entry.path)}))


def test_each_axis_is_checked_alone_at_1_and_at_its_end_on_values_that_do_not_repeat():
    module = Does(lambda self, x: self.table(x).cumsum(1), table=nn.Embedding(5000, 2))
    dims = {"batch": (1, 4, 300), "length": (1, 16, 20_000)}
    entry = build_engine(
        from_torch(module, torch.randint(4096, 5000, (3, 8)), axes=BOTH), name="m", dims=dims
    )
    samples = {one.inputs["x"].shape: (one, layouts) for one, layouts in stored_references(opened(entry))}
    assert samples.keys() >= {(1, 8), (3, 1), (300, 2), (2, 20_000), (1, 1)}
    longest, layouts = samples[2, 20_000]
    ids = longest.inputs["x"]
    assert len({window.tobytes() for window in ids.reshape(-1, 4)}) == ids.size // 4
    expected = module(torch.tensor(ids)).detach().numpy().ravel()[:: layouts["output"][1]]
    np.testing.assert_allclose(longest.outputs["output"], expected, rtol=1e-6)


def test_the_samples_of_many_large_buckets_take_little_room():
    module = nn.Conv2d(3, 4, 2, 2).eval()
    graph = from_torch(module, torch.randn(1, 3, 320, 320))
    entry = build_engine(graph, name="m", dims={"batch": Buckets(*range(1, 25))})
    assert len(stored(entry)) == 24
    assert entry.size - len(opened(entry).plan()) < 8 << 20


def test_no_value_of_the_example_is_stored():
    class Both(nn.Embedding):
        def forward(self, ids, x):
            return super().forward(ids) * x

    ids, x = torch.tensor([list(b"A private sentence.")]), torch.randn(1, 19, 4) + 1234.5
    entry = build_engine(from_torch(Both(256, 4).eval(), (ids, x)), name="m", dims={"batch": (1, 2, 4)})
    content = entry.path.read_bytes()
    assert ids[0, :4].numpy().tobytes() not in content
    assert not any(value.tobytes() in content for value in x.numpy().ravel())
    assert b"1234." not in content


class Structured(nn.Module):
    """Each column has a table of its own size, and the offsets must be in order."""

    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Embedding(3, 4), nn.Embedding(1000, 4)

    def forward(self, columns, variances, offsets):
        if not torch.compiler.is_exporting():
            assert offsets[0] == 0 and (offsets.diff() > 0).all()  # noqa: PT018
        return (self.small(columns[:, 0]) + self.large(columns[:, 1])) * (variances + 3).sqrt() + offsets


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_structured_inputs_are_made_up_in_a_way_that_the_module_takes(place):
    example = torch.tensor([[2, 900]] * 50), torch.full((50, 4), -2.5), torch.tensor([0, 5, 9, 70])
    graph = from_torch(Structured().eval().to(place), tuple(one.to(place) for one in example))
    ((sample, _),) = stored_references(opened(build_engine(graph, name="m")))
    assert np.isfinite(sample.outputs["output"]).all()
    assert sample.inputs["offsets"].tolist() == [0, 1, 2, 3]


class Cached(nn.Module):
    def forward(self, cache, new, positions):
        return cache.index_copy(0, positions, new)


@pytest.mark.parametrize("first", [1, 40])
def test_the_positions_of_a_write_do_not_repeat_at_any_size(first):
    example = torch.zeros(64, 4), torch.randn(1, 4), torch.tensor([first])
    graph = from_torch(Cached().eval(), example, axes={"new": ["n"], "positions": ["n"]})
    entry = build_engine(graph, name="m", dims={"n": (1, 8, 64)})
    positions = [sample.inputs["positions"] for sample, _ in stored_references(opened(entry))]
    assert max(map(len, positions)) == 64
    assert all(len(set(own)) == len(own) for own in positions)


def test_a_module_that_takes_no_made_up_input_is_checked_on_those_of_verify():
    def picky(_, x):
        assert torch.compiler.is_exporting() or (x % 7 == 3).all()
        return x + 1

    graph = from_torch(Does(picky), torch.tensor([3, 10, 17, 24]))
    with pytest.raises(BuildError, match=r"every made-up input.*verify="):
        build_engine(graph, name="m")
    assert stored(build_engine(graph, name="m", verify={"x": np.full(4, 31)}))[0][1]["x"].tolist() == [31] * 4


@pytest.mark.parametrize(
    ("function", "independent"),
    [
        (lambda _, x: x.softmax(1), {"batch": {"x": 0, "output": 0}}),
        (lambda _, x: x.cumsum(0).T, {"length": {"x": 1, "output": 0}}),
        (lambda _, x: x.softmax(1) / x.abs().max(), {}),
        (lambda _, x: x.clamp(min=x.max() - 30).softmax(1), {}),
        (lambda _, x: x.sum(1) * (torch.arange(x.shape[0]) < 20), {}),
        (lambda _, x: (x.sum(1), x.mean()), {}),
    ],
)
def test_the_axes_whose_rows_are_computed_alone_are_noted(function, independent):
    graph = from_torch(Does(function), torch.randn(3, 8), axes=BOTH)
    entry = build_engine(graph, name="m", dims={"batch": (1, 4, 32), "length": (1, 8, 16)})
    assert json.loads(opened(entry).describe())["build"]["notes"].get("rows", {}) == independent


def test_only_an_output_that_near_ties_decide_gets_a_wider_limit():
    def ranked(self, x):
        scores = self.layer(x)
        return scores, scores.topk(100).indices, (x > 0).long()

    graph = from_torch(Does(ranked, layer=nn.Linear(16, 1000)), torch.randn(2, 16), dtype="float16")
    limits = [own["limit"] for own in stored(build_engine(graph, name="m"))[0][0]["rule"]["outputs"].values()]
    assert limits[0] == limits[2] == 0.03 < limits[1]


def test_sizes_that_do_not_fit_in_memory_are_a_clear_error():
    graph = from_torch(Does(lambda _, x: (x.T * x).sum(1)), torch.randn(1, 8), axes={"x": {1: "length"}})
    with pytest.raises(BuildError, match=r"\(1, 5000000\).*runs out of memory.*smaller sizes"):
        build_engine(graph, name="m", dims={"length": (1, 8, 5_000_000)})


def test_the_check_leaves_torchs_settings_alone_and_is_exact_whatever_they_are():
    seen = []

    def product(self, x):
        seen.append(torch.get_float32_matmul_precision())
        return self.layer(x)

    module = Does(product, layer=nn.Linear(256, 256))
    torch.set_float32_matmul_precision("medium")
    try:
        ((sample, _),) = stored_references(
            opened(build_engine(from_torch(module, torch.randn(64, 256)), name="m"))
        )
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(seen) == {"medium"}
    exact = module.layer.double()(torch.tensor(sample.inputs["x"]).double()).detach().numpy()
    np.testing.assert_allclose(sample.outputs["output"], exact.ravel(), atol=1e-5)


@pytest.mark.parametrize(("name", "seen"), [("mask", 1), ("key_padding_mask", 0)])
def test_a_batch_that_is_mostly_padding_gives_masks_with_no_empty_row(name, seen):
    example = np.full((4, 16), 1 - seen)
    example[0], example[:, 0] = seen, seen
    made = candidates(name, example)[0].make((6, 8), np.random.default_rng(0))
    assert (made[:, :6] == seen).all()
    assert (made != seen).any()
