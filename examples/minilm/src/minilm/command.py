"""`minilm SENTENCE...`: prints how similar the sentences are."""

import argparse
import json
import sys
from collections.abc import Sequence

from minilm.model import DEFAULT_MODEL, Embedder, Model
from tensoracle.core import NoGpuError, describe_gpu
from tensoracle.core.terminal import DONE, printable, run_command
from tensoracle.runtime import Entry

_SENTENCES = [
    "A cat sleeps on the sofa.",
    "A kitten is napping on the couch.",
    "The central bank raised interest rates.",
]


def _report(entry: Entry) -> str:
    if entry.built:
        return f"Built the engine in {entry.timings.building:.1f} s and saved it: {entry.path}"
    return f"Reused the saved engine: {entry.path}"


def _run(arguments: argparse.Namespace) -> int:
    model = Model(arguments.model, {"fp16": "float16", "fp32": "float32"}[arguments.precision])
    try:
        describe_gpu()
    except NoGpuError as error:
        entry, similarities = model.build(), None
        lines = [_report(entry), f"No sentence was embedded, because that needs a GPU: {error}"]
    else:
        with Embedder(model) as embedder:
            entry, vectors = embedder.engine.entry, embedder.embed(arguments.sentences)
        print(_report(entry), file=sys.stderr)
        similarities = (vectors @ vectors.T).tolist()
        rows = zip(similarities, arguments.sentences, strict=True)
        lines = [" ".join(f"{value:6.3f}" for value in row) + f"  {printable(text)}" for row, text in rows]
    result = {"engine": str(entry.path), "built": entry.built, "similarities": similarities}
    print(json.dumps(result) if arguments.json else "\n".join(lines))
    return DONE


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="minilm", description="Print the cosine similarities of sentences.")
    parser.add_argument("sentences", nargs="*", default=_SENTENCES)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--precision", choices=["fp16", "fp32"], default="fp16")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    arguments = parser.parse_args(argv)
    return run_command("minilm", lambda: _run(arguments))
