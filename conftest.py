"""Rules for every test in the workspace: a private cache, GPU tests that skip with a reason, and no other skips."""

import fnmatch
import os
import signal
from pathlib import Path

import pytest

# Tests import onnxruntime themselves, and it would report to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class ExpectedSkips:
    """Fails the run for a skip that is not listed. Each line of the list is a pattern for `test: reason`."""

    def __init__(self, path):
        self.path = path
        self.patterns = [line for line in Path(path).read_text().splitlines() if line and line[0] != "#"]
        self.unexpected = []

    def pytest_runtest_logreport(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            skip = f"{report.nodeid}: {report.longrepr[2].removeprefix('Skipped: ')}"
            if not any(fnmatch.fnmatchcase(skip, pattern) for pattern in self.patterns):
                self.unexpected.append(skip)

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self, session):
        if self.unexpected:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for skip in dict.fromkeys(self.unexpected):
            terminalreporter.write_line(f"UNEXPECTED SKIP, not in {self.path}: {skip}", red=True)


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Under xdist the controller sees every worker's reports.
    if (path := os.environ.get("TENSORACLE_EXPECTED_SKIPS")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(ExpectedSkips(path))


def pytest_collection_modifyitems(items):
    gpu_tests = [item for item in items if item.get_closest_marker("gpu")]
    if not gpu_tests:
        return
    from tensoracle.core import NoGpuError, describe_gpu

    try:
        describe_gpu()
    except NoGpuError as error:
        for item in gpu_tests:
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {error}"))


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """The folder that TENSORACLE_CACHE_DIR names during the test. It does not exist yet."""
    for name in (
        "NO_BUILD",
        "CHECK_GRAPH",
        "REMOTE",
        "REMOTE_PUSH",
        "REMOTE_TIMEOUT",
        "CACHE_LAYERS",
        "LOCK_TIMEOUT",
    ):
        monkeypatch.delenv(f"TENSORACLE_{name}", raising=False)
    folder = tmp_path_factory.mktemp("home") / "cache"
    monkeypatch.setenv("TENSORACLE_CACHE_DIR", os.fspath(folder))
    return folder
