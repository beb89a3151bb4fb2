"""The declarations of the linear layers and convolutions. An operator's name says which it is:

    linear_128x128                     tiles of 128 rows and 128 columns
    linear_128x128_turns_pairs         two ways to share them out, which product_hopper.cuh explains
    conv2d_128x128, conv3d_128x128     for images and videos with the channels last
    upconv2d_128x128                   four convolutions, each for one pixel of every 2 x 2 in the result
    ..._residual, ..._shift            adds a tensor like the result, or one row for each image
    ..._relu, ..._smooth               then takes max(x, 0), or x * sigmoid(slope * x + bend * x^3 + twist * x^5)
    ..._gated                          and multiplies that by as many further columns

The channels and the columns are multiples of 8. The weights are [columns, taps, channels], with zeros up to whole tiles
of columns and to a multiple of 64 channels. product_problem.cuh says how their columns are ordered.
"""

import re
from pathlib import Path

from tensoracle.core.operators import OWN_DOMAIN, OperatorSpec
from tensoracle.producer.operators.family import HALVES, PORTABLE, Declared
from tensoracle.producer.spec import KernelSpec

_NAME = re.compile(
    r"(?P<kind>linear|conv2d|conv3d|upconv2d)_(?P<rows>64|128|256)x(?P<columns>64|96|128|160|192|256)"
    r"(?P<turns>_turns)?(?P<pairs>_pairs)?(?P<addend>_residual|_shift)?(?P<activation>_relu|_smooth)?(?P<gated>_gated)?"
)
# Of an H100.
_WORKERS, _SHARED_BYTES = 132, 226 * 1024
_MOST_STAGES, _MOST_SUMS = 8, 160
_AXES = {"linear": "", "conv2d": "yx", "upconv2d": "yx", "conv3d": "zyx"}
_EXTENTS = ("from", "to", "taps", "stride", "pad", "box")


def _defines(name: re.Match[str]) -> dict[str, int]:
    return {
        "ROWS": int(name["rows"]),
        "COLUMNS": int(name["columns"]),
        "IMAGES": name["kind"] != "linear",
        "UPSAMPLES": name["kind"] == "upconv2d",
        "ADDEND": [None, "_residual", "_shift"].index(name["addend"]),
        "ACTIVATION": [None, "_relu", "_smooth"].index(name["activation"]),
    } | {flag.upper(): bool(name[flag]) for flag in ("turns", "pairs", "gated")}


def _kernels(name: re.Match[str], half: str) -> list[KernelSpec]:
    defines = _defines(name)
    signature = {"y": f"*{half}", "maps": "*u8", "x": f"*{half}", "weights": f"*{half}", "bias": "*fp32"}
    signature |= {"addend": f"*{half}"} if name["addend"] else {}
    aligned = dict.fromkeys(signature, 16) | {"channels": 8, "columns": 8}
    signature |= dict.fromkeys(["slope", "bend", "twist"] if name["activation"] == "_smooth" else [], "fp32")
    sizes = (
        ["batch", *(f"{own}_{axis}" for own in _EXTENTS for axis in "xyz")] if defines["IMAGES"] else ["rows"]
    )
    signature |= dict.fromkeys([*sizes, "channels", "columns"], "i32")
    stage = (defines["ROWS"] + defines["COLUMNS"]) * 128
    stages = min(_SHARED_BYTES // stage, _MOST_STAGES)

    def variant(title: str, size: int, targets: tuple[str, ...]) -> KernelSpec:
        own = {"HOPPER": title == "hopper", "STAGES": stages, "SHARED_BYTES": size, "BFLOAT": half == "bf16"}
        return KernelSpec(
            f"{name[0]}_{half}",
            Path(__file__).with_suffix(".cu"),
            signature,
            aligned,
            symbol="product",
            variant=title,
            dynamic_shared_memory=size,
            defines=defines | own,
            targets=targets,
        )

    return [variant("hopper", stages * stage + 512, ("sm90a",)), variant("portable", 0, PORTABLE)]


def _operator(name: re.Match[str], half: str) -> OperatorSpec:
    """A convolution's `box_x` and so on are the binary logarithms of the sides of a tile's pixels."""
    axes, phases = _AXES[name["kind"]], 4 if name["kind"] == "upconv2d" else 1
    to = {x: f"((from_{x} + pad_{x} + pad_after_{x} - taps_{x}) // stride_{x} + 1)" for x in axes}
    given = ["batch", *(f"from_{axis}" for axis in axes)] if axes else ["*rows"]
    made = ["batch", *(f"2 * {own}" if phases > 1 else own for own in to.values())] if axes else given
    tiles = f"cdiv({2 if name['gated'] else 1} * columns, {name['columns']})"
    terms = " * ".join(["64 * cdiv(channels, 64)", *(f"taps_{axis}" for axis in axes)])
    # As a formula, so that `columns` is an attribute also where an addend has that axis.
    columns = "8 * cdiv(columns, 8)"
    result = f"{half}[{', '.join(made)}, {columns}]"
    inputs = {
        "x": f"{half}[{', '.join(given)}, channels]",
        "weights": f"{half}[{phases} * {name['columns']} * {tiles}, {terms}]",
        "bias": f"fp32[{name['columns']} * {tiles}]",
    }
    if name["addend"]:
        inputs["addend"] = result if name["addend"] == "_residual" else f"{half}[batch, {columns}]"
    arguments = {f"to_{axis}": own for axis, own in to.items()}
    if len(axes) == 2:
        arguments |= {f"{own}_z": "0" if own in ("pad", "box") else "1" for own in _EXTENTS}
    # Blocks with no tile end at once.
    rows = " * ".join(["batch", *to.values()]) if axes else "rows"
    return OperatorSpec(
        f"{OWN_DOMAIN}::{name[0]}",
        f"{name[0]}_{half}",
        inputs,
        {"y": result},
        grid=f"min({rows}, 1) * {_WORKERS}",
        block=384,
        workspace={"maps": f"u8[{_WORKERS * 256}]"},
        arguments=arguments,
    )


def declare_product(name: str) -> list[Declared]:
    """Its overloads. None if no kernel has that name."""
    if not (match := _NAME.fullmatch(name)):
        return []
    slabs, columns = int(match["rows"]) // (64 if match["turns"] else 128), int(match["columns"])
    if not 0 < slabs * columns // 2 <= _MOST_SUMS or (match["gated"] and (columns % 64 or match["addend"])):
        return []
    return [Declared(_operator(match, half), _kernels(match, half)) for half in HALVES]
