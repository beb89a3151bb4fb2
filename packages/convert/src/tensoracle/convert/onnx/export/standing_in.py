"""Functions that take the place of torch's while a module is traced.

They are for calls that torch.export would trace at one size only, or that nothing could translate afterwards.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

StandIn = Callable[..., Any]
"""It takes the function's arguments. It returns NotImplemented for a call that torch can trace as it is."""
_STAND_INS: dict[str, StandIn] = {}


def stands_in(*names: str) -> Callable[[StandIn], StandIn]:
    """For torch's functions, methods and operators of these names."""

    def register(function: StandIn) -> StandIn:
        _STAND_INS.update(dict.fromkeys(names, function))
        return function

    return register


def call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls the function's stand-in, or else the function."""
    module = getattr(function, "__module__", None) or "torch"
    is_torchs = module.startswith("torch") and (
        not module.startswith("torch._ops") or module.endswith(".aten")
    )
    own = _STAND_INS.get(getattr(function, "__name__", "").partition(".")[0]) if is_torchs else None
    result = NotImplemented if own is None or "out" in kwargs else own(*args, **kwargs)
    return function(*args, **kwargs) if result is NotImplemented else result


def varies(*sizes: Any) -> bool:
    return any(isinstance(size, torch.SymInt) and not size.node.expr.is_number for size in sizes)
