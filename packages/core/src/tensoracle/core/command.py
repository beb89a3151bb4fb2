"""The `tensoracle` command. It hands over to whichever installed distribution provides the subcommand."""

import sys
from collections.abc import Sequence
from importlib.metadata import entry_points

from tensoracle.core import __version__
from tensoracle.core.terminal import DONE, WRONG_USAGE

# name: (distribution, summary). An entry point in this group is `main(argv: Sequence[str] | None) -> int`.
_GROUP = "tensoracle.commands"
_KNOWN = {
    "build": ("runtime", "build an engine from an ONNX file or a graph function"),
    "inspect": ("runtime", "show an ONNX model's inputs, and how to build it"),
    "run": ("runtime", "run an engine on saved inputs"),
    "bench": ("runtime", "measure an engine's latency and throughput"),
    "debug": ("runtime", "find the node at which an engine goes wrong, and the cure"),
    "doctor": ("runtime", "check the driver, the GPU, the backends and the cache"),
    "cache": ("cache", "list, verify, prune and ship cached engines"),
    "compare": ("compare", "compare two sets of outputs"),
    "convert": ("convert", "convert a PyTorch checkpoint to safetensors"),
    "producer": ("producer", "compile CUDA C++ to a cubin bundle"),
    "bundle": ("bundle", "verify a cubin bundle"),
}


def _usage(installed: set[str]) -> str:
    lines = ["usage: tensoracle [--version] COMMAND ...", "", "commands:"]
    for name, (distribution, summary) in _KNOWN.items():
        lines.append(f"  {name:<9} {summary if name in installed else f'(needs tensoracle-{distribution})'}")
    lines += [f"  {name}" for name in sorted(installed - _KNOWN.keys())]
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    commands = entry_points(group=_GROUP)
    if name in commands.names:
        return int(commands[name].load()(arguments))
    if name in ("--version", "-h", "--help"):
        print(f"tensoracle {__version__}" if name == "--version" else _usage(commands.names))
        return DONE
    if name in _KNOWN:
        print(f"tensoracle: {name!r} needs tensoracle-{_KNOWN[name][0]}; install it first", file=sys.stderr)
    else:
        complaint = f"tensoracle: there is no command {name!r}\n" if name else ""
        print(complaint + _usage(commands.names), file=sys.stderr)
    return WRONG_USAGE


if __name__ == "__main__":
    sys.exit(main())
