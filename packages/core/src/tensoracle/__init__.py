"""The namespace that tensoracle's distributions share. Importing it loads none of them."""

import importlib
import pkgutil

__path__ = pkgutil.extend_path(__path__, __name__)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tensoracle.compare import OutputComparison as OutputComparison
    from tensoracle.compare import compare_outputs as compare_outputs
    from tensoracle.runtime import build_generator as build_generator
    from tensoracle.runtime import compile_module as compile_module
    from tensoracle.runtime import compile_pipeline as compile_pipeline
    from tensoracle.runtime import load_generator as load_generator

_HOMES = {
    "OutputComparison": "compare",
    "compare_outputs": "compare",
    "compile_module": "runtime",
    "compile_pipeline": "runtime",
    "build_generator": "runtime",
    "load_generator": "runtime",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tensoracle' has no attribute {name!r}")
    home = f"tensoracle.{_HOMES[name]}"
    try:
        return getattr(importlib.import_module(home), name)
    except ModuleNotFoundError as error:
        if error.name != home:
            raise
        raise ImportError(f"{name} is in tensoracle-{_HOMES[name]}, which is not installed") from None
