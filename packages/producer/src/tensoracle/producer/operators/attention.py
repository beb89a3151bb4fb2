"""The declarations of the attention kernels, which are too many to list. An operator's name says which it is:

    attention_128x96x64                blocks of 128 queries, tiles of 96 keys, heads of up to 64 columns
    attention_128x96x64_extra32        with up to 32 more columns of queries and keys: a bias of low rank
    attention_128x96x64_bias_mask      with an added bias, and with the results of attention_mask

q, k and v are each [B, T, columns], in which a head starts at `start + head * step`, so they may be one tensor. With
`parts` = H, one is [B, H, T, columns]. The result is [B, T, H * width]. Every start, step and width, and a bias's row,
is a multiple of 8.
"""

import re
from dataclasses import dataclass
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

_NAME = re.compile(r"attention_(128|192|256)x(32|48|64|80|96|112|128)x(\d+)(?:_extra(\d+))?(_bias)?(_mask)?")
_FOLDER = Path(__file__).parent
# Of an H100. On a GPU with fewer multiprocessors, the blocks that are left over end at once.
_WORKERS = 132
_HOPPER_SHARED_BYTES = 227 * 1024
_MAP_BYTES = 7 * 128
_QUERIES, _KEYS = tokens_of("q"), tokens_of("k")
# Those that a computing thread can have, by the queries of a block.
_REGISTERS = {128: 232, 192: 160, 256: 112}


@dataclass(frozen=True)
class Shape:
    """What a kernel is compiled for."""

    rows: int
    tile: int
    width: int
    extra: int
    bias: bool
    mask: bool

    def hopper_bytes(self, query_stages: int, stages: int) -> int:
        """As `Shared` in attention_hopper.cuh."""
        values, extra, bias = (-(-own // 64) * 128 for own in (self.width, self.extra, self.tile * self.bias))
        stage = self.tile * (2 * values + extra) + self.rows * bias
        return self.rows * (query_stages * (values + extra) + values) + stages * stage + 1024

    def stages(self) -> tuple[int, int] | None:
        """The deepest rings that fit, of queries and of tiles."""
        depths = ((2, 4), (2, 3), (2, 2), (1, 2))
        return next((own for own in depths if self.hopper_bytes(*own) <= _HOPPER_SHARED_BYTES), None)


def _inputs(shape: Shape, half: str) -> dict[str, str]:
    inputs = {x: heads_type(x, half) for x in "qkv"}
    if shape.extra:
        inputs |= {
            "q_extra": f"{half}[batch, heads_again, {_QUERIES}, extra]",
            "k_extra": f"{half}[{_KEYS}, extra]",
        }
    if shape.bias:
        inputs["bias"] = f"{half}[bias_batch, bias_heads, bias_rows, bias_columns]"
    if shape.mask:
        inputs["bits"] = f"i32[mask_batch, mask_heads, cdiv({_KEYS}, {shape.tile}), mask_rows, 4]"
        inputs["lists"] = f"i32[mask_batch, mask_heads, mask_blocks, cdiv({_KEYS}, {shape.tile}) + 1]"
    return inputs


def _signature(shape: Shape, half: str) -> dict[str, str]:
    def integers(names: str, kind: str = "i32") -> dict[str, str]:
        return dict.fromkeys(names.split(), kind)

    signature = {"y": f"*{half}", "maps": "*u8"}
    for x in "qkv":
        signature |= heads_signature(x, half)
    if shape.extra:
        signature |= {"q_extra": f"*{half}", "k_extra": f"*{half}", "extra": "i32"}
    if shape.bias:
        signature |= {"bias": f"*{half}"} | integers("bias_batch bias_heads bias_rows bias_columns")
    if shape.mask:
        signature |= {"bits": "*i32", "lists": "*i32"}
        signature |= integers("mask_batch mask_heads mask_rows hiding")
    signature |= integers("batch heads key_heads queries keys width")
    return signature | {"scale": "fp32", "heads_together": "i32", "blind": "i32"}


def _kernels(name: str, shape: Shape, half: str, stages: tuple[int, int]) -> list[KernelSpec]:
    signature = _signature(shape, half)
    defines = {"GROUPS": shape.rows // 64, "TILE": shape.tile, "WIDTH": shape.width, "EXTRA": shape.extra}
    defines |= {"BIAS": shape.bias, "MASK": shape.mask, "BFLOAT": half == "bf16"}
    aligned = in_pieces(signature, "width", "bias_columns", "extra")

    def variant(title: str, size: int, targets: tuple[str, ...], **more: int) -> KernelSpec:
        return KernelSpec(
            name,
            _FOLDER / "attention.cu",
            signature,
            aligned,
            symbol="attention",
            variant=title,
            dynamic_shared_memory=size,
            defines=defines | more | {"SHARED_BYTES": size},
            targets=targets,
        )

    rings = {"QUERY_STAGES": stages[0], "STAGES": stages[1], "REGISTERS": _REGISTERS[shape.rows]}
    # The scores, the sums, the last tile's weights, and about 28 for the rest.
    rings["OVERLAP"] = shape.tile // 2 + shape.width // 2 + shape.tile // 4 + 28 <= _REGISTERS[shape.rows]
    return [
        variant("hopper", shape.hopper_bytes(*stages), ("sm90a",), HOPPER=1, **rings),
        variant("portable", 2 * shape.tile * (2 * shape.width + shape.extra + 16), PORTABLE, HOPPER=0),
    ]


def _operator(name: str, shape: Shape, half: str) -> OperatorSpec:
    arguments = {"queries": _QUERIES, "keys": _KEYS} | heads_arguments("q", "k", "v")
    requires = {"the values' length": [tokens_of("v"), _KEYS]}
    if shape.bias:
        requires |= {
            "the bias's batch": one_or("bias_batch", "batch"),
            "the bias's number of heads": one_or("bias_heads", "heads"),
            "the bias's number of queries": one_or("bias_rows", _QUERIES),
        }
    if shape.mask:
        requires["the mask's number of heads"] = one_or("mask_heads", "heads")
    # Equal parts of the heads, each with at most 16 MiB of keys and values, which the L2 cache holds.
    parts = f"max(1, cdiv(batch * heads * {_KEYS} * width, 4194304))"
    arguments["heads_together"] = f"max(1, uneven * cdiv(batch * heads, {parts}))"
    return OperatorSpec(
        f"{OWN_DOMAIN}::{name}",
        f"{name}_{half}",
        _inputs(shape, half),
        {"y": f"{half}[batch, {_QUERIES}, heads * width]"},
        grid=f"min(batch * heads * cdiv({_QUERIES}, {shape.rows}), {_WORKERS})",
        block=2 * shape.rows + 128,
        workspace={"maps": f"u8[{_WORKERS * _MAP_BYTES}]"},
        arguments=arguments,
        requires=requires,
        defaults={"uneven": 0, "blind": 0} | ({"hiding": 0} if shape.mask else {}),
    )


def declare_attention(name: str) -> list[Declared]:
    """Its overloads. None if no kernel has that name."""
    if not (match := _NAME.fullmatch(name)):
        return []
    rows, tile, width, extra = (int(own or 0) for own in match.groups()[:4])
    shape = Shape(rows, tile, width, extra, bool(match[5]), bool(match[6]))
    if width % 16 or extra % 16 or not 16 <= width <= 256 or not (stages := shape.stages()):
        return []
    return [
        Declared(_operator(name, shape, half), _kernels(f"{name}_{half}", shape, half, stages))
        for half in HALVES
    ]


def declare_attention_mask(name: str) -> list[Declared]:
    """It reads only the sizes of q and k. `block_rows` is 1 for a mask that all queries share."""
    if name != "attention_mask":
        return []
    axes = ["batch", "heads", "rows", "columns"]
    flags = {"visible": axes, "weighed": [f"weighed_{axis}" for axis in axes]}
    signature = {"bits": "*i32", "lists": "*i32"}
    for pointer, own in flags.items():
        signature |= {pointer: "*bool"} | dict.fromkeys(own, "i32")
    signature |= dict.fromkeys(["queries", "keys", "block_rows", "blocks", "tile", "causal", "hiding"], "i32")
    batch, heads = "max(batch, weighed_batch)", "max(heads, weighed_heads)"
    kernel = KernelSpec(name, _FOLDER / "attention_mask.cu", signature, targets=("sm90", *PORTABLE))
    blocks = f"max(1, min(block_rows - 1, 1) * cdiv({_QUERIES}, block_rows))"
    outputs = {
        "bits": f"i32[{batch}, {heads}, cdiv({_KEYS}, tile), block_rows * {blocks}, 4]",
        "lists": f"i32[{batch}, {heads}, {blocks}, cdiv({_KEYS}, tile) + 1]",
    }

    def operator(half: str) -> OperatorSpec:
        inputs = {pointer: f"bool[{', '.join(own)}]" for pointer, own in flags.items()} | {
            "q": f"{half}[q_batch, *q_rows, q_columns]",
            "k": f"{half}[k_batch, *k_rows, k_columns]",
        }
        return OperatorSpec(
            f"{OWN_DOMAIN}::{name}",
            name,
            inputs,
            outputs,
            grid=f"{batch} * {heads} * {blocks} * min(q_batch * q_rows * k_rows, 1)",
            block=1024,
            arguments={"blocks": blocks, "queries": _QUERIES, "keys": _KEYS},
            requires={
                "the mask's batch": one_or("batch", "q_batch"),
                "the mask's number of queries": one_or("rows", _QUERIES),
                "the mask's number of keys": one_or("columns", _KEYS),
                "the bias's number of keys": one_or("weighed_columns", _KEYS),
            },
        )

    return [Declared(operator(half), [kernel]) for half in HALVES]
