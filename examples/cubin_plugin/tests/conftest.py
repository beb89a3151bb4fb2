from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def wheel(headers, build_wheel):
    return build_wheel(Path(__file__).parents[1], headers())


@pytest.fixture(scope="session")
def package(wheel):
    """The folder of the unpacked wheel's package."""
    return wheel.parent / "site/layer_norm_plugin"
