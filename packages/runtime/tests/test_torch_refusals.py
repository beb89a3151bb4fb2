"""A refusal names the true cause and its line, and its advice works. What only looked wrong is not refused."""

import io
import logging
import re

import pytest
from torch_engines import Does, close, device, nn, onnxruntime_for_a_gpu, timings  # noqa: F401
from torch_models import library, torch

from tensoracle import compile_module, compile_pipeline
from tensoracle.core import ArgumentError, BuildError, SampleCheckError
from tensoracle.runtime import build_engine, from_onnx, from_torch

BATCH = {"batch": (1, 2, 4)}


def refusal(function, x, **children):
    with pytest.raises(BuildError) as caught:
        build_engine(from_torch(Does(function, **children), x), name="m", dims=BATCH)
    return str(caught.value)


def by_int(self, x):
    return self.layer(x)[:, : int((x > 0).sum(1).max())]


def by_item(self, x):
    return x[:, : (x > 0).sum(1).max().item()].sum(1)


def packed(self, x):
    return self.layer(nn.utils.rnn.pack_padded_sequence(x[..., None], (x > -9).sum(1), True))[1]


@pytest.mark.parametrize(
    ("function", "code"), [(by_int, "int((x > 0)"), (by_item, ".item()"), (packed, "pack_padded")]
)
def test_the_line_where_a_value_decides_a_size_is_named(function, code, capfd):
    text = refusal(function, torch.randn(2, 4), layer=nn.GRU(1, 2) if function is packed else nn.Linear(4, 4))
    assert "values decide a size" in text
    assert code in text
    assert "compile_pipeline" in text
    assert not capfd.readouterr().err


def test_compile_pipeline_takes_what_is_around_such_a_line(device, timings):  # noqa: F811
    module, x = (
        Does(by_int, layer=nn.Sequential(nn.Linear(4, 4), nn.ReLU())).to(device),
        torch.randn(2, 4, device=device),
    )
    expected = module(x)
    with compile_pipeline(module, lambda own: own(x)) as compiled, torch.no_grad():
        assert close(module(x), expected)
        assert re.search(r"layer.*engine", str(compiled)), str(compiled)


def test_the_line_that_fixes_a_size_is_named_and_one_size_builds():
    def looping(self, x):
        count = int(x.shape[0])
        return x * count

    assert "fixes 'batch' at 2, at" in (text := refusal(looping, torch.randn(2, 4)))
    assert "count = int(x.shape[0])" in text
    assert build_engine(from_torch(Does(looping), torch.randn(2, 4)), name="m", dims={"batch": 2}).built


def test_len_of_a_tensor_does_not_fix_its_size(device):  # noqa: F811
    module, x = Does(lambda _, x: x.reshape(len(x), -1) / len(x)), torch.randn(3, 2, 2, device=device)
    assert close(compile_module(module, x[:2], dims=BATCH)(x), module(x))
    assert "len" not in globals()


# All rows are alike in a batch of one, whatever its values.
@pytest.mark.parametrize("applies", [lambda x: (x == x[0]).all(), lambda x: (x == x).all()])
def test_a_shortcut_for_some_values_is_not_blamed_on_a_size(applies):
    def shortcut(_, x):
        return x if not torch.compiler.is_exporting() and applies(x) else x * 2

    assert "for some values of its inputs" in refusal(shortcut, torch.randn(2, 4))


def test_a_function_of_torch_that_fixes_a_size_is_blamed_for_it():
    text = refusal(lambda _, x: x.T * torch.kaiser_window(x.shape[0]), torch.randn(2, 4))
    assert "torch's kaiser_window is traced for that size only" in text


def test_a_failure_of_the_builder_names_the_line_and_not_tensorrts_source():
    text = refusal(lambda _, x: x.long().sort(1).values, torch.randn(2, 4000))
    assert "at most 3,840" in text
    assert "x.long().sort(1)" in text
    assert "/_src/" not in text


def saved_and_loaded(module, x):
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (x,)), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def test_a_program_from_training_mode_is_refused_and_one_from_eval_gets_no_warning(caplog):
    module, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), torch.randn(2, 4)
    with pytest.raises(
        ArgumentError, match=r"exported in training mode.*batch_norm.*\.eval\(\).*export it again"
    ):
        from_torch(saved_and_loaded(module, x), x)
    with caplog.at_level(logging.WARNING, "tensoracle"):
        assert build_engine(from_torch(saved_and_loaded(module.eval(), x), x), name="m").built
    assert "training" not in caplog.text


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_file_is_refused_with_advice_that_works(tmp_path):
    x = torch.randn(2, 4)
    torch.jit.save(torch.jit.trace(nn.Linear(4, 3).eval(), x), tmp_path / "m.pt")
    script = torch.jit.load(tmp_path / "m.pt")
    with pytest.raises(ArgumentError, match=r"TorchScript.*dynamo=False"):
        from_torch(script, x)
    torch.onnx.export(script, (x,), tmp_path / "m.onnx", dynamo=False)
    assert build_engine(from_onnx(tmp_path / "m.onnx"), name="m").built


def test_data_parallel_and_a_forward_that_sets_cudnns_flags(device):  # noqa: F811
    def flagged(self, x):
        with torch.backends.cudnn.flags(enabled=False):
            return self.layer(x)

    module = nn.DataParallel(Does(flagged, layer=nn.Conv1d(2, 2, 1)).to(device)).eval()
    x = torch.randn(3, 2, 4, device=device)
    assert close(compile_module(module, x[:2], dims=BATCH)(x), module(x))


class Counted:
    def __init__(self, values):
        self.values, self.seen, self.width = values, 2 * values.shape[0] + 1, 2


def test_a_number_in_the_result_follows_the_sizes_on_a_miss_and_on_a_hit(device):  # noqa: F811
    module, x = Does(lambda _, x: Counted(x + 1)), torch.randn(4, 3, device=device)
    for built in (True, False):
        fast = compile_module(module, x[:2], dims=BATCH)
        assert fast.engine.entry.built == built
        assert [(own.seen, own.width) for own in (fast(x[:1]), fast(x))] == [(3, 2), (9, 2)]


def test_the_first_call_of_a_transformers_model_does_not_change_its_key():
    from tensoracle.runtime.graphs.torch.opening import OpenedModule

    hf, x = library("transformers"), torch.randn(1, 3, 32, 32)
    sizes = {
        "depths": [1] * 4,
        "hidden_sizes": [8] * 4,
        "num_attention_heads": [1] * 4,
        "decoder_hidden_size": 8,
    }
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(**sizes)).eval()
    before = OpenedModule(from_torch(model, x), {"name": "m"}).identify()
    model(x)
    assert OpenedModule(from_torch(model, x), {"name": "m"}).identify() == before


@pytest.mark.gpu
def test_a_check_that_pytorchs_own_fp16_fails_too_says_so():
    module = Does(lambda self, x: (self.layer(x) * 3000).sin(), layer=nn.Linear(64, 64)).cuda()
    x = torch.randn(8, 64, device="cuda")
    with pytest.raises(
        SampleCheckError, match=r"PyTorch's own float16 misses the limit too.*dtype='float32'"
    ):
        compile_module(module, x, dtype="float16")
    assert close(compile_module(module, x, dtype="float32")(x), module(x), 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_rows_that_a_top_k_reorders_are_no_failure(dtype):
    def proposals(self, x):
        rows = self.layer(x)
        return rows.gather(1, rows[..., :1].topk(300, 1).indices.expand(-1, -1, 64))

    module, x = Does(proposals, layer=nn.Linear(64, 64)).cuda(), torch.randn(2, 2000, 64, device="cuda")
    found, expected = compile_module(module, x, dims=BATCH, dtype=dtype)(x), module(x)
    assert (torch.cdist(found, expected).amin(2) < 0.05).float().mean() > 0.98


def test_a_mask_that_is_made_with_vmap(device):  # noqa: F811
    def masked(_, x):
        rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
        return x * torch.vmap(torch.vmap(lambda row, column: row >= column, (None, 0)), (0, None))(
            rows, columns
        )

    module, x = Does(masked), torch.randn(3, 4, device=device)
    assert close(compile_module(module, x[:2], dims=BATCH)(x), module(x))
