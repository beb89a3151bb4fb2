"""The search: is the engine wrong, where, why, and which nodes in fp32 cure it.

A sound model takes two trial engines and an overflow three, whatever the model's size.
"""

import functools
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tensoracle.core import ArgumentError, BuildError, FileError, SignatureError
from tensoracle.runtime.debugging.diagnosis import Diagnosis
from tensoracle.runtime.debugging.errors import Measurement, has_nonfinite, measure
from tensoracle.runtime.debugging.findings import FLOAT16_MAX, Cure, Fault, OutputError, Reading
from tensoracle.runtime.debugging.flow import Node
from tensoracle.runtime.debugging.isolating import ROUNDING, is_miscomputed, smallest_showing
from tensoracle.runtime.debugging.locating import Locator
from tensoracle.runtime.debugging.subject import Candidate, Excerpt, Subject, TensorSummary
from tensoracle.runtime.graphs.onnx.forms import AS_WRITTEN
from tensoracle.runtime.graphs.references import DEFAULT_LIMITS, Arrays, limits_of

_log = logging.getLogger("tensoracle")
_Result = TypeVar("_Result")
# A magnitude above this is a mask's "minus infinity".
_SENTINEL = 1e30
# An error has jumped where it grows by this factor. Below this share of the default limit, it is rounding.
_JUMP, _NOISE = 4, 1 / 6
# A 16-bit kernel that is off by this much is not drifting.
_GROSS = 0.5
_WINDOWS = (1, 4, 16, 64)
_FIRST_KEPT, _MOST_CURES = 3, 7


@dataclass(frozen=True)
class _Check:
    """An engine's outputs, on the inputs and in the mode at which they came furthest over their limits."""

    outputs: Mapping[str, Measurement]
    excess: float
    worst: str
    case: int
    mode: str
    microseconds: float = 0.0

    @property
    def passed(self) -> bool:
        return self.excess <= 1


def _fault_at(node: Node, tensor: str, error: float, before: float, largest: float, *, hidden: bool) -> Fault:
    return Fault(
        "drift",
        node.position,
        tensor,
        node.name,
        node.operator,
        node.module,
        node.place,
        error,
        before,
        largest,
        hidden,
    )


def _reading_at(node: Node, tensor: str, measured: Measurement) -> Reading:
    return Reading(
        node.position, tensor, node.name, node.operator, node.module, measured.error, measured.largest
    )


def _save(excerpt: Excerpt, stem: Path | None) -> tuple[Path, ...]:
    try:
        return () if stem is None else tuple(excerpt.save(stem))
    except FileError as error:
        _log.warning("the model that shows the fault was not written: %s", error)
        return ()


class Search:
    def __init__(self, subject: Subject, cases: Sequence[Arrays], limits: Mapping[str, float]) -> None:
        """`cases` are sets of inputs. `limits` are by pattern of output names."""
        self._subject, self._flow, self._cases = subject, subject.flow, cases
        if not self._flow.outputs:
            raise ArgumentError("the model computes none of its outputs, so there is no node to debug")
        self._limits = limits_of(self._flow.outputs, limits, subject.precision)
        self._noise = _NOISE * DEFAULT_LIMITS[subject.precision]
        self._surveys: dict[int, Callable[[], Mapping[str, TensorSummary]]] = {}
        self._trials = 0
        self._background = ThreadPoolExecutor(1, "tensoracle-reference")

    def _start(self, work: Callable[..., _Result], *arguments: Any) -> Callable[[], _Result]:
        """Starts the reference's work, which the CPU can do while an engine is built. The result waits for it."""
        if self._subject.reference_overlaps:
            return self._background.submit(work, *arguments).result
        return functools.cache(functools.partial(work, *arguments))

    def _engine(
        self, why: str, cases: Sequence[Arrays], tensors: Sequence[str], keep: Collection[Node]
    ) -> AbstractContextManager[Candidate]:
        self._note_trial(why)
        return self._subject.engine(cases, tensors, keep)

    def _note_trial(self, why: str) -> None:
        self._trials += 1
        _log.info("trial %d: %s", self._trials, why)

    def _check(self, keep: Collection[Node], *, timed: bool) -> _Check:
        why = f"the engine with {len(keep)} more nodes in fp32" if keep else "the engine as it is"
        engine = self._engine(why, self._cases, self._flow.outputs, keep)
        return self._judge(engine, timed=timed, is_cure=bool(keep))

    def _judge(self, opening: AbstractContextManager[Candidate], *, timed: bool, is_cure: bool) -> _Check:
        checks = []
        with opening as engine:
            for mode in engine.modes:
                for case, (inputs, answers) in enumerate(zip(self._cases, self._answers, strict=True)):
                    found = engine.run(inputs, mode)
                    outputs = {
                        name: measure(found[name], answers[name], limit=limit)
                        for name, limit in self._limits.items()
                    }
                    excess, worst = max(
                        (self._excess(name, one.error), name) for name, one in outputs.items()
                    )
                    checks.append(_Check(outputs, excess, worst, case, mode))
                if not all(check.passed for check in checks):
                    break
            check = max(checks, key=lambda check: check.excess)
            # The engine as it is gets timed if it is wrong, and a cure if it is right.
            if timed and check.passed == is_cure:
                check = replace(check, microseconds=engine.microseconds(self._cases[0]))
        return check

    def _excess(self, name: str, error: float) -> float:
        limit = self._limits[name]
        return error / limit if limit else math.inf if error else 0.0

    def _summaries(self, case: int) -> Mapping[str, TensorSummary]:
        if case not in self._surveys:
            self._surveys[case] = self._start(self._subject.survey, self._cases[case])
        return self._surveys[case]()

    def _largest(self, node: Node, case: int) -> float:
        summaries = self._summaries(case)
        found = (summaries[name].largest for name in (*node.inputs, *node.outputs) if name in summaries)
        return max((largest for largest in found if largest < _SENTINEL), default=0.0)

    def _out_of_range(self, keep: Collection[Node], case: int, share: float = 1.0) -> list[Node]:
        """The 16-bit nodes whose operands or results do not fit fp16, in their order."""
        if self._subject.precision in ("bfloat16", "float32"):
            return []
        narrow = self._subject.narrow(keep)
        return [
            node
            for node in self._flow.nodes
            if node in narrow and self._largest(node, case) > share * FLOAT16_MAX
        ]

    def _locator(self, check: _Check, keep: Collection[Node]) -> Locator:
        inputs, flow = self._cases[check.case], self._flow

        def trial(tensors: Sequence[str]) -> dict[str, Measurement] | None:
            why = f"{len(tensors)} tensors as outputs" if len(tensors) > 1 else f"cut at {tensors[0]!r}"
            reference = self._start(self._subject.reference, inputs, tensors)
            try:
                with self._engine(why, [inputs], tensors, keep) as engine:
                    found = engine.run(inputs, check.mode)
            except (BuildError, SignatureError) as error:
                _log.info("that trial could not be built: %s", error)
                return None
            expected = reference()
            return {
                name: measure(found[name], expected[name], is_score=name in flow.scores) for name in tensors
            }

        sizes = {name: summary.size for name, summary in self._summaries(check.case).items()}
        locator = Locator(flow, sizes, trial, check.outputs)
        near = {
            name
            for node in self._out_of_range(keep, check.case)[:4]
            for name in (*node.outputs, *flow.sources(node))
        }
        hints = flow.in_order(near & flow.readable)
        locator.survey(
            hints, None if check.passed else check.worst, self._threshold(check.outputs[check.worst].error)
        )
        return locator

    def _threshold(self, error: float) -> float:
        """Between a right tensor and a wrong one, on the way to one with this error."""
        return min(max(min(error, 1) / (2 * _JUMP), self._noise), error / 2)

    def _reproduce(self, fault: Fault, case: int, keep: Collection[Node]) -> tuple[Excerpt | None, bool]:
        """The fewest nodes up to the fault that TensorRT gets wrong, and whether it does so in fp32."""
        tensor = fault.tensor
        subject, flow, node = self._subject, self._flow, self._flow.producers[tensor]
        is_narrow = node in subject.narrow(keep)
        tried: set[tuple[int, bool]] = set()

        def shows(size: int, *, in_fp32: bool) -> Excerpt | None:
            nodes = flow.leading_to(node, size)
            # A sum of squares inside a node can overflow although all its tensors fit.
            risky = subject.precision == "float16" and any(
                self._largest(one, case) ** 2 > FLOAT16_MAX for one in nodes
            )
            if (len(nodes), in_fp32) in tried or (risky and not in_fp32):
                return None
            tried.add((len(nodes), in_fp32))
            excerpt = subject.excerpt(self._cases[case], nodes, tensor, None if in_fp32 else keep)
            if excerpt is None:
                return None
            what = f"{len(nodes)} nodes" if len(nodes) > 1 else node.operator
            self._note_trial(f"{what} alone, in {'float32' if in_fp32 else subject.precision}")
            rounding = ROUNDING["float16" if in_fp32 or subject.precision != "bfloat16" else "bfloat16"]
            limit = DEFAULT_LIMITS["float32"] if in_fp32 else _GROSS
            return excerpt if is_miscomputed(excerpt, limit, rounding, may_overflow=not in_fp32) else None

        sizes = _WINDOWS[:1] if is_narrow and not fault.hidden else _WINDOWS
        found = smallest_showing(sizes, lambda size: shows(size, in_fp32=True))
        if found or subject.precision == "float32" or fault.error <= _GROSS:
            return found, True
        return smallest_showing(sizes, lambda size: shows(size, in_fp32=False)), False

    def _explain(
        self, locator: Locator, tensor: str, case: int, keep: Collection[Node], stem: Path | None
    ) -> Fault:
        node, error = self._flow.producers[tensor], locator.readings[tensor].error
        before = locator.worst_source(tensor)[1]
        # Where the graph was cut, an overflow may lie anywhere in the fused group that ends here.
        group = self._flow.leading_to(node, _WINDOWS[2] if locator.hidden else 1)
        beyond = set(group) & set(self._out_of_range(keep, case))
        if beyond:
            node = min(beyond, key=lambda one: one.position)
        fault = _fault_at(node, tensor, error, before, self._largest(node, case), hidden=locator.hidden)
        if beyond:
            return replace(fault, kind="overflow")
        excerpt, in_fp32 = self._reproduce(fault, case, keep) if error > _JUMP * before else (None, False)
        if excerpt:
            return replace(fault, kind="operator", in_fp32=in_fp32, files=_save(excerpt, stem))
        return replace(fault, kind="overflow") if error == math.inf else fault

    def _find(self, locator: Locator, check: _Check, keep: Collection[Node], stem: Path | None) -> Fault:
        tensor = locator.first_wrong(check.worst, self._threshold(check.outputs[check.worst].error))
        source, error = locator.worst_source(tensor)
        if source is not None and error > 2 * self._noise and not self._is_overflow(tensor, check.case, keep):
            # The node may only magnify what an earlier one did, which had been diluted since.
            earlier = locator.first_wrong(source, self._noise)
            if locator.readings[earlier].error > _JUMP * locator.worst_source(earlier)[1]:
                tensor = earlier
        return self._explain(locator, tensor, check.case, keep, stem)

    def _is_overflow(self, tensor: str, case: int, keep: Collection[Node]) -> bool:
        return self._flow.producers[tensor] in self._out_of_range(keep, case)

    def _export_fault(self, check: _Check) -> Fault | None:
        """The reference for the inner tensors must itself give the right answers."""
        if self._subject.answers_by_reference:
            return None
        name = check.worst
        summary = self._summaries(check.case).get(name)
        if summary is None or summary.values is None:
            return None
        found = measure(summary.values, self._answers[check.case][name], limit=self._limits[name])
        if found.error <= self._limits[name]:
            return None
        fault = _fault_at(self._flow.producers[name], name, found.error, 0.0, found.largest, hidden=False)
        return replace(fault, kind="export")

    def _first_nan(self, case: int) -> Reading | None:
        """Where the reference itself stops being finite, if one of its outputs has a NaN."""
        flow, inputs = self._flow, self._cases[case]

        def trial(tensors: Sequence[str]) -> dict[str, Measurement]:
            found = self._subject.reference(inputs, tensors)
            return {
                name: Measurement(float(has_nonfinite(found[name], is_score=name in flow.scores)), 0.0)
                for name in tensors
            }

        target = next((name for name in flow.outputs if np.isnan(self._answers[case][name]).any()), None)
        if target is None:
            return None
        sizes = {name: summary.size for name, summary in self._summaries(case).items()}
        tensor = Locator(flow, sizes, trial, {target: Measurement(1.0, 0.0)}).first_wrong(target, 0.0)
        return _reading_at(flow.producers[tensor], tensor, Measurement(math.inf, math.inf))

    def _cure_by_form(self, first: _Check, faults: list[Fault]) -> Cure | None:
        """A faster form of the graph may meet a fault of TensorRT's that the model as written does not."""
        fault, subject = faults[0], self._subject
        is_sudden = fault.error > _JUMP * fault.input_error
        if fault.in_fp32 or not is_sudden or self._is_overflow(fault.tensor, first.case, ()):
            return None
        if (engine := subject.engine_as_written(self._cases)) is None:
            return None
        self._note_trial("the graph as it is written")
        check = self._judge(engine, timed=True, is_cure=True)
        if not check.passed:
            return None
        faults[0] = replace(fault, kind="form")
        error = check.outputs[check.worst].error
        return Cure(subject.patterns(()), 0, error, check.microseconds, first.microseconds, AS_WRITTEN)

    def _cure(self, first: _Check, faults: list[Fault], stem: Path | None) -> Cure | None:
        """Each fault that shows when those before it are cured is added to `faults`."""
        subject, flow = self._subject, self._flow
        narrow, fault, case, width = subject.narrow(()), faults[0], first.case, _FIRST_KEPT
        keep: set[Node] = set()
        for _ in range(_MOST_CURES):
            if fault.in_fp32:
                return None
            node, more = flow.nodes[fault.position], set[Node]()
            if fault.kind == "overflow":
                # Other inputs will come nearer the limit than these.
                more = {
                    *self._out_of_range(keep, case, 0.9),
                    *([node] if node in subject.narrow(keep) else []),
                }
            while not more - keep:
                more = set(flow.leading_to(node, width)) & narrow
                if not more - keep and width >= len(flow.nodes):
                    return None
                width *= 1 if more - keep else _JUMP
            keep |= more
            try:
                check = self._check(keep, timed=True)
            except BuildError as error:
                _log.warning("the engine with those nodes in fp32 could not be built: %s", error)
                return None
            if check.passed:
                error_left = check.outputs[check.worst].error
                moved = len(narrow - subject.narrow(keep))
                return Cure(subject.patterns(keep), moved, error_left, check.microseconds, first.microseconds)
            if subject.can_mark(keep):
                fault, case = self._find(self._locator(check, keep), check, keep, stem), check.case
            is_new = flow.nodes[fault.position] not in keep and fault.error > _JUMP * fault.input_error
            known = [index for index, one in enumerate(faults) if one.position == fault.position]
            if known and fault.kind == "operator":
                faults[known[0]] = fault
            elif not known and (is_new or fault.kind == "operator"):
                faults.append(fault)
            # An error that creeps up along the graph needs ever more of it in fp32.
            width = _FIRST_KEPT if is_new and not known else width * _JUMP
        return None

    def run(self, *, cure: bool, stem: Path | None, table: bool = True) -> Diagnosis:
        """A model that shows a fault of TensorRT's is written at `stem`. `table` is for a sound model too."""
        try:
            return self._run(cure, stem, table)
        finally:
            self._background.shutdown(cancel_futures=True)

    def _run(self, cure: bool, stem: Path | None, table: bool) -> Diagnosis:
        subject, flow, start = self._subject, self._flow, time.perf_counter()
        self._answers = [subject.answers(inputs) for inputs in self._cases]
        self._surveys[0] = self._start(subject.survey, self._cases[0])
        check = self._check((), timed=cure)
        faults = [] if check.passed else list(filter(None, [self._export_fault(check)]))
        measured, remedy = check.outputs, None
        if not faults and (table or not check.passed):
            locator = self._locator(check, ())
            if not check.passed:
                faults.append(self._find(locator, check, (), stem))
                if cure:
                    remedy = self._cure_by_form(check, faults) or self._cure(check, faults, stem)
            measured = locator.readings
        return Diagnosis(
            sound=check.passed,
            precision=subject.precision,
            reference=subject.source,
            outputs={name: OutputError(one.error, self._limits[name]) for name, one in check.outputs.items()},
            faults=tuple(faults),
            cure=remedy,
            readings=tuple(
                _reading_at(flow.producers[name], name, measured[name]) for name in flow.in_order(measured)
            ),
            nan_in_reference=self._first_nan(check.case),
            nodes=len(flow.nodes),
            trials=self._trials,
            seconds=time.perf_counter() - start,
            takes_keep_fp32=subject.takes_keep_fp32,
        )
