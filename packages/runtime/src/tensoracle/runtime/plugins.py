"""Plugin libraries."""

from collections.abc import Iterable

from tensoracle.core import PluginError
from tensoracle.core.weights import PathLike, path_list
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.backend.log import Errors

_registered: set[str] = set()


def register_plugins(paths: PathLike | Iterable[PathLike]) -> None:
    """Loads each library into TensorRT's plugin registry, once. Raises PluginError."""
    for path in path_list(paths, "plugins"):
        if path not in _registered:
            with Errors() as errors:
                if not active_backend().module.get_plugin_registry().load_library(path):
                    raise PluginError(errors.explain(f"TensorRT could not register {path!r}"))
            _registered.add(path)
