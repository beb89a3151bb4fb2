"""Mixed precision: a model computes in 16 bits where rules.py allows it. Its inputs and outputs keep their types.

    before:  y = Relu(x [B, C] @ W [C, M])                                 all in fp32
    after:   y = Cast<fp32>(Relu(Cast<fp16>(x) @ W in fp16))

Products in 16 bits run on tensor cores, and their weights take half the memory.

onnxruntime's converter has no bfloat16, and clamps every constant, an epsilon included. NVIDIA's AutoCast decides
from a run on calibration data, so the same file and options could give different engines. Hence this pass.
"""

import functools
import logging
from collections.abc import Collection

import onnx
import onnx_ir as ir

from tensoracle.convert.onnx.graph.dependence import subgraphs
from tensoracle.convert.onnx.graph.editing import Editor
from tensoracle.convert.onnx.graph.element_types import FLOAT, main_float_type
from tensoracle.convert.onnx.graph.matching import all_nodes_of
from tensoracle.convert.onnx.precision.rules import Need, constant_need, has_kernel, result_need

_log = logging.getLogger("tensoracle")
# An attribute, not an operand, gives the type of their results.
_TYPED_BY_ATTRIBUTE = {"dtype", "output_dtype", "output_datatype", "value"}
# Type variables that need not follow the data: a region of interest, and a normalisation's statistics.
_APART = {("Resize", "T2"), ("LayerNormalization", "U")}
# TensorRT takes a 16-bit scale in every operator set.
_NEWEST = {"QuantizeLinear": 21, "DequantizeLinear": 21}


@functools.cache
def _variables(op: str, version: int) -> tuple[list[str | None], list[str | None]] | None:
    """For each input and output, its type variable if that may be a 16-bit float. None for an unknown operator."""
    try:
        schema = onnx.defs.get_schema(op, _NEWEST.get(op, version))
    except onnx.defs.SchemaError:
        return None
    free = {
        constraint.type_param_str
        for constraint in schema.type_constraints
        if "tensor(float16)" in constraint.allowed_type_strs and (op, constraint.type_param_str) not in _APART
    }
    inputs, outputs = (
        [parameter.type_str if parameter.type_str in free else None for parameter in parameters]
        for parameters in (schema.inputs, schema.outputs)
    )
    return inputs, outputs


def _converted(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    # Lazy, so that only one converted tensor is in memory while the model is written.
    return ir.LazyTensor(
        lambda: ir.tensor(tensor.numpy().astype(dtype.numpy())), dtype, ir.Shape(tensor.shape.numpy())
    )


class _Retyping:
    def __init__(self, model: ir.Model, target: ir.DataType, kept: Collection[ir.Node]) -> None:
        self._editor, self._target, self._kept = Editor(model), target, kept
        self._version = model.opset_imports.get("", 1)
        # Other floating types are the author's choice, such as a half model's fp32 normalisation.
        self._source = main_float_type(model)
        self._needs: dict[ir.Value, Need] = {}
        self._retyped: set[ir.Value] = set()
        self._copies: dict[tuple[ir.Value, ir.DataType, ir.Graph | None], ir.Value] = {}
        self.unfit: list[str] = []
        self._has_retyped = False

    @property
    def has_changed(self) -> bool:
        return self._has_retyped or self._editor.has_added

    def _original_type(self, value: ir.Value) -> ir.DataType | None:
        if value in self._retyped:
            return self._source
        tensor = ir.convenience.get_const_tensor(value)
        return value.dtype if tensor is None else tensor.dtype

    def _as_type(self, value: ir.Value, dtype: ir.DataType, where: ir.Node | ir.Graph) -> ir.Value:
        tensor = ir.convenience.get_const_tensor(value)
        if dtype == (value.dtype or self._source if tensor is None else tensor.dtype):
            return value
        graph = where if isinstance(where, ir.Graph) else where.graph
        key = (value, dtype, graph if tensor is None else None)
        if key not in self._copies:
            self._copies[key] = (
                self._editor.cast(where, value, dtype)
                if tensor is None
                else self._editor.constant(_converted(tensor, dtype), f"{value.name}/{dtype.name.lower()}")
            )
        return self._copies[key]

    def _need(self, node: ir.Node, index: int) -> Need:
        value = node.inputs[index]
        assert value is not None
        tensor, producer = ir.convenience.get_const_tensor(value), value.producer()
        if producer is not None and producer.op_type == "ConstantOfShape":
            tensor = producer.attributes.get_tensor("value")
        if tensor is None:
            return self._needs.get(value, Need.EXACT)
        need = constant_need(tensor, self._target, node, index)
        if need == Need.UNFIT:
            self.unfit.append(node.name or node.op_type)
        return need

    def _free_positions(self, node: ir.Node) -> tuple[list[int], list[ir.Value]]:
        """The positions of the inputs, and the outputs, that have the source type and may have another."""
        variables = None if node.domain else _variables(node.op_type, self._version)
        # A TensorScatter updates one of the model's inputs in place.
        if variables is None or not all(variables) or subgraphs(node) or node.op_type == "TensorScatter":
            return [], []
        if node.attributes.keys() & _TYPED_BY_ATTRIBUTE and node.op_type != "Pad":
            return [], []
        # The last parameter may be variadic.
        inputs, outputs = (
            [(names[min(index, len(names) - 1)], index, value) for index, value in enumerate(values) if value]
            for names, values in zip(variables, (node.inputs, node.outputs), strict=True)
        )
        # A type that inference lost after a custom operator is that of the other operands of its variable.
        bound = {name: dtype for name, _, value in outputs + inputs if (dtype := self._original_type(value))}
        if any(name and name not in bound for name, _, _ in inputs):
            return [], []
        free = {name for name, dtype in bound.items() if name and dtype == self._source}
        return (
            [index for name, index, _ in inputs if name in free],
            [value for name, _, value in outputs if name in free],
        )

    def _retype_node(self, node: ir.Node) -> None:
        positions, results = self._free_positions(node)
        need = result_need(node, [self._need(node, index) for index in positions], kept=node in self._kept)
        unrounded = self._source if self._source == self._target and need < Need.WIDE else FLOAT
        dtype = self._target if need == Need.ROUNDED else unrounded
        if not has_kernel(node, self._target):
            dtype = FLOAT
        free = set(positions)
        for index, value in enumerate(node.inputs):
            if value is not None and (index in free or value in self._retyped):
                typed = self._as_type(value, dtype if index in free else self._source, node)
                # Each replacement copies the list of operands, which is long in a Concat of all the steps.
                if typed is not value:
                    node.replace_input_with(index, typed)
        self._has_retyped |= bool(results) and dtype != self._source
        for value in results:
            value.type, self._needs[value] = ir.TensorType(dtype), need
            self._retyped.add(value)
        if results and node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", int(dtype))

    def retype(self, graph: ir.Graph) -> None:
        """A subgraph keeps its types at its edges too, so a loop's state is not rounded on each turn."""
        for node in list(graph):
            for subgraph in subgraphs(node):
                self.retype(subgraph)
            self._retype_node(node)
        for index, value in enumerate(list(graph.outputs)):
            if value in self._retyped and value.dtype != self._source:
                restored = graph.outputs[index] = self._editor.cast(graph, value, self._source)
                if value.graph is graph:
                    value.name, restored.name = restored.name, value.name


def _replace_cast_like(model: ir.Model) -> bool:
    """Its second operand is there only for a type, which is about to change."""
    typed = {node: dtype for node in all_nodes_of(model, "CastLike") if (dtype := node.outputs[0].dtype)}
    for node, dtype in typed.items():
        node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", int(dtype))
        node.resize_inputs(1)
    return bool(typed)


def change_precision(model: ir.Model, target: ir.DataType | None, kept: Collection[ir.Node]) -> bool:
    """Computes in `target` where that is safe, and in fp32 in the nodes of `kept`. None is the model's own type."""
    had_cast_like = _replace_cast_like(model)
    retyping = _Retyping(model, target or main_float_type(model), kept)
    retyping.retype(model.graph)
    if retyping.unfit:
        _log.info(
            "%d nodes, such as %r, have constants that do not fit; they and what follows them stay in fp32",
            len(retyping.unfit),
            retyping.unfit[0],
        )
    return had_cast_like or retyping.has_changed
