"""transformers' `generate` through compile_pipeline, beside the same call compiled with a static cache.

The models have seeded weights in fp16, and make 64 greedy tokens from 32 tokens or 30 s of sound. Each contender
prepares each case in a process of its own, and they then take turns to be timed. Needs torch and transformers.
"""

import argparse
import contextlib
import copy
import gc
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import transformers

from tensoracle.runtime import Buckets, compile_pipeline

TOKENS, PROMPT, BATCHES = 64, 32, (1, 8)
OURS, RIVAL, EAGER, AGAIN = "tensoracle", "compiled", "eager", "second process"
_LLAMA = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_WHISPER = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
_SMOLLM2 = {"rope_theta": 100000, "rms_norm_eps": 1e-5, "max_position_embeddings": 8192}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "t5-small": ("t5", {"decoder_start_token_id": 0}),
    "whisper-small": (
        "whisper",
        {"d_model": 768}
        | {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _WHISPER.items()},
    ),
    "llama-135m": ("llama", dict(zip(_LLAMA, (49152, 576, 1536, 30, 9, 3), strict=True)) | _SMOLLM2),
    "llama-1b": ("llama", dict(zip(_LLAMA, (128256, 2048, 8192, 16, 32, 8), strict=True))),
}
Generate = Callable[..., Any]


def _make(case: str) -> tuple[Any, torch.Tensor]:
    kind, sizes = CASES[case]
    family = {"t5": "Seq2SeqLM", "whisper": "SpeechSeq2Seq", "llama": "CausalLM"}[kind]
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = getattr(transformers, f"AutoModelFor{family}").from_config(config, dtype=torch.float16).eval()
        rows = BATCHES[-1]
        inputs = (
            torch.randn(rows, 80, 3000).half()
            if kind == "whisper"
            else torch.randint(5, 30000, (rows, PROMPT))
        )
    return model, inputs


def _generate_with(model: Any, inputs: torch.Tensor, **options: Any) -> Generate:
    def generate(batch: int = 1, tokens: int = TOKENS) -> Any:
        masks = {} if inputs.is_floating_point() else {"attention_mask": torch.ones_like(inputs[:batch])}
        # Seeded weights would make Whisper take a token for a timestamp, and decode again from there.
        once = {"force_unique_generate_call": True} if inputs.is_floating_point() else {}
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        result = model.generate(inputs[:batch], do_sample=False, **masks, **once, **lengths, **options)
        torch.cuda.synchronize()
        return result

    return generate


def _seconds(call: Generate, *arguments: int, runs: int = 5) -> float:
    def once() -> float:
        start = time.perf_counter()
        call(*arguments)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(runs))


def _largest_regret(model: Any, inputs: torch.Tensor, results: list[torch.Tensor]) -> float:
    """How far a chosen token's logit is below the best, in the model in fp32, as a share of the logits' spread."""
    torch.cuda.empty_cache()
    exact = copy.deepcopy(model, {id(one): torch.nn.Parameter(one.float()) for one in model.parameters()})
    given = inputs.float() if inputs.is_floating_point() else inputs
    return max(_regret(exact, given[: len(sequences)], sequences) for sequences in results)


def _regret(model: Any, inputs: torch.Tensor, sequences: torch.Tensor) -> float:
    if model.config.is_encoder_decoder:
        logits = model(inputs, decoder_input_ids=sequences[:, :-1]).logits[:, -TOKENS:]
    else:
        logits = model(sequences[:, :-1]).logits[:, -TOKENS:]
    config = model.generation_config
    # What min_new_tokens and the config rule out is not among the best.
    spread = logits.std(-1)
    logits[..., config.eos_token_id] = -torch.inf
    logits[:, 0, config.begin_suppress_tokens or []] = -torch.inf
    chosen = logits.gather(2, sequences[:, -TOKENS:, None])[..., 0]
    return float(((logits.amax(-1) - chosen) / spread).max())


def _copy_bandwidth() -> float:
    """Bytes read and written in a second."""
    source, target = torch.empty((2, 1 << 30), dtype=torch.uint8, device="cuda")
    return (
        2
        * len(source)
        * 20
        / _seconds(lambda: ([target.copy_(source) for _ in range(20)], torch.cuda.synchronize()))
    )


def _figures(case: str, contender: str, folder: str) -> Iterator[dict[str, float]]:
    """It prepares until its first result, and measures for its second."""
    model, inputs = _make(case)
    torch.cuda.synchronize()
    if contender == AGAIN:
        yield {}
    start = time.perf_counter()
    generate = _generate_with(
        model, inputs, **({"cache_implementation": "static"} if contender == RIVAL else {})
    )
    if contender in (OURS, AGAIN):
        dims = {"batch": Buckets(*BATCHES), "tokens": 2048}
        options: dict[str, Any] = {"name": case, "dims": dims, "cache_dir": folder, "strict": True}
        compiled = compile_pipeline(model, lambda _: generate(1, 1), **options)
    if contender == AGAIN:
        generate(1, 1)
        yield {"first token, s": time.perf_counter() - start}
        return
    results = [[generate(batch) for _ in range(3)][-1] for batch in BATCHES]
    figures = {"preparing, s": time.perf_counter() - start}
    figures["regret"] = _largest_regret(model, inputs, results)
    gc.collect()
    torch.cuda.empty_cache()
    yield figures
    for batch in BATCHES:
        _seconds(generate, batch, runs=2)
        figures[f"batch {batch}, us a token"] = (
            1e6 * _seconds(generate, batch, runs=3 if contender == EAGER else 5) / TOKENS
        )
    generate(1, 1)
    figures["first token, us"] = 1e6 * _seconds(generate, 1, 1)
    if contender == OURS:
        print(compiled, flush=True)
        step = (_seconds(generate, 1, 3 * TOKENS) - _seconds(generate, 1, TOKENS)) / (2 * TOKENS)
        figures["step, us"] = 1e6 * step
        if not model.config.is_encoder_decoder:
            figures["share of a copy's bandwidth"] = (
                sum(one.nbytes for one in model.parameters()) / step / _copy_bandwidth()
            )
    yield figures


def _work(case: str, contender: str, folder: str, pipe: Connection) -> None:
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    # The pipe closes when the parent ends.
    with contextlib.suppress(EOFError):
        for figures in _figures(case, contender, folder):
            pipe.send(figures)
            pipe.recv()


def main(options: argparse.Namespace) -> None:
    results: dict[str, dict[str, dict[str, float]]] = {case: {} for case in options.cases}
    context = multiprocessing.get_context("spawn")

    def start(case: str, contender: str) -> Connection:
        own, theirs = context.Pipe()
        context.Process(target=_work, args=(case, contender, folder, theirs), daemon=True).start()
        theirs.close()
        return own

    def receive(pipe: Connection, case: str, contender: str) -> bool:
        try:
            results[case].setdefault(contender, {}).update(pipe.recv())
        except EOFError:
            print(f"{case}, {contender}: failed", flush=True)
            return False
        print(f"{case}, {contender}: {results[case][contender]}", flush=True)
        return True

    with tempfile.TemporaryDirectory() as temporary:
        folder = options.cache_dir or temporary
        # The second process waits with its model, until the first has been timed.
        contenders = [*options.contenders, *[AGAIN] * (OURS in options.contenders)]
        waiting = [(case, name) for name in contenders for case in options.cases]
        preparing: dict[Any, tuple[str, str]] = {}
        ready: dict[Any, tuple[str, str]] = {}
        deadline = time.monotonic() + options.patience
        while (waiting or preparing) and (left := deadline - time.monotonic()) > 0:
            while waiting and len(preparing) < options.jobs:
                preparing[start(*waiting[0])] = waiting[0]
                del waiting[0]
            for pipe in wait(list(preparing), left):
                names = preparing.pop(pipe)
                ready |= {pipe: names} if receive(pipe, *names) else {}  # type: ignore[arg-type]
        for pipe, (case, name) in sorted(ready.items(), key=lambda item: item[1][1] == AGAIN):
            if name != AGAIN or OURS in results[case]:
                pipe.send(None)
                receive(pipe, case, name)
    print(json.dumps(results, indent=1))
    for figure in (f"batch {batch}, us a token" for batch in BATCHES):
        both = {
            case: own
            for case, own in results.items()
            if all(figure in own.get(name, ()) for name in (OURS, RIVAL))
        }
        if gains := {case: own[RIVAL][figure] / own[OURS][figure] for case, own in both.items()}:
            each = ", ".join(f"{case} {gain:.2f}" for case, gain in gains.items())
            print(
                f"{figure}: {statistics.geometric_mean(gains.values()):.2f} times as fast as {RIVAL} ({each})"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--contenders", nargs="+", choices=(OURS, RIVAL, EAGER), default=[OURS, RIVAL, EAGER])
    parser.add_argument("--cache-dir", help="by default an empty one")
    parser.add_argument("--jobs", type=int, default=4, help="how many contenders prepare at once")
    parser.add_argument(
        "--patience", type=float, default=3600, help="the seconds that all of them may take to prepare"
    )
    main(parser.parse_args())
