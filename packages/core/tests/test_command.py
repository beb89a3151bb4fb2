import importlib.metadata
import subprocess
import sys

from tensoracle.core import __version__
from tensoracle.core.command import main
from tensoracle.core.terminal import printable


def test_all_distributions_share_the_librarys_version_and_pin_each_other(capsys):
    for distribution in importlib.metadata.distributions():
        if distribution.name.startswith("tensoracle-"):
            assert distribution.version == __version__
            assert all(
                f"=={__version__}" in need for need in distribution.requires if need.startswith("tensoracle")
            )
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"tensoracle {__version__}\n"


def test_an_unknown_command_is_wrong_usage(capsys):
    assert main(["frobnicate"]) == main([]) == 2
    assert "there is no command 'frobnicate'" in capsys.readouterr().err


def test_names_cannot_steer_a_terminal():
    assert printable("naïve\x1b[2J\u202e") == "naïve\\x1b[2J\\u202e"


def test_the_core_loads_neither_tensorrt_nor_the_driver():
    code = "import tensoracle.core; print(open('/proc/self/maps').read())"
    maps = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "libtensoracle" in maps
    assert not any(library in maps for library in ("libcuda", "libnvinfer", "libtensorrt"))
