"""An ONNX model as a graph."""

import contextlib
import json
import logging
import os
import reprlib
import resource
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tensoracle.core import ArgumentError, BuildError, Weights, _native
from tensoracle.core.input_names import name_in_network
from tensoracle.core.paths import PathLike, path_list
from tensoracle.core.scratch import ScratchFolder
from tensoracle.runtime.declaring.dims import resolve_profiles
from tensoracle.runtime.declaring.extras import needs_extra
from tensoracle.runtime.declaring.kernels import Kernels
from tensoracle.runtime.declaring.options import EngineOptions, Profile
from tensoracle.runtime.declaring.ports import is_placeholder
from tensoracle.runtime.graphs.onnx.files import OnnxError, model_files, read_model
from tensoracle.runtime.graphs.onnx.forms import AS_WRITTEN, DEFAULT_FORM, Parsed, Rewritten, identify_form
from tensoracle.runtime.graphs.onnx.gaps import warn_of_shapeless
from tensoracle.runtime.graphs.onnx.model_graph import ModelGraph
from tensoracle.runtime.graphs.onnx.operators import kernels_of
from tensoracle.runtime.graphs.onnx.outline import Outline, nodes_of, outline_of
from tensoracle.runtime.graphs.onnx.parsing import Source, parse_model
from tensoracle.runtime.graphs.onnx.rewrites import AUTO, Rewrites
from tensoracle.runtime.graphs.onnx.source import OnnxSource, file_stamps
from tensoracle.runtime.graphs.onnx.verification import Session, Verification
from tensoracle.runtime.graphs.protocol import Model
from tensoracle.runtime.graphs.references import (
    DEFAULT_LIMITS,
    JITTER_SHARE,
    LiveSource,
    References,
    identify_check,
)

if TYPE_CHECKING:
    from tensoracle.convert.onnx import Target

_log = logging.getLogger("tensoracle")
_SPARE_DESCRIPTORS = 512
_TAKES = "the name of an ONNX file, a ModelProto or torch's ONNXProgram"


def _ties_placeholders(outline: Outline, profiles: Iterable[Profile]) -> bool:
    """Whether an engine that takes such axes to be equal would refuse some of the declared shapes."""
    for profile in profiles:
        sizes: dict[str, list[tuple[int, ...]]] = {}
        for port in (port for port in outline.inputs if port.name in profile):
            bounds = profile[port.name]
            for name, *ends in zip(port.axes, bounds.min, bounds.max, strict=False):
                if isinstance(name, str) and name and is_placeholder(name):
                    sizes.setdefault(name, []).append(tuple(ends))
        if any(
            len(axes) > 1 and len({size for ends in axes for size in ends}) > 1 for axes in sizes.values()
        ):
            return True
    return False


@dataclass(frozen=True)
class OnnxGraph(Model):
    """A graph function, from `from_onnx`. Every open takes the present content of `graph_files` into the identity."""

    graph_files: tuple[Path, ...]
    """The model, then its external data."""
    rewrites: Rewrites = field(default_factory=Rewrites)
    _origins: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    _folder: object = field(default=None, repr=False, compare=False)
    """Holds the files of a model that came from memory."""
    # Change it if the same files could come to give another network.
    graph_version: ClassVar[str] = "onnx-1"

    @property
    def path(self) -> Path:
        return self.graph_files[0]

    def __call__(self, network: Any, weights: object = None) -> Any:
        """Adds the repaired model to `network`, and returns the parser, which owns the weights.

        The network of `open_engine` keeps the parser alive. With one of your own, keep it until the build ends.
        """
        return self._add_to(network, self._rewrite(kernels_of(network))).parser

    def _add_to(self, network: Any, rewritten: Rewritten, target: "Target | None" = None) -> Parsed:
        if self.rewrites.asks_for_any:
            return rewritten.add_to(network, DEFAULT_FORM, target)
        if rewritten.passes or rewritten.needs_program(network):
            return rewritten.add_to(network, AS_WRITTEN)
        return Parsed(parse_model(network, self.path, rewritten.source), ())

    def _source(self) -> Source:
        # Otherwise the engine would hold data that is not in its identity.
        if model_files(self.path) != self.graph_files:
            raise OnnxError(
                f"{str(self.path)!r} now names other external data than when from_onnx read it; call from_onnx again",
                kind="changed",
            )
        label = repr(str(self.path)) if self._folder is None else "the ONNX model"
        return Source(label, self.path, self._origins)

    def _rewrite(self, kernels: Kernels | None = None) -> Rewritten:
        source = self._source()
        with needs_extra("onnx", "building an engine from an ONNX model"):
            import tensoracle.convert.onnx as convert
        find = (kernels or Kernels()).specs
        model = convert.load_model(self.path, keeps=find)
        convert.type_operators(model, find, self.rewrites.dtype)
        had_operators = convert.needs_program(model, find)
        passes = convert.rewrite(model, origins=self._origins, **self.rewrites.options())
        if had_operators and not convert.needs_program(model, find):
            # No output needs them, and TensorRT's parser would still refuse them in the file as it is.
            passes.append("remove_unused_nodes")
        return Rewritten(model, self.rewrites.accumulate, source, passes)


class OpenedOnnx(ModelGraph):
    def __init__(self, graph: OnnxGraph, options: EngineOptions) -> None:
        super().__init__(graph.rewrites, options)
        self._graph, self.graph_version, self.graph_files = graph, graph.graph_version, graph.graph_files
        self._kernels = Kernels(options.get("kernels"))
        self._stamps = file_stamps(graph.graph_files)
        self._outline = outline = read_model(graph.path, outline_of)
        self._outputs = graph.rewrites.outputs or tuple(port.name for port in outline.outputs)
        for line in warn_of_shapeless(outline.inputs):
            _log.warning("%s", line)

        network_names = {port.name: self.network_name(port.name) for port in outline.inputs}
        own_names = {theirs: own for own, theirs in network_names.items()}
        declared = [
            {own_names.get(name, name): bounds for name, bounds in own.items()} for own in self.profiles
        ]
        self.own_profiles = resolve_profiles(
            {port.name: port.axes for port in outline.inputs}, declared, self.dims
        )
        self.profiles = [
            {self.network_name(name): bounds for name, bounds in profile.items()}
            for profile in self.own_profiles
        ]
        verify = options.get("verify")
        if verify is False and (AUTO in graph.rewrites.keep_fp32 or self.tune is True):
            option = "tune=True" if self.tune is True else "keep_fp32='auto'"
            raise ArgumentError(f"{option} acts when the check fails, so it cannot have verify=False")
        if verify is False and self.limits:
            raise ArgumentError(
                "tolerance is the limit of the check, which verify=False turns off; give one of them"
            )
        self.verification = (
            None if verify is False else Verification(verify, outline, self.own_profiles, network_names)
        )
        self._asks_for_check = bool(
            (verify is not None and verify is not False)
            or self.limits
            or self.tune is True
            or AUTO in graph.rewrites.keep_fp32
        )
        self._has_samples = bool(options.get("samples"))
        self._precision: str | None = None

    def network_name(self, input_name: str) -> str:
        is_input = any(port.name == input_name for port in self._outline.inputs)
        return name_in_network(input_name, self._outputs) if is_input else input_name

    def identify(self) -> Mapping[str, object]:
        facts = self.rewrites.identify(has_own_version=self._has_own_version)
        if self.rewrites.declared() or self.tune:
            facts |= identify_form(self.tune, has_own_version=self._has_own_version)
        if _ties_placeholders(self._outline, self.own_profiles):
            facts["unnamed_axes"] = "independent"
        if self.verification and not self._check_is_outside_key():
            facts |= {"verify": self.verification.identify()} | identify_check(
                self.limits, has_own_version=self._has_own_version
            )
        return facts

    def _check_is_outside_key(self) -> bool:
        """With the caller's own `graph_version`, an entry from before the check was the default stays a hit."""
        return self._has_own_version and not self._asks_for_check

    def notes(self) -> Mapping[str, object]:
        return {
            **super().notes(),
            **({"verify": bool(self.verification)} if self._check_is_outside_key() else {}),
        }

    def difference_from(self, entry: _native.Entry) -> str | None:
        if not self._check_is_outside_key():
            return None
        verify = json.loads(entry.describe())["build"].get("notes", {}).get("verify")
        return None if verify in (None, bool(self.verification)) else f"it was built with verify={verify}"

    def graph(self) -> OnnxGraph:
        """With the nodes that have since been found to need fp32."""
        return replace(self._graph, rewrites=self.rewrites)

    def _rewrite(self) -> Rewritten:
        rewritten = self.graph()._rewrite(self._kernels)
        self._precision = rewritten.precision()
        return rewritten

    def define(self, network: Any, weights: Weights) -> Mapping[str, object]:
        if self.tune:
            return super().define(network, weights)
        rewritten = self._rewrite()
        self._attempt = rewritten.attempt
        target = self.target() if self.rewrites.asks_for_any else None
        self._passes = self.graph()._add_to(network, rewritten, target).passes
        return {}

    @contextlib.contextmanager
    def source(self, jitter: float = 0) -> Iterator[Session]:
        """The model's own answers, for `verification`. Raises BuildError, or BackendError without the `onnx` extra."""
        with needs_extra("onnx", "checking an ONNX model's engine"):
            import tensoracle.convert.onnx as convert

            convert.import_onnxruntime()
        model = convert.load_model(self._graph.path)
        if self.rewrites.outputs:
            convert.cut_at(model, self._outputs)
        with convert.reference_session(model, jitter) as session:
            yield session

    def live_source(self, entry: _native.Entry) -> LiveSource | None:
        if self.verification is None:
            return None
        return OnnxSource(
            self.source, self.verification, lambda: file_stamps(self.graph_files) == self._stamps
        )

    def precision(self) -> str:
        """The coarsest type that the engine computes in."""
        return self._precision or self._rewrite().precision()

    def references(self) -> References | None:
        if self.verification is None:
            return None
        try:
            with self.source(DEFAULT_LIMITS[self.precision()] * JITTER_SHARE) as run:
                # Rows are tried with huge values, and a RoiAlign takes as long as its boxes are large.
                has_regions = any(
                    node.operator == "RoiAlign" for node in read_model(self._graph.path, nodes_of)
                )
                return self.verification.references(run, self.precision(), tries_rows=not has_regions)
        except BuildError as error:
            if error.kind != "reference" or self._asks_for_check:
                raise
            if self._has_samples:
                _log.info("the engine is checked on its samples alone, since %s", error)
            elif operator := self._operator_with_no_body():
                _log.warning(
                    "the engine is not checked, since nothing but its kernel can compute %r. Give the model a local "
                    "function of that name, or give samples; verify=False silences this.",
                    operator,
                )
            else:
                raise
            return None

    def _operator_with_no_body(self) -> str | None:
        import tensoracle.convert.onnx as convert

        return next(
            iter(convert.operators_in(convert.load_model(self._graph.path), self._kernels.specs)), None
        )


def _allow_open_files(count: int) -> None:
    """TensorRT's parser holds all of a model's files, and one for each tensor can pass the usual limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * count + _SPARE_DESCRIPTORS
    if count > soft // 4 and 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _save_copy(model: Any, folder: Path) -> tuple[Path, Mapping[str, str]]:
    """Without PyTorch's notes of files and lines, which would make a miss of a new comment."""
    with needs_extra("onnx", f"from_onnx with a {type(model).__name__}"):
        import tensoracle.convert.onnx as convert
    copy = convert.copy_model(model)
    origins = convert.take_origins(copy)
    return convert.save_model(copy, folder), origins


def from_onnx(
    path: PathLike | Any,
    *,
    dtype: object = None,
    keep_fp32: str | Iterable[str] | None = None,
    accumulate: object = None,
    outputs: str | Iterable[str] | None = None,
) -> OnnxGraph:
    """The graph of an ONNX model, for `open_engine` and `build_engine`.

    `path` is a file, of which no weights are read here, or a `ModelProto` or torch's `ONNXProgram`, which is copied.
    The model and all its external data enter the identity by content, whatever `graph_version` is given.

    `dtype` is "float16" or "bfloat16" to compute in; inputs and outputs keep their types. `keep_fp32` exempts
    operator types, and nodes by pattern; "auto" finds them if the check fails. `accumulate="float32"` sums matrix
    products in fp32. `outputs` names the tensors to cut the graph at.

    A miss needs the `onnx` extra: it repairs what TensorRT would get wrong, and stores the model's own answers to check
    the engine against, unless the open has `verify=False`.

    Raises MissingFileError, or OnnxError for a file that is no whole model or whose external data is outside its
    folder. A node that TensorRT cannot import, a random draw, or float64 work with no `dtype` raises BuildError when
    the engine is built.
    """
    rewrites = Rewrites.parse(dtype, keep_fp32, accumulate, outputs)
    if type(path).__name__ in ("ModelProto", "ONNXProgram"):
        folder = ScratchFolder()
        copy, origins = _save_copy(path, folder.path)
        return OnnxGraph(model_files(copy), rewrites, origins, folder)
    if hasattr(path, "named_modules"):
        raise ArgumentError(
            "from_onnx takes an ONNX model; for a PyTorch module, call from_torch(module, example)"
        )
    if not isinstance(path, str | bytes | os.PathLike):
        raise ArgumentError(f"path is a {type(path).__name__}; give {_TAKES}")
    (name,) = path_list(os.fsdecode(path), "path")
    if not name or "\0" in name:
        raise ArgumentError(f"path is {reprlib.repr(path)}; give {_TAKES}")
    # Links stay as they are: external data is beside the link, as in the Hugging Face cache.
    files = model_files(Path(name).absolute())
    _allow_open_files(len(files))
    return OnnxGraph(files, rewrites)
