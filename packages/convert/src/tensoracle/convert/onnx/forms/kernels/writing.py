"""What the calls of several layers share, so that each table, mask and operand is made once."""

import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.forms.kernels.attention_operands import Source
from tensoracle.convert.onnx.forms.kernels.sizes import Sizes
from tensoracle.convert.onnx.graph.dependence import Dataflow
from tensoracle.convert.onnx.graph.folding import Folder
from tensoracle.convert.onnx.graph.inserting import Inserter

Made = TypeVar("Made")


class _WideFolder(Folder):
    """NumPy's products of 16-bit floats are slow, and would lose digits."""

    def _evaluate(self, node: ir.Node, operands: dict[str, Any]) -> list[NDArray[Any]] | None:
        is_narrow = {name: own.dtype.name.endswith("float16") for name, own in operands.items()}
        return super()._evaluate(
            node, {name: own.astype(np.float32) if is_narrow[name] else own for name, own in operands.items()}
        )


class Writing:
    def __init__(self, model: ir.Model, sizes: Sizes) -> None:
        self._model, self.sizes = model, sizes
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[..., Made]) -> Made:
        """The layers come in the graph's order, so what the first one makes stands before the others."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]  # type: ignore[no-any-return]

    def shaped(self, value: ir.Value) -> ir.Value:
        self.sizes.declared(value)
        return value

    def constant(self, add: Inserter, array: NDArray[Any], dtype: ir.DataType | None) -> ir.Value:
        array = np.ascontiguousarray(array)
        key = (dtype, array.shape, hashlib.sha256(array.tobytes()).digest())
        return self.once(key, lambda: add.constant(array, dtype))

    def operand(self, add: Inserter, source: Source) -> ir.Value:
        def make() -> ir.Value:
            tokens = source.root
            if source.shape:
                tokens = add("Reshape", tokens, list(source.shape))
                tokens.shape = ir.Shape([None, None, source.shape[-1]])
            return self.shaped(add.cast(tokens, source.cast_to)) if source.cast_to else tokens

        return self.once((source.root, source.shape, source.cast_to), make)

    @functools.cached_property
    def _folder(self) -> Folder:
        return _WideFolder(self._model, Dataflow(self._model))

    def folded(self, value: ir.Value) -> NDArray[Any] | None:
        """Its elements, if they follow from constants. A plan would compute them again in each call."""
        return self._folder.value_of(value)
