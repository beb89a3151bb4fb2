"""Plugin libraries. The rules are the core's, which is lent TensorRT's registry."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tensoracle.core import _native
from tensoracle.core.weights import PathLike, path_list
from tensoracle.runtime.backend import plugin_registry
from tensoracle.runtime.backend.library import active_backend


@dataclass(frozen=True)
class PluginCreator:
    name: str
    version: str
    namespace: str


@dataclass(frozen=True)
class PluginLibrary:
    """`path` is where these bytes were first registered from, and `digest` is what an engine's identity holds."""

    path: Path
    digest: str
    creators: tuple[PluginCreator, ...]


def check_plugin(path: PathLike) -> None:
    """Raises PluginError unless the file is a plugin library for this CPU. Neither it nor TensorRT is loaded."""
    _native.check_plugin(*path_list([path], "path"))


def register_plugins(paths: PathLike | Iterable[PathLike]) -> list[PluginLibrary]:
    """Registers each library with TensorRT's global registry, once for the life of the process.

    Raises MissingFileError; PluginError for a file that is no plugin library, one that has changed since it was
    loaded, or a creator that another library has; and BackendError if the backend cannot hold plugin layers.
    """
    if not (names := path_list(paths, "plugins")):
        return []
    backend = active_backend()
    listing = _native.register_plugins(
        names,
        backend.name,
        plugin_registry.holds_plugins(backend),
        plugin_registry.creators,
        plugin_registry.load,
    )
    return [
        PluginLibrary(
            Path(one["path"]), one["digest"], tuple(PluginCreator(**creator) for creator in one["creators"])
        )
        for one in json.loads(listing)
    ]
