"""Runs the cases, and reports them. A crash or a hang in TensorRT is a result like any other."""

import json
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

from tensoracle.runtime.commands.machine import Machine, run_python
from tensoracle.runtime.commands.self_test.cases import all_cases

_STEP_SECONDS = 180
_TURING = 75


@dataclass(frozen=True)
class CaseResult:
    name: str
    status: Literal["passed", "failed", "skipped"]
    step: Literal["build", "run"]
    """The last one tried. "run" reopens, in a new process, what "build" saved."""
    detail: str
    seconds: float = 0.0


def _step(step: str, backend: str, folder: str, settings: dict[str, Any]) -> dict[str, Any]:
    arguments = ["-m", f"{__package__}.steps", step, folder, json.dumps(settings)]
    try:
        done = run_python(arguments, {"TENSORACLE_BACKEND": backend}, _STEP_SECONDS)
    except subprocess.TimeoutExpired:
        return {"status": "failed", "detail": f"it did not end within {_STEP_SECONDS} s"}
    if done.returncode == 0 and done.stdout.rstrip().endswith("}"):
        return dict(json.loads(done.stdout.splitlines()[-1]))
    ending = signal.strsignal(-done.returncode) if done.returncode < 0 else f"status {done.returncode}"
    last_words = done.stderr.strip().splitlines()[-1:]
    return {"status": "failed", "detail": ": ".join([f"its process ended ({ending})", *last_words])}


def _run_case(name: str, builder: str, runner: str, settings: dict[str, Any]) -> CaseResult:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="tensoracle-self-test-") as folder:
        step: Literal["build", "run"] = "build"
        result = _step(step, builder, folder, settings | {"name": name})
        if result["status"] == "passed":
            step = "run"
            result = _step(step, runner, folder, settings | {"name": name})
    return CaseResult(name, result["status"], step, result["detail"], time.perf_counter() - start)


def run_self_test(machine: Machine) -> list[CaseResult]:
    """Tests the backend in use, on the first GPU. The lean runtime runs what an installed TensorRT builds."""
    working = {backend.name: backend.active for backend in machine.backends if not backend.problem}
    runner = next((name for name, active in working.items() if active), None)
    builder = "tensorrt" if runner == "tensorrt_lean" else runner
    if runner is None or builder not in working:
        why = "the lean runtime cannot build; install [tensorrt] beside it" if runner else "no backend loads"
        return [CaseResult(name, "failed", "build", why) for name in all_cases()]
    settings: dict[str, Any] = {"version_compatible": True} if builder != runner else {}
    if runner == "tensorrt_rtx" and [gpu["compute_capability"] for gpu in machine.driver.gpus[:1]] == [
        _TURING
    ]:
        settings["compute_capabilities"] = [_TURING]
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda name: _run_case(name, builder, runner, settings), all_cases()))


def passed(results: list[CaseResult]) -> bool:
    return all(result.status != "failed" for result in results)


def report(results: list[CaseResult]) -> list[str]:
    lines = []
    for result in results:
        verdict = f"FAILED to {result.step}" if result.status == "failed" else result.status
        lines.append(f"{result.name:<11} {verdict} ({result.seconds:.1f} s): {result.detail}")
    return [*lines, "", "The self-test passed." if passed(results) else "The self-test failed."]
