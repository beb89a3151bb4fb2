"""The `tensoracle-bundle` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from tensoracle.bundle.bundle import MANIFEST_NAME, Bundle, load_bundle
from tensoracle.bundle.wheel import load_wheel
from tensoracle.core import frame
from tensoracle.core.paths import user_path
from tensoracle.core.terminal import format_size
from tensoracle.core.text_table import table


def _describe(bundle: Bundle) -> list[str]:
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
    lines = table("<" * len(rows[0]), rows)
    lines.append("")
    lines += [f"{name}({', '.join(map(': '.join, kernel.signature))})" for name, kernel in bundle.items()]
    for operator in bundle.manifest.get("operators", ()):
        inputs, outputs = (", ".join(map(": ".join, operator[side])) for side in ("inputs", "outputs"))
        lines.append(f"operator {operator['name']}({inputs}) -> {outputs}")
    lines += ["", f"verified: {bundle.digest}"]
    return lines


def _inspect(options: argparse.Namespace) -> frame.Outcome:
    path: Path = options.path
    if path.is_dir() or path.name == MANIFEST_NAME or (not path.exists() and path.suffix != ".whl"):
        bundle = load_bundle(path / (options.root or ""), options.plugin)
    else:
        bundle = load_wheel(path, options.plugin, root=options.root)
    # The manifest has a version of its own, and a digest of all its fields.
    return frame.Outcome(bundle.manifest, _describe(bundle), versioned=False)


def main(argv: Sequence[str] | None = None) -> int:
    parser = frame.make_parser("tensoracle-bundle", "Verify cubin bundles.")
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="verify a bundle and list its kernels")
    inspect.add_argument("path", type=user_path, help="a bundle folder, or a wheel that holds one")
    inspect.add_argument(
        "--plugin", help="a library that must embed exactly these cubins; in a wheel, a member"
    )
    inspect.add_argument("--root", help="the bundle's folder within PATH, if there are several")
    frame.add_shared_flags(inspect)
    return frame.run(parser, parser.parse_args(argv), _inspect)
