"""What a plugin layer holds: which plugin it is, and the fields that the engine will store for it."""

from typing import Any

import numpy as np

from tensoracle.core import _native
from tensoracle.runtime.backend.library import trt


def _field_bytes(field: Any) -> bytes:
    data = field.data
    return (
        data.tobytes()
        if isinstance(data, np.ndarray)
        else b""
        if field.size == 0
        else memoryview(data).tobytes()
    )


def _fields_of(plugin: Any) -> dict[str, str]:
    if hasattr(plugin, "serialize"):
        return {
            "plugin": f"{plugin.plugin_namespace}::{plugin.plugin_type} {plugin.plugin_version}",
            "plugin.state": _native.digest_bytes(bytes(plugin.serialize())),
        }
    core = plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
    runtime = plugin.get_capability_interface(trt.PluginCapabilityType.RUNTIME)
    record = {"plugin": f"{core.plugin_namespace}::{core.plugin_name} {core.plugin_version}"}
    for index, field in enumerate(runtime.get_fields_to_serialize()):
        record[f"plugin.{index}.{field.name}"] = (
            f"{field.size} of {field.type.name}, {_native.digest_bytes(_field_bytes(field))}"
        )
    return record


def record_plugin(plugin: Any) -> dict[str, str]:
    """Fields for the plugin's layer. The bindings cannot ask every kind of plugin; that is then marked."""
    try:
        return _fields_of(plugin)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return {"unreadable": "the plugin's fields"}
