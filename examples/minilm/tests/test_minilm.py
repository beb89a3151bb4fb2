"""MINILM_MODEL names a folder to use instead of the download. MINILM_CACHE names a cache that another host filled."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from minilm import DEFAULT_MODEL, Embedder, Model, ModelError
from minilm.tokenizer import BatchTokenizer
from tensoracle.runtime import open_engine

SOURCE = os.environ.get("MINILM_MODEL", DEFAULT_MODEL)


def minilm(*arguments, env=None):
    command = [sys.executable, "-m", "minilm", "--model", SOURCE, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, check=True, env=os.environ | (env or {})
    ).stdout


@pytest.mark.network
def test_with_no_gpu_it_builds_once_and_says_so(private_cache):
    first, second = (minilm("one", "two", env={"CUDA_VISIBLE_DEVICES": ""}) for _ in range(2))
    (engine,) = private_cache.glob("engines/*.engine")
    assert first.startswith("Built the engine")
    assert second.startswith(f"Reused the saved engine: {engine}")
    assert "No sentence was embedded, because that needs a GPU" in first


def test_a_model_of_another_architecture_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "hidden_act": "gelu"}))
    with pytest.raises(ModelError, match="is a gpt2 model"):
        Model(tmp_path)


@pytest.mark.network
def test_text_is_padded_and_cut_off():
    inputs = BatchTokenizer(Model(SOURCE).folder / "tokenizer.json", 16)(["hello", "word " * 50])
    assert inputs["mask"].sum(axis=1).tolist() == [3, 16]
    assert inputs["ids"][0, :4].tolist() == [101, 7592, 102, 0]
    assert inputs["ids"][1, -1] == 102


@pytest.mark.gpu
@pytest.mark.network
def test_the_command_ranks_sentences_and_a_second_process_does_not_build():
    first, second = (json.loads(minilm("--json")) for _ in range(2))
    assert (first["built"], second["built"]) == (True, False)
    cat_kitten, cat_bank = second["similarities"][0][1:]
    assert cat_kitten > 0.5 > 0.2 > cat_bank


@pytest.mark.gpu
@pytest.mark.network
def test_an_entry_built_with_no_gpu_is_a_hit():
    environment = {"TENSORACLE_CACHE_DIR": os.environ.get("MINILM_CACHE", os.environ["TENSORACLE_CACHE_DIR"])}
    if "MINILM_CACHE" not in os.environ:
        minilm(env={"CUDA_VISIBLE_DEVICES": ""})
    result = json.loads(minilm("--json", env=environment))
    assert not result["built"]
    assert result["similarities"][0][1] > 0.5


@pytest.mark.gpu
@pytest.mark.network
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_embeddings_match_transformers(dtype):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    model = Model(SOURCE, dtype)
    reference = transformers.BertModel.from_pretrained(model.folder, dtype=torch.float32).cuda().eval()

    @torch.no_grad()
    def expected(ids, mask):
        mask = torch.as_tensor(mask).cuda()
        hidden = reference(
            input_ids=torch.as_tensor(ids).cuda().long(), attention_mask=mask
        ).last_hidden_state
        return (
            torch.nn.functional.normalize((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
            .cpu()
            .numpy()
        )

    random, worst = np.random.default_rng(0), 1.0
    with open_engine(model.graph, **model.options).create_execution() as execution:
        for batch, length in [(1, 1), (1, 7), (3, 33), *[(8, 64)] * 5, (64, 128), (2, 512)]:
            ids = random.integers(1000, 30000, (batch, length), np.int32)
            mask = (np.arange(length) < random.integers(1, length + 1, (batch, 1))).astype(np.int32)
            found = execution.run({"ids": ids, "mask": mask})["embeddings"]
            np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-4)
            worst = min(worst, (found * expected(ids, mask)).sum(axis=1).min())

    sentences = ["TensorRT compiles networks.", "Ünïcödé, too!", "", "long " * 600] * 17 + ["the sixty-ninth"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(model.folder / "tokenizer.json"), pad_token="[PAD]"
    )
    tokens = tokenizer(sentences, padding=True, truncation=True, max_length=512, return_tensors="np")
    with Embedder(model) as embedder:
        worst = min(
            worst,
            (embedder.embed(sentences) * expected(tokens["input_ids"], tokens["attention_mask"]))
            .sum(axis=1)
            .min(),
        )
    print(f"lowest cosine in {dtype}: {worst:.6f}")
    assert worst >= 0.999
