"""compile_pipeline on the objects of other libraries, used with no glue."""

import itertools
import os
import sys
from pathlib import Path

import pytest
from torch_engines import close, device, exports, onnxruntime_for_a_gpu, timings  # noqa: F401
from torch_models import library, torch

from tensoracle import compile_pipeline

library("onnxscript")
sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from pipeline_cases import draw, make_diffusion, texts  # noqa: E402

pytestmark = pytest.mark.usefixtures("timings")


def calls_of(compiled):
    return {one.path: (one.engine_calls, one.pytorch_calls) for one in compiled.modules if one.engines}


@pytest.mark.network
def test_a_sentence_transformer_encodes_text_of_mixed_lengths(device, exports):
    name = os.environ.get("TEST_MINILM_FOLDER", "sentence-transformers/all-MiniLM-L6-v2")

    def load():
        options = {"config_kwargs": {"num_hidden_layers": 1}, "model_kwargs": {"dtype": "float32"}}
        return library("sentence_transformers").SentenceTransformer(name, device=device, **options)

    model, later = load(), texts(40, 1)
    expected = model.encode(later, convert_to_tensor=True, batch_size=8)
    options = {"dims": {"batch": (1, 8, 8)}}
    with compile_pipeline(model, lambda model: model.encode(texts(8, 0)), **options) as compiled:
        assert close(model.encode(later, convert_to_tensor=True, batch_size=8), expected)
        assert calls_of(compiled) == {"SentenceTransformer": (5, 0)}
        assert ("padded" in str(compiled)) == (device == "cuda")
        tokens = model.encode(later[0], output_value="token_embeddings")
    assert close(tokens, model.encode(later[0], output_value="token_embeddings"))
    with compile_pipeline(load(), lambda model: model.encode("another process"), **options) as again:
        assert again.modules[0].engines
    assert exports == ["SentenceTransformer"]


def test_a_diffusion_pipeline_swaps_a_lora_and_learns_a_second_resolution(device, exports):
    library("diffusers")
    torch.manual_seed(0)
    pipe, peft = make_diffusion((32,), 32, 1, 8).to(device), library("peft")
    for name in ("ink", "oil"):
        config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["to_q", "to_v"], init_lora_weights=False)
        pipe.unet.add_adapter(config, name)
    settings = [("ink", 1.0, 8), ("oil", 1.0, 8), ("oil", -0.5, 8), ("oil", -0.5, 16)]

    def picture(adapter, scale, size):
        pipe.set_adapters([adapter], [scale])
        return draw(pipe, "a lighthouse", 2, height=size, width=size)

    expected = [picture(*setting) for setting in settings]
    assert not any(close(one, other, 1e-2) for one, other in itertools.pairwise(expected[:3]))
    # The stand-in's run leaves out what takes it minutes to export.
    is_brief = device == "cpu"
    options = {"dims": {"batch": 1, "unet": {"batch": 2}}} if is_brief else {}
    with compile_pipeline(
        pipe, lambda pipe: draw(pipe, "a red kite", 2), live_weights=["*.lora_*"], **options
    ) as compiled:
        for setting, wanted in zip(settings, expected, strict=True):
            assert close(picture(*setting), wanted, 5e-3), setting
        assert calls_of(compiled) == {"unet": (6, 2), "text_encoder": (8, 0), "vae.decoder": (3, 1)}
        assert exports.count("UNet2DConditionModel") == 1
        if not is_brief:
            compiled.update()
            assert close(picture(*settings[-1]), expected[-1], 5e-3)
            assert close(picture(*settings[0]), expected[0], 5e-3)
            assert (calls_of(compiled)["unet"], calls_of(compiled)["vae.decoder"]) == ((10, 2), (5, 1))


def test_a_buffer_may_be_a_size(device):
    transformers = library("transformers")
    sizes = {"hidden_size": 8, "num_filters": 4, "upsampling_ratios": [2], "num_lstm_layers": 1}
    encoder = transformers.EncodecModel(transformers.EncodecConfig(**sizes)).encoder.eval().to(device)
    sound = torch.randn(1, 1, 45, device=device)
    with torch.no_grad():
        expected = encoder(sound)
        with compile_pipeline(
            encoder, lambda encoder: encoder(sound), dims={"batch": 1}, strict=True
        ) as compiled:
            assert close(encoder(sound), expected, 5e-3)
            assert calls_of(compiled) == {"EncodecEncoder": (1, 0)}
