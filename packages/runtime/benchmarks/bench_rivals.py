"""compile_module beside eager PyTorch, torch.compile and Torch-TensorRT, the last two with CUDA graphs.

Each contender starts each case in a process of its own, with an empty cache (cold) and then in another with a full
one (warm). A start's clock runs from the model on the GPU, before the contender's own imports, to its first result.
The cold processes stay, and then take turns to be timed.

The rivals get each model in fp16. So does compile_module in the light cases; in the heavy ones it gets the model in
fp32, with dtype="float16". Needs torch, torchvision, transformers, diffusers and timm.
"""

import argparse
import importlib
import json
import statistics
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from contests import (
    Figures,
    Start,
    add_arguments,
    clock,
    hold_contest,
    speed_ups,
    table,
    take_turns,
    wait_for_turn,
)
from rival_cases import CASES, HEAVY, LIGHT, converted, import_libraries, make_case
from rival_contenders import CONTENDERS, EAGER, FLOOR, OURS, Call, Setting, first_output

_CALLS, _WARM_UP = 15, 4


def _errors(setting: Setting, calls: dict[str, Call]) -> dict[str, float]:
    """Each call's relative L2 error against the module in fp32, once it has settled into its graph."""
    found = {name: [call().float() for _ in range(_WARM_UP)][-1] for name, call in calls.items()}
    module, inputs = converted(setting.source, torch.float32)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = first_output(module(**inputs))
    return {name: float((one - expected).norm() / expected.norm()) for name, one in found.items()}


def _work(start: Start, cache: Path, options: argparse.Namespace, pipe: Connection) -> None:
    with torch.device("cuda"):
        source = make_case(start.case)
    halves = converted(source, torch.float16)
    source = source if start.case in HEAVY else halves
    setting = Setting(*halves, source, cache, options.torch_tensorrt, options.other_release)
    torch.cuda.synchronize()

    wait_for_turn(start, pipe)
    began = clock()
    started = CONTENDERS[start.contender](setting)
    started.call()
    torch.cuda.synchronize()
    figures = {start.contender: {f"{start.kind}_seconds": clock() - began}}
    if start.kind == "warm":
        pipe.send(figures)
        return
    calls = {start.contender: started.call}
    try:
        calls |= started.finish()
    # The contender itself can still be timed.
    except Exception:
        traceback.print_exc()
        figures[start.contender]["unfinished"] = True
    for name, error in _errors(setting, calls).items():
        figures.setdefault(name, {})["error"] = error
    take_turns(pipe, figures, calls, _CALLS, _WARM_UP)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="MODEL:BATCH")
    parser.add_argument(
        "--contenders",
        nargs="+",
        default=[OURS, "torch.compile", "Torch-TensorRT"],
        choices=list(CONTENDERS),
        help="the others are compared with the first",
    )
    parser.add_argument(
        "--torch-tensorrt", type=Path, help="a folder with Torch-TensorRT and its own TensorRT"
    )
    parser.add_argument(
        "--other-release", type=Path, help="a folder with another tensoracle, for the contender of that name"
    )
    add_arguments(parser)
    return parser.parse_args()


def _summary(figures: Figures, ours: str) -> dict[str, object]:
    errors = [
        own[ours]["error"] / own[EAGER]["error"] for own in figures.values() if {ours, EAGER} <= own.keys()
    ]
    over_eager = {"geometric_mean": statistics.geometric_mean(errors), "most": max(errors)} if errors else {}
    return {"speed_ups": speed_ups(figures, ours), "error_over_eager": over_eager}


def _report(figures: Figures, options: argparse.Namespace) -> None:
    figures = {case: figures[case] for case in [*CASES, *figures] if case in figures}
    groups = {"all": list(figures), "light": LIGHT, "heavy": HEAVY}
    results = {
        "hardware": torch.cuda.get_device_name(),
        "versions": {
            name: importlib.import_module(name).__version__
            for name in ("torch", "transformers", "diffusers", "timm")
        },
        "jobs": options.jobs,
        "rivals": figures,
        "summaries": {
            name: _summary({case: figures[case] for case in cases if case in figures}, options.contenders[0])
            for name, cases in groups.items()
        },
    }
    columns = {"microseconds": ",.0f", "error": ".1e", "cold_seconds": ".1f", "warm_seconds": ".2f"}
    for key, style in columns.items():
        print(table(figures, key, style, [*options.contenders, EAGER, FLOOR]))
    print(json.dumps(results["summaries"], indent=1), flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")


def main() -> None:
    options = _arguments()
    _report(hold_contest(options, _work, import_libraries), options)


if __name__ == "__main__":
    main()
