"""A module's custom operators for onnx's reference evaluator, so that the debugger has the right value of each."""

import sys
from typing import Any

import onnx_ir as ir

from tensoracle.convert.onnx.programs.declared_calls import INPUT_NAMES


def _implementation(node: ir.Node) -> type:
    from onnx.reference.op_run import OpRun

    # The node has come from a module, so torch is there.
    torch = sys.modules["torch"]
    operator = getattr(getattr(torch.ops, node.domain), node.op_type).default
    names = node.attributes.get_string(INPUT_NAMES, "").split()
    types = {
        one.name: {"bool": bool, "int": int}.get(str(one.type), float) for one in operator._schema.arguments
    }
    on_cpu = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)
    on_gpu = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CUDA)

    def run(self: Any, *arrays: Any, **attributes: Any) -> tuple[Any, ...]:
        tensors = [torch.tensor(array, device="cuda" if on_gpu and not on_cpu else "cpu") for array in arrays]
        numbers = {name: types[name](value) for name, value in attributes.items() if name in types}
        results = operator(**dict(zip(names, tensors, strict=True)), **numbers)
        return tuple(
            one.numpy(force=True) for one in (results if isinstance(results, tuple | list) else [results])
        )

    return type(node.op_type, (OpRun,), {"op_domain": node.domain, "_run": run})


def torch_operators(model: ir.Model) -> list[Any]:
    """For the evaluator's `new_ops`."""
    nodes = {(node.domain, node.op_type): node for node in model.graph if INPUT_NAMES in node.attributes}
    return list(map(_implementation, nodes.values())) if "torch" in sys.modules else []
