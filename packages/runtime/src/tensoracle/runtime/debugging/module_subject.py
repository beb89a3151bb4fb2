"""A PyTorch module under the search. The module gives the answers, and its export in onnxruntime the inner tensors."""

import contextlib
import functools
from collections.abc import Collection, Sequence

from tensoracle.convert.onnx import DebuggedModel, RewriteOptions, half_type
from tensoracle.runtime.backend.progress import show_stage
from tensoracle.runtime.debugging.flow import Node
from tensoracle.runtime.debugging.onnx_subject import OnnxSubject, Runner
from tensoracle.runtime.debugging.subject import Candidate
from tensoracle.runtime.graphs.references import Arrays
from tensoracle.runtime.graphs.torch.opening import OpenedModule


class ModuleSubject(OnnxSubject):
    source = "the module in fp32"
    answers_by_reference = False

    def __init__(self, opened: OpenedModule, runner: Runner, form: str) -> None:
        self._opened, self._form, self._options = opened, form, opened.rewrites.options()
        super().__init__(self._export(self._options), runner)

    def _export(self, options: RewriteOptions) -> DebuggedModel:
        """`options` decide only which operators the exporter writes. The rewrites are always the caller's."""
        with show_stage(self._opened.label) as stage:
            exported = self._opened.export(options, stage)
        return DebuggedModel(
            exported.source,
            self._options,
            form=self._form,
            accumulate=self._opened.rewrites.accumulate,
            origins=exported.origins,
            target=self._opened.target(),
            default_dtype=half_type(exported.source),
        )

    def answers(self, inputs: Arrays) -> Arrays:
        return self._opened.exporter().sampler.outputs(inputs)

    def can_mark(self, keep: Collection[Node]) -> bool:
        """With an attention in fp32, the module is exported anew, with other nodes."""
        return all(node.operator != "Attention" for node in keep)

    @functools.cached_property
    def _decomposed(self) -> OnnxSubject:
        return OnnxSubject(self._export({"dtype": "float32", "keep_fp32": (), "outputs": ()}), self._runner)

    def patterns(self, keep: Collection[Node]) -> tuple[str, ...]:
        if self.can_mark(keep):
            return super().patterns(keep)
        # Both exports know the modules. The top one has no name but this.
        ordered = sorted(keep, key=lambda node: node.position)
        return tuple(dict.fromkeys([*self._asked, *(node.module or "*" for node in ordered)]))

    def engine(
        self, inputs: Sequence[Arrays], tensors: Sequence[str], keep: Collection[Node]
    ) -> contextlib.AbstractContextManager[Candidate]:
        if self.can_mark(keep):
            return super().engine(inputs, tensors, keep)
        return self._decomposed.engine_keeping(inputs, tensors, self.patterns(keep))
