"""Continues a text with a language model. Only the first run needs torch and transformers, to build its generator."""

import argparse
import functools
import itertools
import sys
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from tensoracle.core import CacheMissError
from tensoracle.core.terminal import DONE, run_command
from tensoracle.runtime import Generator, build_generator, load_generator

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"


def build(source: str, name: str) -> None:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source)
    build_generator(model, name=name, dtype="float16", dims={"tokens": 1024})


def open_generator(source: str, *, rebuild: bool) -> Generator:
    name = f"generate {Path(source).resolve() if Path(source).is_dir() else source}"[-255:]
    if not rebuild:
        try:
            return load_generator(name, latest=True)
        except CacheMissError:
            pass
    build(source, name)
    return load_generator(name, latest=True)


def main(arguments: argparse.Namespace) -> int:
    source, file = arguments.model, Path(arguments.model, "tokenizer.json")
    tokenizer = Tokenizer.from_file(str(file)) if file.is_file() else Tokenizer.from_pretrained(source)
    prompt, text = tokenizer.encode(arguments.prompt).ids, DecodeStream(skip_special_tokens=True)
    with open_generator(source, rebuild=arguments.rebuild) as generator:
        tokens = generator.stream(
            prompt, max_new_tokens=arguments.tokens, temperature=arguments.temperature, seed=arguments.seed
        )
        for token in itertools.chain(prompt, tokens):
            print(text.step(tokenizer, token) or "", end="", flush=True)
    print()
    return DONE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest token")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument(
        "--rebuild", action="store_true", help="look at the model again, after it has changed"
    )
    sys.exit(run_command("generate", functools.partial(main, parser.parse_args())))
