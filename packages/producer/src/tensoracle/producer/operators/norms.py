"""The declarations of the normalisations. An operator's name says which it is:

    layer_norm_768, rms_norm_768       of rows of that many numbers
    group_sums, group_norm             the two halves of a group norm, of images with the channels last

The rows' lengths and the channels are multiples of 8. A row has at most 8,192, and a pixel 4,096.
"""

import re
from pathlib import Path

from tensoracle.core.operators import OWN_DOMAIN, OperatorSpec
from tensoracle.producer.operators.family import HALVES, PORTABLE, Declared
from tensoracle.producer.spec import KernelSpec

_FOLDER, _TARGETS = Path(__file__).parent, ("sm90", *PORTABLE)
_MOST_WIDTH = 8192
# Each of an H100's multiprocessors gets one block.
_PARTS = "max(1, min(132 // max(1, batch), cdiv(pixels * channels, 8192)))"


def declare_row_norm(name: str) -> list[Declared]:
    """Its overloads. None if no kernel has that name."""
    match = re.fullmatch(r"(layer|rms)_norm_([1-9]\d*)", name)
    if not match or (width := int(match[2])) % 8 or width > _MOST_WIDTH:
        return []
    # A lane should have several loads under way.
    lanes = next((own for own in (4, 8, 16) if width <= own * 32), 32)

    def declared(half: str) -> Declared:
        pointers, rows = dict.fromkeys(["y", "x", "gain", "shift"], f"*{half}"), f"{half}[*rows, {width}]"
        kernel = KernelSpec(
            f"{name}_{half}",
            _FOLDER / "row_norm.cu",
            pointers | {"epsilon": "fp32", "rows": "i64"},
            dict.fromkeys(pointers, 16),
            symbol="row_norm",
            defines={
                "WIDTH": width,
                "LANES": lanes,
                "CENTRES": match[1] == "layer",
                "BFLOAT": half == "bf16",
            },
            targets=_TARGETS,
        )
        inputs = {"x": rows} | dict.fromkeys(["gain", "shift"], f"{half}[{width}]")
        grid = f"cdiv(rows, {256 // lanes})"
        return Declared(
            OperatorSpec(f"{OWN_DOMAIN}::{name}", kernel.name, inputs, {"y": rows}, grid, 256), [kernel]
        )

    return list(map(declared, HALVES))


def declare_group_norm(name: str) -> list[Declared]:
    """Its overloads. None if no kernel has that name."""

    def declared(half: str) -> Declared:
        # The sums have room for every block, in a shape that grows with the inputs.
        images, sums = f"{half}[batch, *pixels, channels]", "fp32[groups, 132 + batch, 2]"
        if name == "group_sums":
            inputs, outputs, reals = {"x": images}, {"sums": sums}, []
        else:
            inputs = {"x": images, "sums": sums} | dict.fromkeys(["gain", "shift"], f"{half}[channels]")
            outputs, reals = {"y": images}, ["epsilon", "slope"]
        pointers = {own: f"*{kind[:4]}" for own, kind in (outputs | inputs).items()}
        sizes = dict.fromkeys(["pixels", "channels", "groups", "share"], "i32")
        kernel = KernelSpec(
            f"{name}_{half}",
            _FOLDER / "group_norm.cu",
            pointers | dict.fromkeys(reals, "fp32") | sizes,
            dict.fromkeys(pointers, 16) | {"channels": 8},
            symbol=name,
            defines={"BFLOAT": half == "bf16"},
            targets=_TARGETS,
        )
        grid, block = ["min(pixels, 1) * batch", _PARTS], ["channels // 8", "4096 // channels"]
        arguments = {"share": f"cdiv(pixels, {_PARTS})"}
        operator = OperatorSpec(
            f"{OWN_DOMAIN}::{name}", kernel.name, inputs, outputs, grid, block, arguments=arguments
        )
        return Declared(operator, [kernel])

    return list(map(declared, HALVES)) if name in ("group_sums", "group_norm") else []
