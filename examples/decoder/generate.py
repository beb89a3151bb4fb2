"""Continues a text with distilgpt2, or another GPT-2: a step for the prompt, then one for each token."""

import argparse
import functools
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gpt2
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tensoracle.core import ArgumentError
from tensoracle.core.terminal import DONE, run_command
from tensoracle.runtime import Buckets, EngineOptions, open_engine

DEFAULT_MODEL = "distilbert/distilgpt2"
PROMPT_STEP = 64


def find_model(source: str) -> Path:
    if Path(source).is_dir():
        return Path(source)
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(source, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"])
    )


def declare(folder: Path) -> tuple[Any, EngineOptions]:
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") != "gpt2":
        raise ArgumentError(f"{folder} holds a {config.get('model_type')} model; this example is a GPT-2")
    graph = functools.partial(gpt2.graph, layers=config["n_layer"], heads=config["n_head"])
    # Its products in fp32 have operands of fp16, from which TF32 takes nothing.
    return graph, {
        "name": "gpt2",
        "weights": folder,
        "tf32": True,
        "dims": {"length": Buckets(1, PROMPT_STEP)},
    }


class Decoder:
    def __init__(self, folder: Path) -> None:
        graph, options = declare(folder)
        self.engine = open_engine(graph, **options)
        self.execution = self.engine.create_execution(
            pad={"ids": gpt2.NO_TOKEN}, state={"past.*": "present.*"}
        )
        self.execution.warm_up()
        self.capacity = (self.engine.inputs["past.0.key"].shape or ())[2] or 0

    def step(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """The logits that follow all the tokens since the last reset."""
        logits: NDArray[np.float32] = self.execution.run({"ids": np.array([ids], np.int32)})["logits"]
        return logits.reshape(-1)

    def generate(self, prompt: Sequence[int], tokens: int) -> Iterator[int]:
        """The likeliest next token, `tokens` times."""
        if not 0 < len(prompt) <= self.capacity - tokens:
            raise ArgumentError(
                f"the prompt has {len(prompt)} tokens; with {tokens} to follow, it needs 1 to {self.capacity - tokens}"
            )
        self.execution.reset()
        for start in range(0, len(prompt), PROMPT_STEP):
            logits = self.step(prompt[start : start + PROMPT_STEP])
        for _ in range(tokens):
            token = int(logits.argmax())
            yield token
            logits = self.step([token])


def main(arguments: argparse.Namespace) -> int:
    folder = find_model(arguments.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(arguments.prompt).ids
    print(tokenizer.decode([*prompt, *Decoder(folder).generate(prompt, arguments.tokens)]))
    return DONE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on Hugging Face, or a folder")
    sys.exit(run_command("generate", functools.partial(main, parser.parse_args())))
