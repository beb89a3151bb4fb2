"""What an ONNX model and a module share once they are rewritten: the forms that the graph can be built in."""

from dataclasses import dataclass
from typing import Any

from tensoracle.core import ArgumentError
from tensoracle.core.scratch import scratch_folder
from tensoracle.runtime.graphs.onnx.parsing import Source, parse_model
from tensoracle.runtime.graphs.onnx.rewrites import converter

DEFAULT_FORM, AS_WRITTEN = "default", "as_written"
# The converter has their meanings. Raise the version when one would make another network of the same model.
FORMS = (DEFAULT_FORM, AS_WRITTEN, "joined", "fp32_sums")
_VERSION = 5


def parse_tune(tune: object) -> bool | str:
    if tune is None or isinstance(tune, bool) or (isinstance(tune, str) and tune in FORMS):
        return False if tune == DEFAULT_FORM else tune or False
    raise ArgumentError(f"tune is {tune!r}; give True, or one form: {', '.join(map(repr, FORMS))}")


def identify_form(tune: bool | str) -> dict[str, object]:
    return {"form_version": _VERSION} | ({"tune": tune} if tune else {})


@dataclass(frozen=True)
class Rewritten:
    model: Any
    """After every rewrite but `accumulate`, whose casts would hide the patterns that a form looks for."""
    accumulate: str | None
    source: Source
    is_repaired: bool = True
    """False if it is known that the model needed no repair."""

    def _in_form(self, form: str) -> Any:
        model = self.model.clone()
        converter("rewriting a model", "onnx").reform(model, form, accumulate=self.accumulate)
        return model

    def precision(self) -> str:
        return str(converter("rewriting a model", "onnx").coarsest_type(self.model))

    def forms(self) -> list[str]:
        """Those that make a difference to this model."""
        distinct: dict[tuple[str, ...], str] = {}
        for form in FORMS:
            distinct.setdefault(tuple(node.op_type for node in self._in_form(form).graph.all_nodes()), form)
        return list(distinct.values())

    def add_to(self, network: Any, form: str) -> Any:
        """Returns the parser."""
        convert = converter("rewriting a model", "onnx")
        with scratch_folder() as folder:
            return parse_model(network, convert.save_model(self._in_form(form), folder), self.source)
