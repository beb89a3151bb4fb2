"""The declarations of the kernels that bring positions into an attention. Each source says what it computes.

    rotate_heads_64, rotate_heads_64_norm        for heads of 64 columns
    grid_bias_64, relative_bias_64               for heads of up to 64

They take q and k as attention.py describes.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensoracle.core.operators import OWN_DOMAIN, OperatorSpec
from tensoracle.producer.operators.family import (
    HALVES,
    PORTABLE,
    Declared,
    heads_arguments,
    heads_signature,
    heads_type,
    in_pieces,
    one_or,
    tokens_of,
)
from tensoracle.producer.spec import KernelSpec

_QUERIES, _KEYS = tokens_of("q"), tokens_of("k")


def _declare(
    match: re.Match[str],
    *,
    operands: str,
    inputs: Mapping[str, str],
    result: str,
    integers: str,
    reals: Sequence[str] = (),
    arguments: Mapping[str, str],
    requires: Mapping[str, Sequence[str]],
    grid: Sequence[str],
    block: int,
) -> list[Declared]:
    """The kernel's parameters are y, the `operands` of heads, the `inputs`, the integers and the reals."""

    def declared(half: str) -> Declared:
        types = {name: own.replace("half", half) for name, own in inputs.items()}
        signature = {"y": f"*{half}"}
        for name in operands:
            signature |= heads_signature(name, half)
        signature |= {name: f"*{own.partition('[')[0]}" for name, own in types.items()}
        signature |= dict.fromkeys(integers.split(), "i32") | dict.fromkeys(reals, "fp32")
        kernel = KernelSpec(
            f"{match[0]}_{half}",
            Path(__file__).with_name(f"{match['kind']}.cu"),
            signature,
            in_pieces(signature, "row_terms", "column_terms", "width"),
            symbol=match["kind"],
            defines={"WIDTH": match["width"], "NORM": match[0].endswith("_norm"), "BFLOAT": half == "bf16"},
            targets=("sm90", *PORTABLE),
        )
        operator = OperatorSpec(
            f"{OWN_DOMAIN}::{match[0]}",
            kernel.name,
            {name: heads_type(name, half) for name in operands} | types,
            {"y": f"{half}[{result}]"},
            grid,
            block,
            arguments=heads_arguments(*operands) | dict(arguments),
            requires=requires,
        )
        return Declared(operator, [kernel])

    return list(map(declared, HALVES))


def declare_rotation(name: str) -> list[Declared]:
    match = re.fullmatch(r"(?P<kind>rotate_heads)_(?P<width>[1-9]\d*)(_norm)?", name)
    if not match or (width := int(match["width"])) % 8 or width > 256:
        return []
    table, lanes = f"fp32[table_batch, table_tokens, {width}]", max(4, 1 << (width // 8 - 1).bit_length())
    return _declare(
        match,
        operands="qk",
        inputs={
            "first": table,
            "second": table,
            "factors": f"fp32[2, 2, {width}]",
            "columns": f"i32[2, {width}]",
        },
        result=f"batch, {_QUERIES}, (heads + key_heads) * {width}",
        integers="batch tokens heads key_heads table_batch table_tokens skipped",
        reals=["epsilon"],
        arguments={"tokens": _QUERIES},
        requires={
            "the keys' length": [_KEYS, _QUERIES],
            "the positions' batch": one_or("table_batch", "batch"),
            "the number of positions": one_or("table_tokens", f"{_QUERIES} - skipped"),
        },
        grid=[f"cdiv(batch * {_QUERIES} * (cdiv(heads, 4) + cdiv(key_heads, 4)), {256 // lanes})"],
        block=256,
    )


def declare_grid_bias(name: str) -> list[Declared]:
    """Its result is an attention's `q_extra`."""
    if not (match := re.fullmatch(r"(?P<kind>grid_bias)_(?P<width>32|64|96|128)", name)):
        return []
    return _declare(
        match,
        operands="q",
        inputs={"by_row": "half[rows, row_terms, width]", "by_column": "half[columns, column_terms, width]"},
        result="batch, heads, rows * columns, row_terms + column_terms",
        integers="batch heads rows columns row_terms column_terms width",
        arguments={},
        requires={"the queries' length": [_QUERIES, "rows * columns"]},
        grid=["cdiv(batch * heads * max(rows, columns), 128)", "rows + columns"],
        block=128,
    )


def declare_relative_bias(name: str) -> list[Declared]:
    """Its result is an attention's `bias`. A table has at most 32,000 places."""
    if not (match := re.fullmatch(r"(?P<kind>relative_bias)_(?P<width>32|64|96|128)", name)):
        return []
    tiles = f"cdiv({_QUERIES}, 64) * cdiv({_KEYS}, 64)"
    return _declare(
        match,
        operands="qk",
        inputs=dict.fromkeys(("q_table", "k_table"), "half[heads, places, width]")
        | dict.fromkeys(("q_places", "k_places"), f"i32[{_QUERIES}, {_KEYS}]"),
        result=f"batch, heads, {_QUERIES}, cdiv({_KEYS}, 8) * 8",
        integers="batch heads queries keys places width",
        reals=["q_factor", "k_factor"],
        arguments={"queries": _QUERIES, "keys": _KEYS},
        requires={},
        # Three blocks for each multiprocessor, or for long sequences eight heads for each block.
        grid=[tiles, f"min(batch * heads, max(396 // max(1, {tiles}), min(cdiv(batch * heads, 8), 1024)))"],
        block=128,
    )
