"""Running passes with onnx-ir's pass manager, and finding out which of them changed the model."""

import functools
from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from tensoracle.convert.onnx.graph.validity import first_out_of_scope
from tensoracle.core import BuildError, TensoracleError

Pass = Callable[[ir.Model], bool]
"""A function that changes a model in place, and returns whether it did. `functools.partial` gives it its options."""


class FunctionPass(ir.passes.InPlacePass):
    def __init__(self, function: Pass, *, removes_dead_nodes: bool) -> None:
        self.name = (function.func if isinstance(function, functools.partial) else function).__name__
        self._function, self._removes_dead_nodes = function, removes_dead_nodes
        self.has_changed = False

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        try:
            self.has_changed = self._function(model)
        except (TensoracleError, MemoryError):
            raise
        except Exception as error:
            raise BuildError(
                f"tensoracle's pass {self.name} fails on this model, with {type(error).__name__}: {error}. If "
                "onnx.checker accepts the model, that is a fault in tensoracle; please report it, with the model.",
                kind="onnx",
            ) from error
        if self.has_changed:
            self._finish(model)
        return ir.passes.PassResult(model, self.has_changed)

    def _finish(self, model: ir.Model) -> None:
        if self._removes_dead_nodes:
            common.RemoveUnusedNodesPass()(model)
        if value := first_out_of_scope(model.graph):
            raise BuildError(
                f"after tensoracle's pass {self.name}, the graph reads {value.name!r} where nothing gives it. "
                "That is a fault in tensoracle; please report it, with the model.",
                kind="onnx",
            )


def run_passes(model: ir.Model, passes: Sequence[Pass], *, removes_dead_nodes: bool = False) -> list[str]:
    """Runs each once, in order. Returns the names of those that changed the model, and raises what a pass raises.

    With `removes_dead_nodes`, a pass may leave the nodes that it has replaced: they are gone before the next one runs.
    """
    steps = [FunctionPass(function, removes_dead_nodes=removes_dead_nodes) for function in passes]
    try:
        if steps:
            ir.passes.PassManager(steps)(model)
    except ir.passes.PassError as wrapper:
        # The manager wraps each error in several of its own, which would hide a refusal from the caller.
        error: BaseException = wrapper
        while isinstance(error, ir.passes.PassError) and error.__cause__:
            error = error.__cause__
        raise error from error.__cause__
    return [step.name for step in steps if step.has_changed]
