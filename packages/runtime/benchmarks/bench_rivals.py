"""compile_module beside eager PyTorch, torch.compile and Torch-TensorRT, the last two with CUDA graphs.

Each contender starts each case in a process of its own, with an empty cache (cold) and then in another with a full
one (warm). A start's clock runs from the model on the GPU, before the contender's own imports, to its first result.
The cold processes stay, and then take turns to be timed. Needs torch, transformers and timm.
"""

import argparse
import copy
import importlib
import json
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from contests import Figures, Start, add_arguments, hold_contest, speed_ups, table, take_turns
from rival_cases import CASES, import_libraries, make_case
from rival_contenders import CONTENDERS, EAGER, FLOOR, Call, Setting, first_output

_CALLS, _WARM_UP = 30, 4


def _errors(setting: Setting, calls: dict[str, Call]) -> dict[str, float]:
    """Each call's relative L2 error against the module in fp32, once it has settled into its graph."""
    found = {name: [call().float() for _ in range(_WARM_UP)][-1] for name, call in calls.items()}
    inputs = {name: one.float() if one.is_floating_point() else one for name, one in setting.inputs.items()}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = first_output(copy.deepcopy(setting.module).float()(**inputs))
    return {name: float((one - expected).norm() / expected.norm()) for name, one in found.items()}


def _work(start: Start, cache: Path, options: argparse.Namespace, pipe: Connection) -> None:
    with torch.device("cuda"):
        module, inputs = make_case(start.case)
    setting = Setting(module, inputs, cache, options.torch_tensorrt)
    torch.cuda.synchronize()

    began = time.perf_counter()
    started = CONTENDERS[start.contender](setting)
    started.call()
    torch.cuda.synchronize()
    figures = {start.contender: {f"{start.kind}_seconds": time.perf_counter() - began}}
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
    usual = [
        name for name in CONTENDERS if name not in ("tuned", "bucketed") and not name.startswith("backend")
    ]
    parser.add_argument(
        "--contenders",
        nargs="+",
        default=usual,
        choices=list(CONTENDERS),
        help="the others are compared with the first",
    )
    parser.add_argument(
        "--torch-tensorrt", type=Path, help="a folder with Torch-TensorRT and its own TensorRT"
    )
    add_arguments(parser)
    return parser.parse_args()


def _report(figures: Figures, options: argparse.Namespace) -> None:
    figures = {case: figures[case] for case in [*CASES, *figures] if case in figures}
    results = {
        "hardware": torch.cuda.get_device_name(),
        "versions": {
            name: importlib.import_module(name).__version__ for name in ("torch", "transformers", "timm")
        },
        "jobs": options.jobs,
        "rivals": figures,
        "speed_ups": speed_ups(figures, options.contenders[0]),
    }
    columns = {"microseconds": ",.0f", "error": ".1e", "cold_seconds": ".1f", "warm_seconds": ".2f"}
    for key, style in columns.items():
        print(table(figures, key, style, [*options.contenders, EAGER, FLOOR]))
    print(json.dumps(results["speed_ups"], indent=1), flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")


def main() -> None:
    options = _arguments()
    _report(hold_contest(options, _work, import_libraries), options)


if __name__ == "__main__":
    main()
