"""The call that an entry stores of its module: made-up inputs, the trace of their run, and the answer.

Repeating it shows a change that the key cannot see, such as in an environment variable or another file's constant.
A limit such as `min(length, self.most)` acts only at some sizes, so the entry also has digests of the traces at the
ends of each axis.
"""

import json
from collections.abc import Sequence
from typing import Any

import torch

from tensoracle.core import _native
from tensoracle.runtime.graphs.references import (
    SAME_ANSWER,
    Arrays,
    Reference,
    distance,
    shapes_of,
    stored_references,
)
from tensoracle.runtime.graphs.torch.answering import Answer, Answerer, output_arrays
from tensoracle.runtime.graphs.torch.trace import Trace
from tensoracle.runtime.graphs.varying import elements_in

# The keys of the entries from which a module has differed only at the ends of its axes.
_differed_at_ends: set[str] = set()


def module_notes(entry: _native.Entry) -> dict[str, Any]:
    """The "trace" of the stored call, its digest "without_tables", the digests at the "ends", the inputs that are
    "written" to, whether any weight is "live", and whether the module makes "native_calls".
    """
    notes: dict[str, dict[str, Any]] = json.loads(entry.describe())["build"].get("notes", {})
    return notes.get("module", {})


def repeat_stored_call(
    entry: _native.Entry, answerer: Answerer, module: torch.nn.Module, *, may_have_cached: bool = False
) -> Answer | str:
    """How the module differs from what it did for the entry; or its answer, with the elements that the entry keeps.

    With `may_have_cached`, it need not compute again the tables that do not depend on its inputs.
    """
    stored, notes = next(stored_references(entry), None), module_notes(entry)
    if stored is None or not notes:
        return "the entry has no stored call"
    expected, layouts = stored
    # A process's first call may fill a cache outside the module, which the stored trace found full.
    for with_places in (False, True):
        trace = Trace(with_places=with_places)
        try:
            layout, named = answerer.run(answerer.replica(module), expected.inputs, [trace])
        # The module is the caller's code.
        except Exception as error:
            return f"it now fails on the stored inputs, with {type(error).__name__}"
        difference = trace.difference_from(notes["trace"])
        if not difference or (may_have_cached and trace.digest_without_tables() == notes["without_tables"]):
            break
    else:
        return str(difference)
    outputs = dict(named)
    if outputs.keys() != layouts.keys():
        return f"its outputs are now {list(outputs)}"
    kept = output_arrays((name, one.detach().reshape(-1)[:: layouts[name][1]]) for name, one in named)
    for name, (shape, _) in layouts.items():
        # The stored values are those of whatever live weights the module had then.
        if outputs[name].shape != shape or (
            not notes.get("live") and distance(kept[name], expected.outputs[name]) > SAME_ANSWER
        ):
            return f"its answer to the stored inputs has changed in {name!r}"
    return Answer(layout, kept)


def _trace_of(answerer: Answerer, module: torch.nn.Module, inputs: Arrays) -> Trace:
    answerer.run(answerer.replica(module), inputs, [trace := Trace()])
    return trace


def trace_ends(
    answerer: Answerer, module: torch.nn.Module, samples: Sequence[Reference]
) -> list[tuple[int, str, str]]:
    """For the cheapest sample at each end of each axis: its index, its trace's digest, and that without tables."""
    shapes = [shapes_of(sample.inputs) for sample in samples]
    indices = sorted(range(len(shapes)), key=lambda index: (index > 0, elements_in(shapes[index])))
    ends = {
        end(indices, key=lambda index: shapes[index][name][axis])
        for name, shape in shapes[0].items()
        for axis in range(len(shape))
        for end in (min, max)
    }
    traces = {index: _trace_of(answerer, module, samples[index].inputs) for index in sorted(ends - {0})}
    return [(index, trace.digest(), trace.digest_without_tables()) for index, trace in traces.items()]


def has_differed_at_ends(entry: _native.Entry) -> bool:
    """In this process. A hit is not checked there otherwise, since that would slow every start."""
    return bool(_differed_at_ends) and json.loads(entry.describe())["key"] in _differed_at_ends


def repeat_at_ends(
    entry: _native.Entry, answerer: Answerer, module: torch.nn.Module, *, may_have_cached: bool = False
) -> str | None:
    """How the module differs at the ends of its axes, if it does. Raises torch.OutOfMemoryError."""
    if difference := _difference_at_ends(entry, answerer, module, may_have_cached):
        _differed_at_ends.add(json.loads(entry.describe())["key"])
    return difference


def _difference_at_ends(
    entry: _native.Entry, answerer: Answerer, module: torch.nn.Module, may_have_cached: bool
) -> str | None:
    ends = {index: digests for index, *digests in module_notes(entry)["ends"]}
    for index, (sample, _) in enumerate(stored_references(entry) if ends else ()):
        if index not in ends:
            continue
        whole, without_tables = ends[index]
        # As for the stored call, the first run may fill a cache outside the module.
        traces = (_trace_of(answerer, module, sample.inputs) for _ in range(2))
        try:
            if not any(
                trace.digest() == whole
                or (may_have_cached and trace.digest_without_tables() == without_tables)
                for trace in traces
            ):
                return f"it makes other torch calls at the shapes {shapes_of(sample.inputs)}"
        except torch.OutOfMemoryError:
            raise
        # The module is the caller's code.
        except Exception as error:
            return f"it now fails at the shapes {shapes_of(sample.inputs)}, with {type(error).__name__}"
    return None
