"""An attention's masks and biases, as its kernel takes them."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tensoracle.convert.onnx.forms.kernels.attention_operands import PIECE, Source
from tensoracle.convert.onnx.forms.kernels.attention_sites import Hiding, Site
from tensoracle.convert.onnx.forms.kernels.writing import Writing
from tensoracle.convert.onnx.graph.element_types import FLOAT
from tensoracle.convert.onnx.graph.inserting import BOOL, INT32, Inserter
from tensoracle.convert.onnx.graph.matching import rank, size
from tensoracle.convert.onnx.programs.nodes import call_own_operator

# No score makes up for a bias so far below that of another key.
_NEGLIGIBLE = 5000


class Terms:
    def __init__(self, add: Inserter, site: Site, writing: Writing) -> None:
        self._add, self._site, self._writing = add, site, writing

    def by_head(self, value: ir.Value) -> ir.Value:
        """[B * H, ...] becomes [B, H, ...]. Where the graph never parts the two, there is one head."""
        add, scores, shape = self._add, self._site.scores, list(value.shape or ())
        if len(shape) != 3:
            return value
        leading = list(scores.shape or ())[:2] if scores else [shape[0], 1]
        spread = self._writing.shaped(add.along("Unsqueeze", value, [1]))
        parted = add("Reshape", spread, [-1, leading[1], 0, 0])
        parted.shape = ir.Shape([*leading, *shape[1:]])
        return parted

    def _with_four_axes(self, term: ir.Value) -> ir.Value:
        if term in self._site.flat and rank(term) == 3 and size(term, 0) != 1:
            return self.by_head(term)
        return self._writing.shaped(self._add.along("Unsqueeze", term, range(4 - (rank(term) or 0))))

    def total_bias(self) -> ir.Value:
        add, terms = self._add, []
        for term, factor in self._site.biases:
            own = add.cast(self._with_four_axes(term), self._site.q.dtype or FLOAT)
            terms.append(own if factor == 1 else add("Mul", own, factor))
        return self._writing.shaped(functools.reduce(functools.partial(add, "Add"), terms))

    def in_whole_pieces(self, bias: ir.Value, v: ir.Value) -> ir.Value:
        """With a column for each key, and then zeros."""
        add = self._add
        if (keys := size(v, 2)) and size(bias, 3) == keys:
            return add("Pad", bias, [0] * 7 + [-keys % PIECE]) if keys % PIECE else bias
        count = add.along("Unsqueeze", add.size(v, 2), [0])
        missing = add("Sub", add("Mul", add("Div", add("Add", count, PIECE - 1), PIECE), PIECE), count)
        return add("Pad", add("Expand", bias, count), add("Concat", [0] * 7, missing, axis=0))

    def may_skip_by(self, bias: ir.Value) -> bool:
        """Whether it alone decides which keys count, and is likely to be a mask: all heads share it."""
        mask = self._site.mask
        return (
            not self._site.is_causal and (not mask or mask.hiding == Hiding.BIAS_ALONE) and size(bias, 1) == 1
        )

    def packed_mask(
        self, sources: Sequence[Source], bias: ir.Value | None, rows: int, tile: int
    ) -> tuple[list[ir.Value], dict[str, int]]:
        """The results of attention_mask, and the attention's attributes for them. A `bias` tells which keys count."""
        add, site, mask = self._add, self._site, self._site.mask
        flags = weighed = self._writing.constant(add, np.ones((1, 1, 1, 1)), BOOL)
        if mask:
            flags = self._with_four_axes(mask.flags)
        is_uneven = site.is_causal or size(flags, 2) != 1
        if bias is not None:
            floor = add("Sub", add.along("ReduceMax", bias, [3]), _NEGLIGIBLE)
            weighed, is_uneven = add("Not", add("Less", bias, floor)), is_uneven or size(bias, 2) != 1
        hiding = int(mask.hiding if mask else Hiding.MINUS_INFINITY if bias is None else Hiding.BIAS_ALONE)
        given = [add("Not", flags) if mask and not mask.shows else flags, weighed]
        packed = call_own_operator(
            add,
            "attention_mask",
            [*given, *(self._writing.operand(add, own) for own in sources[:2])],
            [INT32, INT32],
            hiding=hiding,
            block_rows=rows if is_uneven else 1,
            tile=tile,
            causal=int(site.is_causal),
            q_parts=sources[0].parts,
            k_parts=sources[1].parts,
        )
        return packed, {"hiding": hiding, "uneven": int(is_uneven)}
