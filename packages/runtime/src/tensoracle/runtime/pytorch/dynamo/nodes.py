"""What each node of Dynamo's graph is, judged by the fake tensors that Dynamo has left on it."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef

from tensoracle.runtime.graphs.torch.operators import tensors_in

_TYPES = {
    *(torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
}
_IN_PLACE = {
    operator.setitem,
    *(getattr(operator, f"i{name}") for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")),
    *(getattr(operator, f"i{name}") for name in ("and", "or", "xor", "lshift", "rshift", "matmul")),
}
_RANDOM = ("rand", "bernoulli", "multinomial", "normal", "uniform", "poisson", "exponential", "gumbel")
_RESHAPING_IN_PLACE = {
    "squeeze_",
    "unsqueeze_",
    "transpose_",
    "t_",
    "resize_",
    "resize_as_",
    "as_strided_",
    "set_",
}
_TORCH_NAMESPACES = ("aten", "prims")


def value_of(node: Node) -> Any:
    return node.meta.get("example_value")


def tensors_of(node: Node) -> list[torch.Tensor]:
    return tensors_in(value_of(node))


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _is_plain(tensor: torch.Tensor) -> bool:
    return bool(
        type(tensor) is torch._subclasses.FakeTensor
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def storages_of(node: Node) -> set[Hashable]:
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors_of(node) if _is_plain(tensor)}


def written_by(node: Node) -> set[Hashable]:
    """The storages that it changes in place. An operator that PyTorch does not define may change any operand."""
    name, targets = name_of(node).partition(".")[0], [node.kwargs.get("out")]
    if node.op not in ("call_function", "call_method"):
        return set()
    if is_foreign(node):
        schema = getattr(getattr(node.target, "default", node.target), "_schema", None)
        targets += node.all_input_nodes if schema is None or schema.is_mutable else []
    elif (
        node.target in _IN_PLACE
        or node.kwargs.get("inplace")
        or (name.endswith("_") and name[:-1] not in ("and", "or", "is", "not") and not name.endswith("__"))
    ):
        targets += node.args[:1]
    return {storage for target in targets if isinstance(target, Node) for storage in storages_of(target)}


def is_foreign(node: Node) -> bool:
    """A custom operator, a Triton kernel or control flow."""
    target = node.target
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).partition(".")[0] not in _TORCH_NAMESPACES
    return isinstance(target, torch._ops.HigherOrderOperator)


def _draws_or_keeps_state(node: Node) -> bool:
    name = name_of(node)
    if "dropout" in name and node.op == "call_function":
        share, training = (*node.args[1:], None, None)[:2]
        return bool(node.kwargs.get("p", share) != 0 and node.kwargs.get("training", training) is not False)
    if name == "batch_norm":
        return bool(node.kwargs.get("training", node.args[5] if len(node.args) > 5 else False))
    return name.startswith(_RANDOM) and not name.startswith("normalize")


def reshapes_in_place(node: Node) -> bool:
    """After one of these, the fake tensors of earlier nodes no longer have their shapes."""
    return node.op in ("call_function", "call_method") and name_of(node) in _RESHAPING_IN_PLACE


def fits_an_engine(node: Node, custom: bool) -> bool:
    """As far as one can tell without building it. `custom` says that `kernels=` may supply custom operators."""
    if node.op not in ("call_function", "call_method") or _draws_or_keeps_state(node):
        return False
    if is_foreign(node) and not (custom and not isinstance(node.target, torch._ops.HigherOrderOperator)):
        return False
    # Something else is about to fill it.
    if "empty" in name_of(node):
        return False
    if not tensors_of(node) and node.target is not operator.setitem:
        return False
    for own in (node, *node.all_input_nodes):
        value = value_of(own)
        is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
        if is_symbolic and free_unbacked_symbols(value):
            return False
        if not all(
            _is_plain(one) and one.dtype in _TYPES and not free_unbacked_symbols(one)
            for one in tensors_of(own)
        ):
            return False
    return True


def aliased_operand(node: Node) -> Node | None:
    """The operand whose memory the result shares, as that of a view or of an operation in place does."""
    own = storages_of(node)
    return next((operand for operand in node.all_input_nodes if own and own <= storages_of(operand)), None)


def needs_gradients(node: Node) -> bool:
    return node.op != "placeholder" and any(tensor.grad_fn is not None for tensor in tensors_of(node))


def is_weight(node: Node) -> bool:
    """A parameter or a buffer of a module. Dynamo passes those as inputs."""
    value, argument = value_of(node), node.meta.get("grapharg")
    if node.op != "placeholder" or not isinstance(value, torch.Tensor):
        return False
    source = getattr(getattr(argument, "source", None), "name", "")
    return isinstance(value, torch.nn.Parameter) or "._buffers[" in (source() if callable(source) else source)


def operator_kind(node: Node) -> str:
    """Nodes of one kind are taken to build alike."""
    types = (f"{one.dtype}/{one.ndim}" for operand in node.all_input_nodes for one in tensors_of(operand))
    return f"{name_of(node)}({', '.join(types).replace('torch.', '')})"
