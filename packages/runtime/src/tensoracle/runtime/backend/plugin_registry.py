"""TensorRT's global plugin registry, in the form that tensoracle_plugins_register asks for."""

from typing import Any

from tensoracle.runtime.backend.library import Backend, trt


def holds_plugins(backend: Backend) -> bool:
    return not backend.is_rtx or hasattr(backend.module.INetworkDefinition, "add_plugin_v3")


def creators() -> str:
    return "".join(
        f"{creator.plugin_namespace}\t{creator.name}\t{creator.plugin_version}\n"
        for creator in trt.get_plugin_registry().all_creators
    )


def load(path: str) -> str | None:
    """None if the registry took the library, and otherwise its first complaint."""
    complaints: list[str] = []

    # The registry has no logger until the process has a builder or a runtime.
    class Recorder(trt.IErrorRecorder):  # type: ignore[misc]
        def report_error(self, code: Any, description: str) -> bool:
            complaints.append(description)
            return False

    registry, recorder = trt.get_plugin_registry(), Recorder()
    previous, registry.error_recorder = registry.error_recorder, recorder
    try:
        return None if registry.load_library(path) else next(iter(complaints), "")
    finally:
        registry.error_recorder = previous
