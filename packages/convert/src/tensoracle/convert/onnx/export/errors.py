"""A failed export in the module's own terms: which submodule, which line, and what to do."""

import linecache
import re
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType

import torch

from tensoracle.convert.onnx.graph.origins import describe_place, is_plumbing, own_path, parse_stack

_AROUND = "compile the submodules around it, and leave that part to PyTorch"
_MAX_LINES = 4


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    return [frame for cause in _causes(error) for frame in traceback.walk_tb(cause.__traceback__)]


def _words(error: BaseException) -> str:
    paragraph = str(error).strip().partition("\n\n")[0].splitlines()[:_MAX_LINES]
    return f"{type(error).__name__}: {' '.join(' '.join(paragraph).split())}"


def explain_export(error: BaseException, module: torch.nn.Module, inputs: Sequence[str]) -> str:
    heading = f"torch.export cannot trace {type(module).__name__}"
    words = re.sub(r"L\['tensors'\]\[(\d+)\]", lambda match: inputs[int(match[1])], _words(error))
    if "specialized" in str(error) or "Constraints violated" in str(error):
        return (
            f"{heading} with these axes varying:\n  {words}\n"
            "  The module fixes that size, as a view with a literal size, a len() or a Python loop does. "
            "Give the axis one size, or write that code with x.shape."
        )
    paths, frames = {id(child): path for path, child in module.named_modules()}, _frames(error)
    inside = [paths[id(own)] for frame, _ in frames if id(own := frame.f_locals.get("self")) in paths]
    lines = [
        (file, line, linecache.getline(file, line).strip())
        for frame, line in frames
        if not is_plumbing(file := frame.f_code.co_filename)
    ]
    place = describe_place(inside[-1] if inside else "", lines)
    way = (
        "The code decides by a tensor's values there: use torch.where or torch.cond"
        if "DataDependent" in words or "data-dependent" in words
        else "Write that part with tensor operations alone"
    )
    return f"{heading}, in {place}:\n  {words}\n  {way}; or {_AROUND}."


def _describe_call(node: torch.fx.Node) -> str:
    paths = ["", *(path for path, _ in (node.meta.get("nn_module_stack") or {}).values())]
    place = describe_place(own_path(paths[-1]), parse_stack(node.meta.get("stack_trace") or ""))
    return f"operator {node.target}, in {place}"


def explain_refusal(node: torch.fx.Node, module: torch.nn.Module, cause: str) -> str:
    """`cause` says why, and then what to do."""
    heading = f"an engine cannot give the answer of {type(module).__name__}'s {_describe_call(node)}"
    return f"{heading}:\n  {cause}; or {_AROUND}."


def explain_translation(error: BaseException, module: torch.nn.Module) -> str:
    heading, words = f"torch.onnx cannot translate {type(module).__name__}", _words(list(_causes(error))[-1])
    held = (frame.f_locals.get("node") for frame, _ in _frames(error))
    for node in [node for node in held if isinstance(node, torch.fx.Node)][-1:]:
        heading += f"'s {_describe_call(node)}"
    return f"{heading}:\n  {words}\n  Write that part with other operators; or {_AROUND}."
