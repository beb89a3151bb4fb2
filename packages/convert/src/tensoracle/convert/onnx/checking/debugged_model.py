"""What the runtime's debugger needs of an ONNX model: its nodes, its true inner tensors, and parts of it to build."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensoracle.convert.onnx.checking.excerpts import add_measurements, excerpt, values_read
from tensoracle.convert.onnx.checking.reference import Arrays, reference_session, widen
from tensoracle.convert.onnx.forms import reform
from tensoracle.convert.onnx.graph.element_types import BFLOAT16, FLOAT16, FLOATS, coarsest_type, infer_types
from tensoracle.convert.onnx.graph.target import RTX, Target
from tensoracle.convert.onnx.precision.masks import clamp_masks, mask_bound
from tensoracle.convert.onnx.rewriting import RewriteOptions, prepare, set_precision

# The types that an engine can have as outputs.
_READABLE = (*FLOATS.values(), ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)


@dataclass(frozen=True)
class NodeOutline:
    name: str
    """A name by which `keep_fp32` selects only this node: its own if that is unique, or else its first result's."""
    own_name: str
    operator: str
    inputs: tuple[str, ...]
    """With those that its subgraphs take from the main graph."""
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Measurement:
    size: int
    largest: float
    """0 unless the tensor is floating."""
    values: NDArray[Any] | None
    """Those of an output of the model."""


@dataclass(frozen=True)
class Excerpt:
    """A few nodes as a model of their own."""

    model: ir.Model
    """As TensorRT is to be given it."""
    as_written: ir.Model
    """Before the passes that make it faster."""
    inputs: Arrays

    def answers(self, inputs: Arrays) -> Arrays:
        return _answers(self.as_written.clone(), inputs)

    def serialised(self) -> bytes:
        content: bytes = ir.to_proto(self.model).SerializeToString()
        return content


def _names(values: Iterable[ir.Value]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(value.name for value in values if value.name))


def _readable(graph: ir.Graph) -> tuple[str, ...]:
    return _names(value for node in graph for value in node.outputs if value.dtype in _READABLE)


def _outlines(graph: ir.Graph) -> list[NodeOutline]:
    uses, outlines = Counter(node.name for node in graph), []
    for node in graph:
        results = _names(node.outputs)
        name = node.name if node.name and uses[node.name] == 1 else "".join(results[:1])
        outlines.append(NodeOutline(name, node.name or "", node.op_type, _names(values_read(node)), results))
    return outlines


def _answers(model: ir.Model, inputs: Arrays) -> Arrays:
    names = _names(model.graph.inputs)
    with reference_session(model) as run:
        return run({name: inputs[name] for name in names})


class DebuggedModel:
    """A model after its repairs. Each `keep_fp32` here is the whole list of patterns, with the caller's own."""

    def __init__(
        self,
        model: ir.Model,
        options: RewriteOptions,
        *,
        form: str,
        accumulate: str | None,
        origins: Mapping[str, str],
        default_dtype: str | None = None,
        target: Target = RTX,
    ) -> None:
        """It uses up `model`. The other arguments are those that `rewrite` and `reform` get for the real engine."""
        # Cutting first leaves out the nodes that the engine does not have.
        prepare(model, outputs=options["outputs"], origins=origins, may_round_doubles=bool(options["dtype"]))
        self._model, self._dtype = model, options["dtype"] or default_dtype
        self._form, self._reform = form, functools.partial(reform, accumulate=accumulate, target=target)
        self.origins, self.keep_fp32 = origins, tuple(options["keep_fp32"])
        self.nodes = _outlines(model.graph)
        self.inputs = _names(model.graph.inputs)
        self.outputs = _names(value for value in model.graph.outputs if value.producer())
        self.readable = _readable(model.graph)
        """The tensors that can be made outputs of an engine."""
        self._rewritten = functools.lru_cache(2)(self._rewrite)
        self._in_16_bits: dict[tuple[str, ...], set[int]] = {}
        self.precision = coarsest_type(self._rewritten(self.keep_fp32))
        self._in_fp32 = model.clone()
        widen(self._in_fp32)
        # So that a mask's "minus infinity" is the same number in the reference and in the engine.
        self._clamped = self._in_fp32.clone()
        if self._dtype == "float16":
            clamp_masks(self._clamped, mask_bound(FLOAT16))

    def _rewrite(self, keep_fp32: tuple[str, ...]) -> ir.Model:
        model: ir.Model = self._model.clone()
        nodes = list(model.graph)
        set_precision(model, dtype=self._dtype, keep_fp32=keep_fp32)
        infer_types(model)
        self._in_16_bits[keep_fp32] = {
            position
            for position, node in enumerate(nodes)
            if any(value.dtype in (FLOAT16, BFLOAT16) for value in (*node.inputs, *node.outputs) if value)
        }
        return model

    def positions_in_16_bits(self, keep_fp32: tuple[str, ...]) -> set[int]:
        """Those in `nodes` of the nodes that take or give a 16-bit float."""
        if keep_fp32 not in self._in_16_bits:
            self._rewritten(keep_fp32)
        return self._in_16_bits[keep_fp32]

    def answers(self, inputs: Arrays) -> Arrays:
        """The right outputs, in fp32."""
        return _answers(excerpt(self._in_fp32, self.outputs), inputs)

    def tensors(self, inputs: Arrays, names: Sequence[str]) -> Arrays:
        """The right values of these tensors, in fp32."""
        return _answers(excerpt(self._clamped, names), inputs)

    def measure(self, inputs: Arrays, signed: Collection[str]) -> dict[str, Measurement]:
        """Each readable tensor's size and largest magnitude; for those in `signed`, its largest value."""
        model = excerpt(self._clamped, self.outputs)
        computed = {name for node in self.nodes for name in node.outputs}
        added = add_measurements(model, computed.intersection(_readable(model.graph)), signed)
        found = _answers(model, inputs)
        return {
            name: Measurement(int(found[size]), float(found[largest]) if largest else 0.0, found.get(name))
            for name, (size, largest) in added.items()
        }

    def for_engine(self, outputs: Sequence[str], keep_fp32: tuple[str, ...]) -> ir.Model:
        """The model as TensorRT is to be given it, with these tensors as its outputs."""
        # Cut first: `reform` keeps the names of outputs, and of no other tensor.
        model = excerpt(self._rewritten(keep_fp32), outputs)
        self._reform(model, self._form)
        return model

    def for_engine_as_written(self) -> ir.Model | None:
        """The whole model without the passes that make it faster. None if those change nothing."""
        plain, formed = (excerpt(self._rewritten(self.keep_fp32), self.outputs) for _ in range(2))
        changes = self._reform(plain, "as_written")
        return None if changes == self._reform(formed, self._form) else plain

    def excerpt(
        self, output: str, given: Arrays, constant: Collection[str], keep_fp32: tuple[str, ...] | None
    ) -> Excerpt:
        """The nodes from the tensors in `given` to `output`: as the engine has them, or with None all in fp32.

        Those of `given` that are in `constant` become constants, and the others inputs.
        """
        whole = self._clamped if keep_fp32 is None else self._rewritten(keep_fp32)
        formed = model = excerpt(whole, [output], given, constant)
        types = {str(value.name): value.dtype.numpy() for value in model.graph.inputs if value.dtype}
        with np.errstate(over="ignore"):
            inputs = {name: np.asarray(given[name], dtype) for name, dtype in types.items()}
        if keep_fp32 is not None:
            formed = model.clone()
            self._reform(formed, self._form)
        return Excerpt(formed, model, inputs)
