"""Makes the call of a TorchScript function one torch call, which a function mode sees with its arguments.

Its own operators cannot stand for it: TorchScript rewrites and fuses them once the function has run a few times.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensoracle.core import _native
from tensoracle.runtime.arrays.torch_tensors import to_bytes
from tensoracle.runtime.graphs.code_identity import digest_text
from tensoracle.runtime.graphs.torch.export_lock import export_lock

SCRIPTED = (torch.jit.ScriptFunction, torch.ScriptMethod)


def _holds_tensor(constant: Any) -> bool:
    return bool(constant.hasAttribute("value") and constant.kindOf("value") == "t")


def digest_script(script: Any) -> str:
    """Of its code and that of what it calls, without their files and lines; and of the values that it holds."""
    # To print a graph runs operators on its constants.
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        graph, held = script.inlined_graph, []
        if isinstance(script, torch.ScriptMethod):
            graph, held = torch._C._jit_pass_lower_graph(graph, script.owner)
        held += [node.t("value") for node in graph.findAllNodes("prim::Constant") if _holds_tensor(node)]
        values = [_native.digest_bytes(to_bytes(one)) if torch.is_tensor(one) else repr(one) for one in held]
        return digest_text(f"{graph.str(False)}{values}")


class ScriptedCall:
    def __init__(self, script: Any, call: Callable[..., Any]) -> None:
        self.script, self._call, self.__name__ = script, call, script.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.script, *args, **kwargs)


@contextlib.contextmanager
def scripts_as_torch_calls() -> Iterator[None]:
    """For this thread. TorchScript has no hook for it, so its classes are patched meanwhile."""
    thread = threading.get_ident()

    def through_modes(original: Any) -> Callable[..., Any]:
        def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread or not torch._C._is_torch_function_mode_enabled():
                return original(script, *args, **kwargs)
            return torch.overrides.handle_torch_function(ScriptedCall(script, original), (), *args, **kwargs)

        return call

    with export_lock(), contextlib.ExitStack() as stack:
        for kind in SCRIPTED:
            stack.callback(setattr, kind, "__call__", vars(kind)["__call__"])
            kind.__call__ = through_modes(kind.__call__)
        yield
