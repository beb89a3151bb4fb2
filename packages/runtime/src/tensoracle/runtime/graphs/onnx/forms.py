"""What an ONNX model and a module share once they are rewritten: the forms that the graph can be built in."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tensoracle.core import ArgumentError, BackendError, BuildError
from tensoracle.core.scratch import scratch_folder
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.graphs.onnx.operators import add_calls, kernels_of
from tensoracle.runtime.graphs.onnx.parsing import Source, parse_model
from tensoracle.runtime.graphs.onnx.targets import target_of

if TYPE_CHECKING:
    from tensoracle.convert.onnx import Model, Target

_log = logging.getLogger("tensoracle")
DEFAULT_FORM, AS_WRITTEN, _KERNELS = "default", "as_written", "kernels"
# The converter has their meanings. Raise the version when one would make another network of the same model.
FORMS = (DEFAULT_FORM, AS_WRITTEN, "joined", "one_plan", "fp32_sums", _KERNELS)
_VERSION = 8
# An entry with the caller's own `graph_version` stays a hit in every release, so its key keeps this.
_VERSION_UNDER_OWN = 5


def parse_tune(tune: object) -> bool | str:
    if tune is None or isinstance(tune, bool) or (isinstance(tune, str) and tune in FORMS):
        return False if tune == DEFAULT_FORM else tune or False
    raise ArgumentError(f"tune is {tune!r}; give True, or one form: {', '.join(map(repr, FORMS))}")


def identify_form(tune: bool | str, *, has_own_version: bool = False) -> dict[str, object]:
    version = _VERSION_UNDER_OWN if has_own_version else _VERSION
    return {"form_version": version} | ({"tune": tune} if tune else {})


@dataclass(frozen=True)
class Parsed:
    parser: Any
    """It owns the network's weights."""
    passes: Sequence[str]
    """The converter's passes that changed the model, in order."""


def calls_own_kernels(passes: Sequence[str]) -> bool:
    """Whether one of them has put a kernel of ours in the place of layers that TensorRT could run."""
    return any(name.startswith("use_") and name.endswith("_kernels") for name in passes)


@dataclass
class Attempt:
    """What is known of the last form, also if it has failed."""

    may_call_own_kernels: bool = False


@dataclass(frozen=True)
class Rewritten:
    """The converter has made it, and so is known to be installed."""

    model: "Model"
    """After every rewrite but `accumulate`, whose casts would hide the patterns that a form looks for."""
    accumulate: str | None
    source: Source
    passes: Sequence[str]
    """Those that have changed it so far."""
    attempt: Attempt = field(default_factory=Attempt)

    def _in_form(self, form: str, target: "Target") -> tuple["Model", list[str]]:
        """A copy, and the passes of `form` that changed it."""
        from tensoracle.convert.onnx import reform

        model = self.model.clone()
        return model, reform(model, form, accumulate=self.accumulate, target=target)

    def precision(self) -> str:
        from tensoracle.convert.onnx import coarsest_type

        return coarsest_type(self.model)

    def forms(self, target: "Target") -> list[str]:
        """Those that make a difference to this model."""
        distinct: dict[tuple[str, ...], str] = {}
        for form in FORMS:
            if target.may_launch or form != _KERNELS:
                distinct.setdefault(tuple(self._in_form(form, target)[1]), form)
        return list(distinct.values())

    def add_to(self, network: Any, form: str, target: "Target | None" = None) -> Parsed:
        """With no `target`, the network is the same on every machine."""
        from tensoracle.convert.onnx import lower_operators, save_model

        target = target or target_of()
        self.attempt.may_call_own_kernels = target.may_launch and target.is_measured
        model, passes = self._in_form(form, target)
        self.attempt.may_call_own_kernels = calls_own_kernels(passes)
        find, origins = kernels_of(network).specs, self.source.origins
        try:
            lowered = lower_operators(model, find, origins)
        except (BuildError, BackendError) as error:
            # Full TensorRT has layers of its own for these, which serve while no output's size depends on the data.
            if error.kind not in ("data_dependent", "not_installed") or active_backend().is_rtx:
                raise
            _log.info(
                "TensorRT's own layers are left to run the sizes that depend on the data, since %s", error
            )
            model, passes = self._in_form(form, target)
            lowered = lower_operators(model, find, origins, bounds_sizes=False)
        with scratch_folder() as folder:
            parser = parse_model(network, save_model(model, folder), self.source)
        add_calls(network, lowered)
        return Parsed(parser, [*self.passes, *passes, *lowered.passes])

    def needs_program(self, network: Any) -> bool:
        from tensoracle.convert.onnx import needs_program

        return needs_program(self.model, kernels_of(network).specs)
