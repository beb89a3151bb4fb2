import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tensoracle.runtime import build_engine

EXAMPLE = Path(__file__).parents[1]
SOURCE = os.environ.get("TEST_GPT2_FOLDER", "distilbert/distilgpt2")


@pytest.fixture
def generate(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    import generate

    return generate


def test_a_small_gpt2_builds_with_a_cache_for_each_layer(generate, tmp_path):
    shapes = {"wte.weight": (50, 32), "wpe.weight": (128, 32), "ln_f.weight": (32,), "ln_f.bias": (32,)}
    parts = {"attn.c_attn": (32, 96), "attn.c_proj": (32, 32), "mlp.c_fc": (32, 128), "mlp.c_proj": (128, 32)}
    for name, shape in (parts | {"ln_1": (32,), "ln_2": (32,)}).items():
        shapes |= {f"h.0.{name}.weight": shape, f"h.0.{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    save_file(
        {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()},
        tmp_path / "model.safetensors",
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 1, "n_head": 2}))
    graph, options = generate.declare(tmp_path)
    assert [build_engine(graph, **options).built for _ in range(2)] == [True, False]


@pytest.mark.gpu
@pytest.mark.network
def test_each_of_64_greedy_steps_has_the_logits_of_transformers(generate):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    folder = generate.find_model(SOURCE)
    decoder, tokenizer = (
        generate.Decoder(folder),
        generate.Tokenizer.from_file(str(folder / "tokenizer.json")),
    )
    model = transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32).cuda().eval()
    for text in ("The history of the city " * 15 + "began when", "Alan Turing"):
        prompt = tokenizer.encode(text).ids
        tokens = list(decoder.generate(prompt, 64))
        decoder.execution.reset()
        found = [decoder.step(prompt[start : start + 64]) for start in range(0, len(prompt), 64)][-1:]
        found += [decoder.step([token]) for token in tokens[:-1]]
        assert np.argmax(found, 1).tolist() == tokens
        with torch.no_grad():
            ids = torch.tensor([prompt + tokens[:-1]]).cuda()
            exact = model(ids).logits[0, len(prompt) - 1 :].cpu().numpy()
            with torch.autocast("cuda", torch.float16):
                half = model(ids).logits[0, len(prompt) - 1 :].float().cpu().numpy()
        # GPT-2's logits share an offset that swings through zero, so their norm is no scale for an error.
        wanted, *others = (torch.tensor(np.array(x)).log_softmax(1) for x in (exact, found, half))
        ours, theirs = ((other - wanted).abs().amax(1) for other in others)
        print(
            f"largest error of a log-probability: {ours.max():.3f}; transformers in fp16 has {theirs.max():.3f}"
        )
        assert ours.max() < 2 * theirs.max()
        # Two tokens may swap places only within that error.
        assert (exact.max(1) - exact[np.arange(64), tokens]).max() < 0.25
    assert decoder.execution.statistics.enqueues == 0


@pytest.mark.gpu
@pytest.mark.network
def test_the_command_continues_its_prompt():
    command = [
        sys.executable,
        EXAMPLE / "generate.py",
        "January, February, March, April,",
        "--tokens",
        "12",
        "--model",
        SOURCE,
    ]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    # What transformers generates in fp32. Each of its tokens wins by 3 in the logits, far more than fp16's error.
    assert text == "January, February, March, April, May, June, July, August, September, October,\n"
