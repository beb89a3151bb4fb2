"""The model's files, its engine's declaration, and text in, embeddings out."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from minilm.encoder import Config, graph
from minilm.tokenizer import BatchTokenizer
from tensoracle.core import TensoracleError
from tensoracle.runtime import Buckets, EngineOptions, Entry, build_engine, open_engine

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_BATCH, MAX_LENGTH = 64, 512
_FILES = ["config.json", "tokenizer.json", "model.safetensors"]


class ModelError(TensoracleError, ValueError):
    """The model cannot be found, or is not a BERT encoder."""


def _download(name: str) -> Path:
    # Imported late: it takes longer than opening the engine.
    import huggingface_hub

    paths = [huggingface_hub.try_to_load_from_cache(name, file) for file in _FILES]
    if not all(isinstance(path, str) for path in paths):
        paths = [huggingface_hub.hf_hub_download(name, file) for file in _FILES]
    return Path(str(paths[0])).parent


class Model:
    """A folder, or a name on Hugging Face, with `config.json`, `tokenizer.json` and safetensors weights."""

    def __init__(self, source: str | Path = DEFAULT_MODEL, dtype: str = "float16") -> None:
        try:
            self.folder = Path(source) if Path(source).is_dir() else _download(str(source))
        except Exception as error:
            raise ModelError(
                f"{str(source)!r} is not a folder, and could not be downloaded: {error}"
            ) from error
        try:
            settings = json.loads((self.folder / "config.json").read_bytes())
            if (settings["model_type"], settings["hidden_act"]) != ("bert", "gelu"):
                raise ModelError(
                    f"{source} is a {settings['model_type']} model; this example is a BERT encoder with GELU"
                )
            config = Config(
                settings["num_hidden_layers"],
                settings["num_attention_heads"],
                settings["layer_norm_eps"],
                dtype,
            )
            self.max_length = min(MAX_LENGTH, settings["max_position_embeddings"])
        except (KeyError, json.JSONDecodeError) as error:
            raise ModelError(
                f"{self.folder / 'config.json'} is not a BERT configuration: {error!r}"
            ) from None
        # With no graph_version, the network that the graph defines is its identity.
        self.graph = functools.partial(graph, config=config)
        lengths = Buckets(*(min(length, self.max_length) for length in (32, 128, MAX_LENGTH)))
        self.options: EngineOptions = {
            "name": "minilm",
            "weights": self.folder,
            "dims": {"batch": Buckets(1, 8, MAX_BATCH), "length": lengths},
        }

    def build(self) -> Entry:
        return build_engine(self.graph, **self.options)


class Embedder:
    def __init__(self, model: Model) -> None:
        self._tokenizer = BatchTokenizer(model.folder / "tokenizer.json", model.max_length)
        self.engine = open_engine(model.graph, **model.options)
        # Added tokens are masked, and added rows are cut off.
        self._execution = self.engine.create_execution(pad={"ids": 0, "mask": 0})

    def embed(self, sentences: Sequence[str]) -> NDArray[np.float32]:
        """One unit vector for each of one or more sentences. Text past the model's length is cut off."""
        batches = (sentences[start : start + MAX_BATCH] for start in range(0, len(sentences), MAX_BATCH))
        return np.concatenate(
            [self._execution.run(self._tokenizer(batch))["embeddings"] for batch in batches]
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._execution.close()
