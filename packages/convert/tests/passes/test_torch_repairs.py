"""The repairs, as a PyTorch module meets them."""

import numpy as np
import pytest
from torch_engines import device, onnxruntime_for_a_gpu  # noqa: F401
from torch_models import TEXT_AXES, make_case, torch

from tensoracle.convert.onnx import reference_session, reform
from tensoracle.core import BuildError
from tensoracle.runtime import compile_module, from_torch
from tensoracle.runtime.graphs.torch.opening import OpenedModule

nn = torch.nn
IDS = torch.tensor([[1, 2], [3, 4], [5, 6]])
BAD_IDS = torch.tensor([[1, 2], [3, -1], [10, 6]])
SIZES = {"axes": TEXT_AXES, "dims": {"batch": (1, 3, 8), "length": (1, 2, 8)}}


def rewritten(module, example, dims=None, **keywords):
    opened = OpenedModule(from_torch(module.eval(), example, **keywords), {"name": "m", "dims": dims})
    opened.identify()
    return opened.rewritten().model


def answer(model, **inputs):
    with reference_session(model) as run:
        return list(run({name: tensor.numpy() for name, tensor in inputs.items()}).values())


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.gru = nn.Embedding(10, 4), nn.GRU(4, 4, batch_first=True)
        self.table = nn.Parameter(torch.randn(10, 4))

    def forward(self, ids):
        steps = self.gru(self.embedding(ids))[0]
        return steps[torch.arange(ids.shape[0]), steps[..., 0].argmax(1)], self.table[ids].amax(1)


def assert_only_bad_rows_are_nan(module, found):
    """An embedding rejects a negative id, and `table[ids]` counts it from the end."""
    with torch.no_grad():
        first, second = module(BAD_IDS % 10)
    first[1:], second[2:] = torch.nan, torch.nan
    for one, expected in zip(found, (first, second), strict=True):
        np.testing.assert_allclose(one, expected, atol=5e-3)


def test_an_id_that_pytorch_rejects_gives_nan_in_its_row():
    module = Lookups()
    assert_only_bad_rows_are_nan(module, answer(rewritten(module, IDS, **SIZES), ids=BAD_IDS))


@pytest.mark.gpu
def test_an_id_that_pytorch_rejects_gives_nan_in_its_row_on_the_gpu():
    module = Lookups().eval()
    assert_only_bad_rows_are_nan(module, [one.cpu() for one in compile_module(module, IDS, **SIZES)(BAD_IDS)])


def test_bert_keeps_its_faster_forms_and_its_other_rows():
    case = make_case("bert", small=True)
    inputs = case.make_inputs(4, 32)
    model = rewritten(case.module, inputs, dtype="float16", **case.options)
    reform(model, "default")
    operators = [node.op_type for node in model.graph]
    assert {"Attention", "GatherND"}.isdisjoint(operators)
    # The looked-up rows, and the pooled output. The hidden states get their NaN for free.
    assert sum(node.op_type == "Where" and "nan" in str(node) for node in model.graph) == 2
    inputs["input_ids"][2, 5] = 100
    for output in answer(model, **inputs):
        assert np.isnan(output.reshape(4, -1)).any(1).tolist() == [False, False, True, False]


class Sampler(nn.Module):
    def forward(self, logits):
        return (logits - torch.rand_like(logits).log().neg().log()).argmax(-1)


def test_a_draw_is_refused_with_its_line_although_the_example_hides_it():
    with pytest.raises(BuildError, match=r"test_torch_repairs.py:\d+.*rand_like") as caught:
        rewritten(Sampler(), torch.tensor([[0.0, 90]]))
    assert caught.value.kind == "random"


class Age(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2).half()

    def forward(self, now):
        return self.layer((now.double() - 1.79e9).to(self.layer.weight.dtype))


def test_float64_is_refused_with_its_line_and_a_half_modules_own_type_is_no_leave():
    now = IDS + 1_790_000_000
    with pytest.raises(BuildError, match=r"the Sub in .*test_torch_repairs.py:\d+.*now.double") as caught:
        rewritten(Age(), now)
    assert caught.value.kind == "float64"
    assert "DOUBLE" not in str(rewritten(Age(), now, dtype="float16"))


class Assignments(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, ids):
        hidden = self.layer(self.embedding(ids))
        picked, shifted = hidden.clone(), hidden.clone()
        picked[torch.arange(ids.shape[0]), ids[:, 0]] = 1
        shifted[:, 1:] = hidden[:, :-1]
        return picked, shifted


@pytest.mark.parametrize(("row", "spoilt"), [([1, 1, 10, 3], [True, True]), ([4, 1, 2, 3], [True, False])])
def test_rows_are_followed_through_attention_and_assignments(row, spoilt):
    dims = {"batch": (1, 3, 8), "length": (3, 4, 8)}
    model = rewritten(Assignments(), torch.zeros(3, 4, dtype=torch.int64), axes=TEXT_AXES, dims=dims)
    outputs = answer(model, ids=torch.tensor([[1, 0, 2, 3], row, [2, 1, 3, 4]]))
    found = [np.isnan(output.reshape(3, -1)).any(1).tolist() for output in outputs]
    assert found == [[False, own, False] for own in spoilt]


def test_an_embedding_bag_leaves_out_its_padding(device):  # noqa: F811
    bag = nn.EmbeddingBag(10, 4, padding_idx=1).eval().to(device)
    example = torch.tensor([3, 1, 4, 1, 5], device=device), torch.tensor([0, 2, 2], device=device)
    torch.testing.assert_close(compile_module(bag, example)(*example), bag(*example))


class OneHot(nn.Module):
    def forward(self, ids):
        return nn.functional.one_hot(ids, 10).float()


def test_a_class_that_does_not_exist_gives_nan_in_its_row(device):  # noqa: F811
    found = compile_module(OneHot().eval(), IDS.to(device), **SIZES)(BAD_IDS.to(device)).cpu()
    assert torch.equal(found[0], OneHot()(IDS[0]))
    assert found[1:].flatten(1).isnan().any(1).all()
