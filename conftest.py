"""Rules for every test in the workspace: a private cache, and GPU tests that skip with a reason."""

import os

import pytest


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
