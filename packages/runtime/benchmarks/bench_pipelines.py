"""compile_pipeline beside eager PyTorch, and torch.compile with CUDA graphs on each pipeline's heavy modules.

Each contender starts each case in a process of its own, with an empty cache (cold) and then in another with a full
one (warm). A start's clock runs from the pipeline on the GPU to the first result of its job. The cold processes stay,
and then take turns to be timed. Needs torch, torchvision, transformers, sentence-transformers and diffusers.
"""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from contests import Start, add_arguments, clock, hold_contest, speed_ups, table, take_turns, wait_for_turn
from pipeline_cases import CASES, Case, import_libraries
from rival_contenders import EAGER, keep_inductor_in
from torch.utils._pytree import tree_map_only

_OURS, _RIVAL, _AUTOCAST = "compile_pipeline", "torch.compile", "eager, autocast"
# So many runs of the job give each of its shapes a CUDA graph.
_SETTLING = 4


def _with_cuda_graphs(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A replay overwrites the last one's outputs, which a pipeline may still hold."""
    compiled = torch.compile(forward, mode="reduce-overhead")

    def call(*args: Any, **kwargs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return tree_map_only(torch.Tensor, torch.clone, compiled(*args, **kwargs))

    return call


def _job(case: Case, context: Callable[[], Any] = contextlib.nullcontext) -> Callable[[], Any]:
    def job() -> Any:
        with context():
            return case.job(case.target)

    return job


def _make(name: str) -> Case:
    torch.manual_seed(0)
    case = CASES[name]()
    torch.cuda.synchronize()
    return case


def _work(start: Start, cache: Path, options: argparse.Namespace, pipe: Connection) -> None:
    case, compiled = _make(start.case), None
    wait_for_turn(start, pipe)
    began = clock()
    if start.contender == _OURS:
        from tensoracle import compile_pipeline

        compiled = compile_pipeline(case.target, case.record, cache_dir=cache, **case.options)
        calls = {_OURS: _job(case)}
    else:
        keep_inductor_in(cache)
        for module in case.heavy:
            module.forward = _with_cuda_graphs(module.forward)
        calls = {_RIVAL: _job(case, case.rival_context)}
    calls[start.contender]()
    torch.cuda.synchronize()
    figures = {start.contender: {f"{start.kind}_seconds": clock() - began}}
    if start.kind == "warm":
        pipe.send(figures)
        return
    plain = _make(start.case)
    if compiled is not None:
        calls[EAGER] = _job(plain)
        if plain.rival_context is not contextlib.nullcontext:
            calls[_AUTOCAST] = _job(plain, plain.rival_context)
    expected = _job(plain)()
    for name, call in calls.items():
        found = [call() for _ in range(_SETTLING)][-1]
        figures.setdefault(name, {})["error"] = case.error(found, expected)
    if compiled is not None:
        print(compiled, file=sys.stderr, flush=True)
    take_turns(pipe, figures, calls, 2, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--contenders", nargs="+", default=[_OURS, _RIVAL], choices=[_OURS, _RIVAL])
    add_arguments(parser)
    options = parser.parse_args()
    figures = hold_contest(options, _work, import_libraries)
    columns = {"microseconds": ",.0f", "error": ".1e", "cold_seconds": ".1f", "warm_seconds": ".2f"}
    for key, style in columns.items():
        print(table(figures, key, style, [_OURS, _RIVAL, EAGER, _AUTOCAST]))
    results = {
        "hardware": torch.cuda.get_device_name(),
        "pipelines": figures,
        "speed_ups": speed_ups(figures, _OURS),
    }
    print(json.dumps(results["speed_ups"], indent=1), flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
