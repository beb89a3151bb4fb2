"""A failed export in the module's own terms: which submodule, which line, and what to do."""

import linecache
import re
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType

import torch

from tensoracle.convert.onnx.graph.origins import describe_place, is_plumbing, own_path, parse_stack

_AROUND = "use compile_pipeline, which compiles the submodules around it and leaves that part to PyTorch"
_READS_A_NUMBER = "That line makes a Python number of a tensor"
_USE_A_MASK = "Use an input's own size, with a mask for what is beyond the number"
_MAX_LINES = 4


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    return [frame for cause in _causes(error) for frame in traceback.walk_tb(cause.__traceback__)]


def _words(error: BaseException) -> str:
    paragraph = re.split("\n\n|\nException raised from", str(error).strip())[0].splitlines()[:_MAX_LINES]
    return f"{type(error).__name__}: {' '.join(' '.join(paragraph).split())}"


class ValueDecidesSize(Exception):
    """Raised while a module is traced. Its arguments say how, and what to write instead."""


class SizeWasFixed(Exception):
    """Raised while a module is traced, by torch's `function` or else by the module's own `line`."""

    def __init__(self, axis: str, size: int, *, function: str = "", line: str = "") -> None:
        self.axis, self.size, self.function, self.line = axis, size, function, line


def _place_of(error: BaseException, module: torch.nn.Module) -> str:
    paths, frames = {id(child): path for path, child in module.named_modules()}, _frames(error)
    inside = [paths[id(own)] for frame, _ in frames if id(own := frame.f_locals.get("self")) in paths]
    lines = [
        (file, line, linecache.getline(file, line).strip())
        for frame, line in frames
        if not is_plumbing(file := frame.f_code.co_filename)
    ]
    return describe_place(inside[-1] if inside else "", lines)


def _explain_fixed(error: SizeWasFixed, label: str, place: str) -> str:
    fixing, one_size = f"fixes {error.axis!r} at {error.size}", f"Give {error.axis!r} one size"
    if error.function:
        return (
            f"{label} {fixing}, in {place}:\n  torch's {error.function} is traced for that size only, because another "
            f"of its arguments has it or because it takes no size that varies. {one_size}; or write that part in "
            f"another way; or {_AROUND}."
        )
    return (
        f"{label} {fixing}, {f'at {error.line}' if error.line else f'in or just before {place}'}:\n  The code needs a "
        f"Python number there, as int(), a loop or a test for equality does. {one_size}; or write that code "
        "with x.shape and tensor operations."
    )


def _explain_counted(label: str, place: str, how: str, way: str) -> str:
    return (
        f"a tensor's values decide a size in {label}, in {place}:\n  {how}, but an engine's sizes must follow from "
        f"those of its inputs. {way}; or {_AROUND}."
    )


def explain_export(error: BaseException, module: torch.nn.Module, inputs: Sequence[str]) -> str:
    label, place = type(module).__name__, _place_of(error, module)
    words = re.sub(r"L\['tensors'\]\[(\d+)\]", lambda match: inputs[int(match[1])], _words(error))
    if isinstance(error, SizeWasFixed):
        return _explain_fixed(error, label, place)
    if isinstance(error, ValueDecidesSize):
        return _explain_counted(label, place, *error.args)
    if "specialized integer from data-dependent" in words:
        return _explain_counted(label, place, _READS_A_NUMBER, _USE_A_MASK)
    heading = f"torch.export cannot trace {label}"
    if "DataDependent" in words or "data-dependent" in words:
        way = "The code decides by a tensor's values there: use torch.where or torch.cond"
        return f"{heading}, in {place}:\n  {way}; or {_AROUND}."
    if "Constraints violated" in words:
        return f"{heading} with these axes varying:\n  {words}\n  Give the axis one size; or {_AROUND}."
    return f"{heading}, in {place}:\n  {words}\n  Write that part with tensor operations alone; or {_AROUND}."


def place_of_call(node: torch.fx.Node) -> str:
    paths = ["", *(path for path, _ in (node.meta.get("nn_module_stack") or {}).values())]
    return describe_place(own_path(paths[-1]), parse_stack(node.meta.get("stack_trace") or ""))


def explain_counted_size(node: torch.fx.Node, module: torch.nn.Module) -> str:
    if "repeat_interleave" in str(node.target):
        how, way = (
            "The result has as many rows as the repeats add up to",
            "Give repeat_interleave its output_size",
        )
    elif "bincount" in str(node.target):
        how, way = (
            "The result is as long as the greatest value",
            "Count into a tensor of zeros with index_add",
        )
    else:
        how, way = _READS_A_NUMBER, _USE_A_MASK
    return _explain_counted(type(module).__name__, place_of_call(node), how, way)


def _describe_call(node: torch.fx.Node) -> str:
    name = (
        node.target if isinstance(node.target, torch._ops.OperatorBase) else node.name.rstrip("_0123456789")
    )
    return f"operator {name}, in {place_of_call(node)}"


def explain_refusal(node: torch.fx.Node, module: torch.nn.Module, cause: str) -> str:
    """`cause` says why, and then what to do."""
    heading = f"an engine cannot give the answer of {type(module).__name__}'s {_describe_call(node)}"
    return f"{heading}:\n  {cause}; or {_AROUND}."


def explain_translation(error: BaseException, module: torch.nn.Module) -> str:
    heading, words = f"torch.onnx cannot translate {type(module).__name__}", _words(list(_causes(error))[-1])
    if "No ONNX function found" in words:
        words = f"It has no translation of that operator{' for complex numbers' if 'complex-valued' in words else ''}."
    held = (frame.f_locals.get("node") for frame, _ in _frames(error))
    for node in [node for node in held if isinstance(node, torch.fx.Node)][-1:]:
        heading += f"'s {_describe_call(node)}"
    return f"{heading}:\n  {words}\n  Write that part with other operators; or {_AROUND}."
