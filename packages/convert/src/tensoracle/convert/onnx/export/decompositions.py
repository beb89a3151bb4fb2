"""Calls that torch.onnx translates wrongly for some arguments. Each is written with other operators, or refused."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tensoracle.convert.onnx.export import complex_numbers, masking, replacements
from tensoracle.convert.onnx.export.errors import explain_refusal
from tensoracle.core import BuildError

aten = torch.ops.aten
Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class _Rule:
    applies: Callable[[Arguments], Any]
    """Given the call's arguments, by their names in the operator's schema."""
    replacement: Callable[..., Any] | str | None = None
    """A function of those as keywords; or why the call is refused; or None for PyTorch's own decomposition."""


def _always(_: Arguments) -> bool:
    return True


def _reduces_wrongly(given: Arguments) -> bool:
    table = given["self"].meta["val"] if isinstance(given["self"], torch.fx.Node) else given["self"]
    return bool(given["reduce"] == "mean" or (not given["include_self"] and table.is_floating_point()))


def _product_alone(product: Callable[[Any, Any], Any]) -> _Rule:
    """With beta=0, PyTorch does not read the first operand, which is often uninitialised. 0 * NaN would be NaN."""

    def scaled(self: Any, beta: float, alpha: float, **factors: Any) -> Any:
        return product(*factors.values()) * alpha

    return _Rule(lambda given: given["beta"] == 0, scaled)


_UPDATES_STATISTICS = _Rule(
    lambda given: given.get("training", True) and given.get("running_mean") is not None,
    "It updates its running statistics, and an engine keeps no state. Pass training=False, or no statistics",
)
_RULES: dict[Any, _Rule] = {
    aten.avg_pool2d.default: _Rule(lambda given: given["divisor_override"], replacements.sum_pool(2)),
    aten.avg_pool3d.default: _Rule(lambda given: given["divisor_override"], replacements.sum_pool(3)),
    aten.scatter_reduce.two: _Rule(_reduces_wrongly, replacements.scatter_reduce),
    aten.addmm.default: _product_alone(torch.mm),
    aten.addmv.default: _product_alone(torch.mv),
    aten.baddbmm.default: _product_alone(torch.bmm),
    aten.addbmm.default: _product_alone(lambda left, right: torch.bmm(left, right).sum(0)),
    aten._softmax_backward_data.default: _Rule(_always, replacements.softmax_gradient),
    aten.isclose.default: _Rule(_always, replacements.is_close),
    # The translation ignores label_smoothing, and hides a logarithm of a softmax.
    aten.cross_entropy_loss.default: _Rule(_always),
    aten.log_softmax.int: _Rule(lambda given: given["dtype"], replacements.log_softmax),
    aten.multilabel_margin_loss.default: _Rule(_always, replacements.multilabel_margin_loss),
    aten.batch_norm.default: _UPDATES_STATISTICS,
    aten.native_batch_norm.default: _UPDATES_STATISTICS,
    aten._native_batch_norm_legit.default: _UPDATES_STATISTICS,
    aten._batch_norm_with_update.default: _UPDATES_STATISTICS,
}

# Each gives the nodes that it applies to a Python function for a target, which torch.onnx then traces.
_EDITS = (
    (complex_numbers.is_on_complex, complex_numbers.compute_on_parts),
    (masking.writes_through_mask, masking.write_with_where),
)


def _by_name(operator: Any, args: Any, kwargs: Arguments) -> Arguments:
    parameters = operator._schema.arguments
    given = dict(zip((own.name for own in parameters), args, strict=False)) | dict(kwargs)
    return {own.name: given.get(own.name, own.default_value) for own in parameters}


def calls(program: torch.export.ExportedProgram) -> Iterator[torch.fx.Node]:
    """Those in the branches of a torch.cond too."""
    for part in program.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            yield from (node for node in part.graph.nodes if node.op == "call_function")


def _decomposition(operator: Any) -> Any:
    rule = _RULES[operator]
    if not callable(replacement := rule.replacement):
        return torch.export.default_decompositions()[operator]

    def decompose(*args: Any, **kwargs: Any) -> Any:
        given = _by_name(operator, args, kwargs)
        return replacement(**given) if rule.applies(given) else NotImplemented

    return decompose


def decompose_mistranslated(
    program: torch.export.ExportedProgram, module: torch.nn.Module
) -> torch.export.ExportedProgram:
    """`program` itself if it has no such call, and otherwise a new one. Raises BuildError, naming the line."""
    operators, edits = set(), False
    for node in calls(program):
        rule, edits = _RULES.get(node.target), edits or any(applies(node) for applies, _ in _EDITS)
        if rule and rule.applies(_by_name(node.target, node.args, node.kwargs)):
            if isinstance(rule.replacement, str):
                raise BuildError(explain_refusal(node, module, rule.replacement), kind="export")
            operators.add(node.target)
    if not operators and not edits:
        return program
    # This also takes out the writes in place.
    program = program.run_decompositions({own: _decomposition(own) for own in operators})
    for applies, edit in _EDITS if edits else ():
        for node in list(filter(applies, calls(program))):
            edit(node)
    masking.warn_of_unpicked_rows(calls(program))
    for part in program.graph_module.modules() if edits else ():
        if isinstance(part, torch.fx.GraphModule):
            part.recompile()
    return program
