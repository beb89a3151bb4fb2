"""Prints, as JSON, the names that backend files use and one of NVIDIA's binding modules lacks.

python binding_names.py MODULE FILE...
"""

import ast
import importlib
import inspect
import json
import re
import sys
from pathlib import Path

# What the backend calls each kind of TensorRT's objects.
CLASSES = {
    "builder": "Builder",
    "cache": "ITimingCache",
    "config": "IBuilderConfig",
    "context": "IExecutionContext",
    "engine": "ICudaEngine",
    "layer": "ILayer",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
    "registry": "IPluginRegistry",
    "runtime": "Runtime",
    "tensor": "ITensor",
}
# The other classes that go by the same word.
ALSO = {"IBuilderConfig": "IRuntimeConfig", "ILayer": r"I\w+Layer", "Runtime": "IPluginV3OneRuntime"}


def path_of(node):
    """("Runtime", "logger") for `self._runtime.logger`, and ("DataType", "HALF") for `trt.DataType.HALF`."""
    owner = node.value
    word = (owner.id if isinstance(owner, ast.Name) else getattr(owner, "attr", "")).lstrip("_")
    if node.attr.startswith("_"):
        return None
    if word in ("trt", "module"):
        return (node.attr,)
    if word in CLASSES:
        return (CLASSES[word], node.attr)
    outer = path_of(owner) if isinstance(owner, ast.Attribute) else None
    return (*outer, node.attr) if outer and len(outer) == 1 else None


def is_usable(module, path):
    found = module
    for name in path:
        if not hasattr(found, name):
            return False
        found = getattr(found, name)
    # pybind11 spells a type that it has no class for as in C++, and fails when it must return one.
    function = found.fget if isinstance(found, property) else found
    returned = (
        re.findall(r"\) -> nvinfer1\S*::(\w+)", function.__doc__ or "") if inspect.isroutine(function) else []
    )
    return all(hasattr(module, name) or hasattr(module, name[1:]) for name in returned)


def is_usable_somewhere(module, path):
    kinds = [name for name in dir(module) if re.fullmatch(ALSO.get(path[0], path[0]), name)]
    return any(is_usable(module, (kind, *path[1:])) for kind in [path[0], *kinds])


if __name__ == "__main__":
    module = importlib.import_module(sys.argv[1])
    nodes = (node for file in sys.argv[2:] for node in ast.walk(ast.parse(Path(file).read_text())))
    paths = set(filter(None, (path_of(node) for node in nodes if isinstance(node, ast.Attribute))))
    lacking = sorted(".".join(path) for path in paths if not is_usable_somewhere(module, path))
    print(json.dumps({"used": len(paths), "lacking": lacking}))
