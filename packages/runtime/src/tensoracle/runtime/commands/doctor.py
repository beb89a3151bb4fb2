"""Show the driver, the GPUs, the backends and the cache, and what is wrong with them."""

import argparse
import dataclasses
import platform
from collections.abc import Iterator

from tensoracle.core import __version__
from tensoracle.core.frame import Outcome
from tensoracle.core.terminal import format_size
from tensoracle.runtime.commands.diagnosis import diagnose, format_capability, format_cuda
from tensoracle.runtime.commands.machine import Machine, examine
from tensoracle.runtime.commands.self_test.suite import passed, report, run_self_test


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if it finds an error, and with 0 if it finds only warnings or nothing."
    parser.add_argument(
        "--self-test",
        action="store_true",
        help="also build, reopen, run and replay small engines in a temporary cache, and check their answers",
    )


def _facts(machine: Machine) -> Iterator[tuple[str, str]]:
    driver = machine.driver
    yield (
        "tensoracle",
        f"{__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}",
    )
    yield "driver", "none in use" if driver.cuda is None else f"CUDA {format_cuda(driver.cuda)}"
    for device, gpu in enumerate(driver.gpus):
        capability = format_capability(gpu["compute_capability"])
        yield f"GPU {device}", f"{gpu['name']}, compute capability {capability}, {gpu['memory_gib']} GiB"
    for backend in machine.backends:
        build = "".join(f", cu{major}" for major in backend.cuda)
        version = backend.version or "(does not load)"
        yield "backend", f"{backend.name} {version}{build}{', in use' * backend.active}"
    if not machine.backends:
        yield "backend", "none"
    for cache in machine.caches:
        content = f"{cache.engines} engine{'s' * (cache.engines != 1)}, {format_size(cache.size)}"
        free = "" if cache.free is None else f", {format_size(cache.free)} free"
        yield (
            "layer" if cache.layer else "cache",
            f"{cache.path}: {content if cache.exists else 'not there'}{free}",
        )
    for name, value in machine.environment.items():
        yield "setting", f"{name}={value}"


def execute(options: argparse.Namespace) -> Outcome:
    machine = examine(options.cache_dir)
    findings = diagnose(machine)
    ok = all(finding.severity != "error" for finding in findings)
    document = {"ok": ok, "tensoracle": __version__, "python": platform.python_version()}
    document |= dataclasses.asdict(machine) | {"findings": list(map(dataclasses.asdict, findings))}
    lines = [f"{label:<11} {text}" for label, text in _facts(machine)]
    verdict = [f"{finding.severity}: {finding.message}" for finding in findings] or ["Nothing is wrong."]
    if not options.self_test:
        return Outcome(document, [*lines, "", *verdict], ok)
    results = run_self_test(machine)
    ok = ok and passed(results)
    document |= {"ok": ok, "self_test": list(map(dataclasses.asdict, results))}
    return Outcome(document, [*lines, "", *([*verdict, ""] if findings else []), *report(results)], ok)
