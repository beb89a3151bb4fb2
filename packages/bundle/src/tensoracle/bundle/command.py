"""The `tensoracle-bundle` command."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from tensoracle.bundle.bundle import MANIFEST_NAME, Bundle, load_bundle
from tensoracle.bundle.wheel import load_wheel
from tensoracle.core import __version__
from tensoracle.core.terminal import DONE, format_size, printable, run_command


def _describe(bundle: Bundle) -> str:
    rows = [["KERNEL", "VARIANT", "TARGET", "REGISTERS", "SHARED", "DYNAMIC", "SIZE", "DIVISIBLE BY"]]
    for cubin in bundle.manifest["cubins"]:
        known = cubin["format"] == "cubin"
        rows.append(
            [
                cubin["kernel"],
                cubin["variant"],
                cubin["architecture"],
                str(cubin["registers"]) if known else "-",
                format_size(cubin["shared_memory"]) if known else "-",
                format_size(cubin["dynamic_shared_memory"]),
                format_size(cubin["size"]),
                " ".join(f"{name}={divisor}" for name, divisor in cubin["divisible_by"].items()) or "-",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines.append("")
    lines += [f"{name}({', '.join(map(': '.join, kernel.signature))})" for name, kernel in bundle.items()]
    lines += ["", f"verified: {bundle.digest}"]
    return "\n".join(map(printable, lines))


def _inspect(path: Path, plugin: str | None, root: str | None, as_json: bool) -> int:
    if path.is_dir() or path.name == MANIFEST_NAME or (not path.exists() and path.suffix != ".whl"):
        bundle = load_bundle(path / (root or ""), plugin)
    else:
        bundle = load_wheel(path, plugin, root=root)
    print(json.dumps(bundle.manifest, indent=2) if as_json else _describe(bundle))
    return DONE


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tensoracle-bundle", description="Verify cubin bundles.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="verify a bundle and list its kernels")
    inspect.add_argument("path", type=Path, help="a bundle folder, or a wheel that holds one")
    inspect.add_argument(
        "--plugin", help="a library that must embed exactly these cubins; in a wheel, a member"
    )
    inspect.add_argument("--root", help="the bundle's folder within PATH, if there are several")
    inspect.add_argument("--json", action="store_true", help="print the verified manifest")
    options = parser.parse_args(argv)
    return run_command(
        parser.prog, lambda: _inspect(options.path, options.plugin, options.root, options.json)
    )
