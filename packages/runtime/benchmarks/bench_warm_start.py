"""From a loaded BERT-base to its first result in a second process: compile_module beside torch.compile.

Each contender runs once to fill its cache, and then in new processes. The clock starts with the model and its inputs
on the GPU, before the contender's own imports, and stops when the first result is ready. Needs torch and transformers.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_CONTENDERS = ("compile_module", "torch.compile")


def _first_result(contender: str) -> dict[str, Any]:
    import torch

    transformers = importlib.import_module("transformers")
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig()).eval().to("cuda", torch.float16)
    ids = torch.randint(30000, (1, 128), device="cuda")
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    torch.cuda.synchronize()

    start = time.perf_counter()
    if contender == "compile_module":
        from tensoracle.runtime import compile_module

        fast: Any = compile_module(model, batch)
    else:
        fast = torch.compile(model, mode="reduce-overhead")
    with torch.no_grad():
        found = fast(**batch).last_hidden_state
        torch.cuda.synchronize()
        facts: dict[str, Any] = {"seconds": time.perf_counter() - start}
        expected = model.float()(**batch).last_hidden_state
    facts["error"] = float((found - expected).norm() / expected.norm())
    if contender == "compile_module":
        facts |= {"built": fast.engine.entry.built, **vars(fast.engine.entry.timings)}
    return facts


def _in_new_process(contender: str, folder: str) -> dict[str, Any]:
    caches = ("TENSORACLE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    environment = os.environ | {name: f"{folder}/{name}" for name in caches}
    command = [sys.executable, __file__, "--child", contender]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    facts: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    print(contender, json.dumps(facts), file=sys.stderr, flush=True)
    return facts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="warm starts of each contender")
    parser.add_argument("--child", choices=_CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(_first_result(options.child)))
        return
    with tempfile.TemporaryDirectory() as folder:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda contender: _in_new_process(contender, folder), _CONTENDERS))
        runs = [
            [_in_new_process(name, folder)["seconds"] for name in _CONTENDERS] for _ in range(options.repeats)
        ]
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    print(f"compile_module {ours:.2f} s, torch.compile {theirs:.2f} s: {theirs / ours:.1f} times sooner")


if __name__ == "__main__":
    main()
