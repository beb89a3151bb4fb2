"""A step of examples/decoder beside a hand-captured one, and its greedy decoding beside transformers' `generate`."""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench_inference import time_in_turns
from bench_plain import captured

TOKENS = 64
PROMPT = list(range(1000, 1016))


def _steps(decoder: Any, stream: int) -> dict[str, Callable[[], Any]]:
    import torch

    raw = decoder.engine.create_execution(specialization="eager")
    raw.set_input_shapes({"ids": (1, 1)})
    tensors = {
        name: torch.zeros(
            raw.get_tensor_shape(name), dtype=getattr(torch, raw.get_tensor_dtype(name).name), device="cuda"
        )
        for name in decoder.engine.inputs | decoder.engine.outputs
    }
    tensors |= {output: tensors[name] for output, name in decoder.engine.aliases.items()}

    def enqueue() -> None:
        raw.enqueue({name: tensor.data_ptr() for name, tensor in tensors.items()}, stream)

    enqueue()
    replay = captured(enqueue, stream)
    return {
        # The closure keeps the context and the tensors that the graph points to.
        "hand-captured": lambda alive=enqueue: replay(),  # type: ignore[misc]
        "run": functools.partial(
            decoder.execution.run, {"ids": tensors["ids"]}, out={"logits": tensors["logits"]}
        ),
    }


def _generators(decoder: Any, folder: Path) -> dict[str, Callable[[], Any]]:
    import torch
    from transformers import GPT2LMHeadModel

    ids = torch.tensor([PROMPT]).cuda()
    generators: dict[str, Callable[[], Any]] = {"tensoracle": lambda: list(decoder.generate(PROMPT, TOKENS))}
    # With a static cache, generate compiles the model by itself, with CUDA graphs.
    for name, cache in (("generate, eager", None), ("generate, compiled", "static")):
        model = GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float16).cuda().eval()
        generators[name] = functools.partial(
            model.generate,
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=TOKENS,
            max_new_tokens=TOKENS,
            pad_token_id=0,
            cache_implementation=cache,
        )
    for generate in [*generators.values()] * 3:
        generate()
    return generators


def prepare(source: str | None) -> Callable[[], dict[str, Any]]:
    import importlib

    import torch

    sys.path.insert(0, str(Path(__file__).parents[3] / "examples/decoder"))
    example = importlib.import_module("generate")
    folder = example.find_model(source or example.DEFAULT_MODEL)
    decoder, stream = example.Decoder(folder), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        steps = _steps(decoder, stream.cuda_stream)
    generators = _generators(decoder, folder)

    def per_token(generate: Callable[[], Any]) -> float:
        start = time.perf_counter()
        generate()
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start) / TOKENS

    def measure() -> dict[str, Any]:
        decoder.execution.reset()
        with torch.cuda.stream(stream):
            step = time_in_turns(steps, stream.synchronize)["latency"]
        tokens = {
            name: statistics.median(per_token(one) for _ in range(5)) for name, one in generators.items()
        }
        return {"one step, microseconds": step, f"each of {TOKENS} greedy tokens, microseconds": tokens}

    return measure


if __name__ == "__main__":
    print(json.dumps(prepare(sys.argv[1] if sys.argv[1:] else None)(), indent=1))
