"""What a plugin layer holds: which plugin it is, and the fields that the engine will store for it."""

from typing import Any

from tensoracle.core import _native
from tensoracle.runtime.backend.library import trt
from tensoracle.runtime.backend.unbound import PluginField, compiled_plugin_fields

_UNREADABLE = {"unreadable": "the plugin's fields"}


def _serialized_fields(runtime: Any) -> list[PluginField] | None:
    if runtime.api_language == trt.APILanguage.CPP:
        return compiled_plugin_fields(runtime, trt.PluginFieldType)
    return [
        PluginField(
            field.name, field.type.name, field.size, memoryview(field.data).tobytes() if field.size else b""
        )
        for field in runtime.get_fields_to_serialize()
    ]


def _record(plugin: Any) -> dict[str, str]:
    if isinstance(plugin, trt.IPluginV2):
        return {
            "plugin": f"{plugin.plugin_namespace}::{plugin.plugin_type} {plugin.plugin_version}",
            "plugin.state": _native.digest_bytes(bytes(plugin.serialize())),
        }
    core = plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
    fields = _serialized_fields(plugin.get_capability_interface(trt.PluginCapabilityType.RUNTIME))
    if fields is None:
        return _UNREADABLE
    return {"plugin": f"{core.plugin_namespace}::{core.plugin_name} {core.plugin_version}"} | {
        f"plugin.{index}.{field.name}": f"{field.length} of {field.type}, {_native.digest_bytes(field.content)}"
        for index, field in enumerate(fields)
    }


def record_plugin(plugin: Any) -> dict[str, str]:
    """Fields for the plugin's layer. One of a kind that cannot be asked is marked as unreadable."""
    try:
        return _record(plugin)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return _UNREADABLE
