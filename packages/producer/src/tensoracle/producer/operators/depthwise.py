"""The declarations of the depthwise convolutions. An operator's name says which it is:

depthwise_7x96_rows4          7 x 7, of 96 channels, in patches of 4 rows
depthwise_7x96_rows4_norm     with a layer norm of each pixel's channels behind it
"""

import re
from pathlib import Path

from tensoracle.core.operators import OWN_DOMAIN, OperatorSpec
from tensoracle.producer.operators.family import HALVES, PORTABLE, Declared
from tensoracle.producer.spec import KernelSpec

_NAME = re.compile(r"depthwise_([3579])x([1-9]\d*)_rows([1-7])(_norm)?")
# Each then has room for 168 registers.
_MOST_THREADS = 384
# What every GPU from compute capability 8.0 gives a block.
_MOST_SHARED_BYTES = 99 * 1024


def declare_depthwise(name: str) -> list[Declared]:
    """Its overloads. None if no kernel has that name."""
    if not (match := _NAME.fullmatch(name)):
        return []
    size, channels, rows = map(int, match.groups()[:3])
    if channels % 8 or (shared := rows * 7 * channels * 2) > _MOST_SHARED_BYTES:
        return []
    threads = -(-channels // (32 * -(-channels // _MOST_THREADS))) * 32
    defines = {"SIZE": size, "CHANNELS": channels, "ROWS": rows, "NORM": bool(match[4]), "THREADS": threads}
    vectors = ["bias", "gain", "shift"] if match[4] else ["bias"]

    def declared(half: str) -> Declared:
        images = f"{half}[batch, height, width, {channels}]"
        inputs = {"x": images, "weights": f"{half}[{size}, {size}, {channels}]"}
        inputs |= dict.fromkeys(vectors, f"{half}[{channels}]")
        pointers = dict.fromkeys(["y", *inputs], f"*{half}")
        kernel = KernelSpec(
            f"{name}_{half}",
            Path(__file__).with_suffix(".cu"),
            pointers | ({"epsilon": "fp32"} if match[4] else {}) | {"height": "i32", "width": "i32"},
            dict.fromkeys(pointers, 16),
            symbol="depthwise",
            dynamic_shared_memory=shared,
            defines=defines | {"BFLOAT": half == "bf16"},
            targets=("sm90", *PORTABLE),
        )
        grid = f"batch * cdiv(height, {rows}) * cdiv(width, 7)"
        operator = OperatorSpec(f"{OWN_DOMAIN}::{name}", kernel.name, inputs, {"y": images}, grid, threads)
        return Declared(operator, [kernel])

    return list(map(declared, HALVES))
