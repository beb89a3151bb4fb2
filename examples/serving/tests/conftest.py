"""A small seeded BERT, its engine on a remote, and a Ray that stays on this machine. TEST_MINILM_FOLDER replaces the BERT."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

EXAMPLE = Path(__file__).parents[1]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "a", "cat", "kitten", "bank", "sat", "on", "the", "mat"]


def write_model(folder, width=32):
    shapes = {
        f"embeddings.{name}_embeddings.weight": (rows, width)
        for name, rows in (("word", len(WORDS)), ("position", 64), ("token_type", 2))
    }
    dense = [f"attention.self.{part}" for part in ("query", "key", "value")]
    for name in (*dense, "attention.output.dense", "intermediate.dense", "output.dense"):
        shapes |= {f"encoder.layer.0.{name}.weight": (width, width), f"encoder.layer.0.{name}.bias": (width,)}
    for name in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        shapes |= {f"{name}.LayerNorm.{part}": (width,) for part in ("weight", "bias")}
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "bert", "hidden_act": "gelu", "num_hidden_layers": 1, "num_attention_heads": 2}
    (folder / "config.json").write_text(
        json.dumps(config | {"layer_norm_eps": 1e-5, "max_position_embeddings": 64})
    )
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("ray is not installed; run `nox -s serving`")
    folder = tmp_path_factory.mktemp("serving")
    if (model := os.environ.get("TEST_MINILM_FOLDER")) is None:
        write_model(model := folder)
    command = [sys.executable, EXAMPLE / "embedding_service.py", "--model", model]
    environment = os.environ | {"TENSORACLE_CACHE_DIR": str(folder / "builder")}
    remote = folder / "remote"
    remote.mkdir()
    key = subprocess.run(
        [*command, "--push", remote], env=environment, check=True, stdout=subprocess.PIPE, text=True
    )
    return SimpleNamespace(
        model=str(model), remote=str(remote), key=key.stdout.strip(), command=command, environment=environment
    )


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def local_ray(published, port, tmp_path, monkeypatch):
    """Ray Serve, with its HTTP on `port`. Its replicas have the test's own cache, which is empty."""
    # Even with usage reporting off, Ray asks the clouds' metadata addresses who its provider is, unless this says.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Otherwise it takes the address of the interface that leads outside in place of 127.0.0.1, on Linux too.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    monkeypatch.setenv("PYTHONPATH", f"{EXAMPLE}{os.pathsep}{EXAMPLE / 'tests'}", prepend=os.pathsep)
    monkeypatch.syspath_prepend(EXAMPLE)
    import ray
    from ray import serve

    assert ray.util.get_node_ip_address() == "127.0.0.1", "ray was imported before its settings were made"
    # The paths of its sockets must be short, and it refuses a folder in a virtual environment, where nox puts TMPDIR.
    scratch = tempfile.mkdtemp(prefix="ray", dir="/tmp")
    try:
        ray.init(
            "local",
            num_cpus=2,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _temp_dir=scratch,
            runtime_env={"worker_process_setup_hook": "loopback_only.install"},
        )
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        yield serve
    finally:
        ray.shutdown()
        shutil.rmtree(scratch, ignore_errors=True)
