"""What stands for a PyTorch module in the key: its tensors, classes, code, attributes and hooks."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from tensoracle.core import ArgumentError, _native
from tensoracle.runtime.arrays.torch_tensors import dtype_of, to_bytes
from tensoracle.runtime.graphs.code_identity import Describer, digest_text, library_version, telling_names
from tensoracle.runtime.graphs.torch.export_lock import export_lock
from tensoracle.runtime.graphs.torch.replica import StandIn
from tensoracle.runtime.graphs.torch.scripted import SCRIPTED, digest_script
from tensoracle.runtime.graphs.torch.structure import Branch, Leaf, Structure
from tensoracle.runtime.graphs.torch.views import Viewed

_MAX_THREADS = 8
# Elements. For fewer, passing the GIL among threads takes longer than the copy and the digest.
_WORTH_A_THREAD = 1 << 16
_LEAST_WORDS = 1024
_TOP = "(top)"
_PUBLIC = ("None", "True", "False", "a tensor")
_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
# transformers installs these on a model's first call. They change no result, and record what a call asks for.
_RECORDING_HOOKS = "transformers.utils.output_capturing"
# nn.Module's own: the tensors, children and forward hooks are listed apart, and the rest is for training and saving.
_NOT_ATTRIBUTES = {
    *vars(torch.nn.Module()),
    "_compiled_call_impl",
    "_is_torch_compile",
    "_output_capturing_hooks_installed",
}

# They tell like blocks, or adapters, apart. With live weights those share an entry, unless their traces differ.
_LABELS = re.compile(r"(layer|block)_(idx|index|id|num|number)|_?active_adapter|peft_config")
_ALL = re.compile(".*")


class GeneratedCode:
    """A function that a compiler has written. It is known by its source, since its globals are torch's machinery."""

    __slots__ = ("function", "text")

    def __init__(self, function: Callable[..., Any], text: str) -> None:
        self.function, self.text = function, text


def describe_tensor(tensor: torch.Tensor) -> str:
    """Its type, shape and content, wherever it is."""
    if hasattr(tensor, "__tensor_flatten__"):
        return ", ".join(describe_tensor(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    if tensor.is_meta:
        return f"{dtype_of(tensor)}{list(tensor.shape)} with no values"
    dense = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return f"{dtype_of(tensor)}{list(tensor.shape)} {_native.digest_bytes(to_bytes(dense))[:32]}"


def describe_tensors(module: torch.nn.Module, live: Iterable[torch.Tensor] = ()) -> dict[str, dict[str, str]]:
    """The weights and the buffers, by name; those in `live` without their content.

    Raises ArgumentError for one that has no values.
    """
    groups = {
        "weights": dict(module.named_parameters(remove_duplicate=False)),
        "buffers": dict(module.named_buffers(remove_duplicate=False)),
    }
    distinct = {}
    for name, tensor in (pair for group in groups.values() for pair in group.items()):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            remedy = "load its weights onto the CPU or a GPU" if tensor.is_meta else "call the module once"
            raise ArgumentError(f"the module's {name!r} has no values yet; {remedy} first")
        distinct[id(tensor)] = tensor
    texts = {id(tensor): f"{dtype_of(tensor)}{list(tensor.shape)} live" for tensor in live}
    distinct = {key: tensor for key, tensor in distinct.items() if key not in texts}
    # The other threads copy on their own stream, which does not wait for this one's.
    for device in {tensor.device for tensor in distinct.values() if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    large = {key: tensor for key, tensor in distinct.items() if tensor.numel() >= _WORTH_A_THREAD}
    texts |= {key: describe_tensor(tensor) for key, tensor in distinct.items() if key not in large}
    with ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))) as pool:
        texts.update(zip(large, pool.map(describe_tensor, large.values()), strict=True))
    return {
        kind: {name: texts[id(tensor)] for name, tensor in group.items()} for kind, group in groups.items()
    }


def _is_vocabulary(value: Any) -> bool:
    """A tokenizer that the module holds has one, and to describe it word by word would take a second."""
    if type(value) not in (dict, list) or len(value) < _LEAST_WORDS:
        return False
    kinds = {*map(type, value), *map(type, value.values() if isinstance(value, dict) else ())}
    return kinds <= {str, int, float}


def _describe_argument(describer: Describer, structure: Structure, name: str, facts: dict[str, str]) -> None:
    if isinstance(structure, Branch):
        children = structure.items + structure.attributes
        kind = describer.name_class(structure.kind) if structure.attributes else structure.family
        facts[name] = f"{kind} of {[key for key, _ in children]}"
        for key, child in children:
            _describe_argument(describer, child, f"{name}.{key}", facts)
    elif isinstance(structure, Leaf):
        facts[name] = "a tensor"
    elif isinstance(structure.value, str):
        # Here a path or a device is what the caller means.
        facts[name] = structure.text
    else:
        describer.describe(structure.value, name, facts)


def identify_module(viewed: Viewed, arguments: Mapping[str, Structure]) -> dict[str, Any]:
    """`arguments` are the example's. Nothing here depends on a folder, a device or the example's values."""
    facts: dict[str, Any] = describe_tensors(viewed.module, viewed.live.values())
    with export_lock():
        facts |= _describe_code(viewed.module, arguments, _LABELS if viewed.live else None, viewed.paths)
    return facts | ({"live_weights": True} if viewed.live else {})


def describe_classes(module: torch.nn.Module) -> dict[str, object]:
    """Its classes with their code, and its tensors' types and shapes: all but the values of anything."""
    with export_lock():
        facts = _describe_code(module, {}, _ALL, {})
    tensors = [
        (name, dtype_of(one), tuple(one.shape))
        for name, one in module.named_parameters()
        if not torch.nn.parameter.is_lazy(one)
    ]
    return {"tensors": tensors} | {kind: facts[kind] for kind in ("modules", "code", "libraries")}


def _describe_code(
    module: torch.nn.Module,
    arguments: Mapping[str, Structure],
    left_out: re.Pattern[str] | None,
    originals: Mapping[int, str],
) -> dict[str, dict[str, str]]:
    """`left_out` matches the names of attributes to pass over. `originals` are a view's paths. Hold the export lock."""
    paths = {id(child): path or _TOP for path, child in module.named_modules()}
    paths |= {key: path or _TOP for key, path in originals.items()}
    names = {id(tensor): name for name, tensor in (*module.named_parameters(), *module.named_buffers())}

    def special(value: Any) -> str | None:
        if id(value) in paths or id(value) in names:
            return f"the module's {paths.get(id(value)) or names[id(value)]}"
        if isinstance(value, torch.Tensor):
            return describe_tensor(value)
        if _is_vocabulary(value):
            return digest_text(repr(value))
        if isinstance(value, GeneratedCode):
            return digest_text(value.text)
        if isinstance(value, SCRIPTED):
            return digest_script(value)
        if isinstance(value, StandIn):
            return "a method"
        if isinstance(value, torch.device):
            return "a device"
        return str(value) if isinstance(value, torch.dtype | torch.memory_format | torch.layout) else None

    describer = Describer(special)
    facts: dict[str, dict[str, str]] = {"modules": {}, "attributes": {}, "hooks": {}, "example": {}}

    def describe_hooks(hooks: Mapping[int, Any], name: str) -> None:
        own = (hook for hook in hooks.values() if getattr(hook, "__module__", None) != _RECORDING_HOOKS)
        for index, hook in enumerate(own):
            describer.describe(hook, f"{name}.{index}", facts["hooks"])

    for path, child in module.named_modules():
        prefix = f"{path}." if path else ""
        # A child that stands in two places has the path of the first.
        children = [
            name if paths.get(id(own)) == prefix + name else f"{name}={paths.get(id(own))}"
            for name, own in child._modules.items()
        ]
        facts["modules"][path or _TOP] = f"{describer.name_class(type(child))}({', '.join(children)})"
        for name in telling_names(vars(child).keys() - _NOT_ATTRIBUTES):
            if left_out is None or not left_out.fullmatch(name):
                describer.describe(vars(child)[name], prefix + name, facts["attributes"])
        for kind in () if left_out is _ALL else _FORWARD_HOOKS:
            describe_hooks(getattr(child, kind), prefix + kind[1:])
    for kind in _FORWARD_HOOKS:
        describe_hooks(getattr(torch.nn.modules.module, f"_global{kind}"), f"(every module).{kind[1:]}")
    for name, structure in arguments.items():
        _describe_argument(describer, structure, name, facts["example"])
    libraries = {"python": "{}.{}".format(*sys.version_info), "torch": str(library_version("torch"))}
    facts["globals"] = describer.globals
    # A value may be a password or a customer's text. Class names and versions, the other facts, are not.
    for kind in ("attributes", "hooks", "example", "globals"):
        facts[kind] = {
            name: text if text in _PUBLIC else digest_text(text) for name, text in facts[kind].items()
        }
    return facts | {"code": describer.code, "libraries": describer.libraries | libraries}
