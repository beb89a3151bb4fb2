"""From each kind of graph, and the caller's inputs, to a subject and its sets of inputs."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tensoracle.core import ArgumentError, SignatureError, Weights
from tensoracle.core.dtypes import numpy_dtype
from tensoracle.core.gpu import DeviceScope
from tensoracle.runtime.arrays.lossless import convert
from tensoracle.runtime.arrays.on_device import to_host
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.backend.network_editing import NetworkEditor
from tensoracle.runtime.backend.plugins import register_plugins
from tensoracle.runtime.backend.programs.calls import allow_operators
from tensoracle.runtime.backend.retaining_network import RetainingNetwork
from tensoracle.runtime.backend.shape_probe import empty_network
from tensoracle.runtime.debugging.function_subject import FunctionSubject
from tensoracle.runtime.debugging.subject import Candidate, Subject
from tensoracle.runtime.debugging.trial_engines import TrialEngines
from tensoracle.runtime.declaring.extras import needs_extra
from tensoracle.runtime.declaring.options import EngineOptions, Profile, Range
from tensoracle.runtime.graphs.function import FunctionGraph
from tensoracle.runtime.graphs.onnx.files import read_model
from tensoracle.runtime.graphs.onnx.forms import (
    AS_WRITTEN,
    DEFAULT_FORM,
    Rewritten,
    parse_tune,
)
from tensoracle.runtime.graphs.onnx.model import OnnxGraph, OpenedOnnx
from tensoracle.runtime.graphs.onnx.model_graph import ModelGraph
from tensoracle.runtime.graphs.onnx.operators import kernels_of
from tensoracle.runtime.graphs.onnx.outline import outline_of
from tensoracle.runtime.graphs.onnx.parsing import Source, parse_model
from tensoracle.runtime.graphs.onnx.targets import Machine, target_of
from tensoracle.runtime.graphs.onnx.verification import Verification
from tensoracle.runtime.graphs.references import Arrays
from tensoracle.runtime.graphs.torch.graph import TorchGraph

if TYPE_CHECKING:
    from tensoracle.convert.onnx import Target


def tensorrt_runner(engines: TrialEngines, profiles: Sequence[Profile]) -> Any:
    """An OnnxSubject's runner."""

    def run(path: Path, cases: Sequence[Arrays]) -> contextlib.AbstractContextManager[Candidate]:
        def define(network: Any, weights: Weights) -> Sequence[Profile]:
            from tensoracle.convert.onnx import load_model

            find, source = kernels_of(network).specs, Source("the model", None, {})
            model = Rewritten(load_model(path, keeps=find), None, source, ())
            if model.needs_program(network):
                model.add_to(network, AS_WRITTEN)
            else:
                parse_model(network, path, source)
            return profiles

        return engines.open(define, cases)

    return run


def _form(tune: object) -> str:
    """With `tune=True` it is the default one, which the others are measured against."""
    return tune if isinstance(tune, str) else DEFAULT_FORM


def _onnx_subject(
    graph: OnnxGraph, profiles: Sequence[Profile], tune: bool | str, engines: TrialEngines, target: "Target"
) -> Subject:
    with needs_extra("onnx", "debugging"):
        from tensoracle.convert.onnx import DebuggedModel, import_onnxruntime, load_model, type_operators
        from tensoracle.runtime.debugging.onnx_subject import OnnxSubject

        import_onnxruntime()
    rewrites = graph.rewrites
    loaded = load_model(graph.path, keeps=engines.kernels.specs)
    type_operators(loaded, engines.kernels.specs, rewrites.dtype)
    model = DebuggedModel(
        loaded,
        rewrites.options(),
        form=_form(tune) if tune or rewrites.asks_for_any else AS_WRITTEN,
        accumulate=rewrites.accumulate,
        target=target,
        origins=graph._origins,
    )
    return OnnxSubject(model, tensorrt_runner(engines, profiles))


def subject_of(opened: ModelGraph, engines: TrialEngines) -> Subject:
    """For an ONNX model or a module."""
    if isinstance(opened, OpenedOnnx):
        return _onnx_subject(opened.graph(), opened.own_profiles, opened.tune, engines, opened.target())
    with needs_extra("torch", "debugging"):
        from tensoracle.convert.onnx import import_onnxruntime
        from tensoracle.runtime.debugging.module_subject import ModuleSubject
        from tensoracle.runtime.graphs.torch.opening import OpenedModule

        import_onnxruntime()
    assert isinstance(opened, OpenedModule)
    return ModuleSubject(opened, tensorrt_runner(engines, opened.profiles), _form(opened.tune))


def _listed(inputs: object) -> list[dict[str, Any]]:
    listed = [] if inputs is None else [inputs] if isinstance(inputs, Mapping) else inputs
    if not isinstance(listed, list | tuple) or not all(isinstance(one, Mapping) for one in listed):
        raise ArgumentError(f"the inputs are a {type(inputs).__name__}; give them by name, as in {{'x': x}}")
    return [{name: to_host(value) for name, value in one.items()} for one in listed]


def _typed(inputs: Mapping[str, Any], types: Mapping[str, Any]) -> Arrays:
    if inputs.keys() != types.keys():
        raise ArgumentError(f"the inputs are {list(inputs)}, but the model's are {list(types)}")
    return {name: convert(np.asarray(inputs[name]), types[name], f"input {name!r}") for name in types}


def _prepare_onnx(
    graph: OnnxGraph, given: Sequence[Mapping[str, Any]], options: EngineOptions, engines: TrialEngines
) -> tuple[Subject, Sequence[Arrays]]:
    outline = read_model(graph.path, outline_of)
    is_declared = not given or options.get("dims") or options.get("inputs")
    try:
        profiles = OpenedOnnx(graph, options).own_profiles if is_declared else []
    except SignatureError as error:
        raise SignatureError(
            f"{error}" if given else f"{error}. Or give the inputs to debug on.", kind=error.kind
        ) from None
    if options.get("weights"):
        raise ArgumentError("weights= is for a graph function; an ONNX model brings its own")
    cases = [_typed(one, {port.name: numpy_dtype(port.dtype) for port in outline.inputs}) for one in given]
    for inputs in cases:
        # It checks the shapes against the model's and the declared ones.
        with _in_debugs_words():
            Verification(inputs, outline, profiles or [{}])
    cases = cases or [Verification(True, outline, profiles).make_up().inputs]
    target = target_of(Machine.at_hand(options, has_live_weights=False), profiles)
    return _onnx_subject(graph, profiles, parse_tune(options.get("tune")), engines, target), cases


@contextlib.contextmanager
def _in_debugs_words() -> Any:
    try:
        yield
    except ArgumentError as error:
        words = str(error).replace("verify[0][", "input [").replace("verify[0] has", "the inputs have")
        raise ArgumentError(words, kind=error.kind) from None


def _prepare_module(
    graph: TorchGraph, given: Sequence[Mapping[str, Any]], options: EngineOptions, engines: TrialEngines
) -> tuple[Subject, Sequence[Arrays]]:
    from tensoracle.runtime.graphs.torch.opening import OpenedModule

    cases = [_typed(one, {name: array.dtype for name, array in graph._example.items()}) for one in given]
    if not options.get("dims") and not options.get("inputs"):
        # With no sizes declared, the engine is for those of the inputs.
        shapes = [
            {name: array.shape for name, array in inputs.items()} for inputs in cases or [graph._example]
        ]
        options = options | {
            "inputs": [{name: Range(one, one, one) for name, one in own.items()} for own in shapes]
        }
    opened = OpenedModule(graph, options)
    for inputs in cases:
        with _in_debugs_words():
            opened.parse_inputs({name: np.zeros(array.shape, np.bool_) for name, array in inputs.items()})
    return subject_of(opened, engines), cases or [opened.example().inputs]


def _prepare_function(
    function: Any, given: Sequence[Mapping[str, Any]], options: EngineOptions, engines: TrialEngines
) -> tuple[Subject, Sequence[Arrays]]:
    graph = FunctionGraph(function, options | {"tolerance": None})
    if not given:
        raise ArgumentError("a graph function has no example; give inputs, as in debug(graph, {'x': x})")
    register_plugins(options.get("plugins") or ())
    weights, device = Weights(options.get("weights") or ()), options.get("device")
    with (
        contextlib.nullcontext() if active_backend().is_rtx else DeviceScope(-1 if device is None else device)
    ):
        _builder, plain = empty_network()
        network = RetainingNetwork(plain)
        allow_operators(network, engines.kernels)
        function(network, weights)
        outline = NetworkEditor(network)
        subject = FunctionSubject(graph, outline, engines)
    types = {name: numpy_dtype(outline.types[name]) for name in outline.inputs}
    return subject, [_typed(one, types) for one in given]


def prepare(
    graph: Any, inputs: object, options: EngineOptions, engines: TrialEngines
) -> tuple[Subject, Sequence[Arrays]]:
    """Raises ArgumentError for inputs that the model does not take."""
    if isinstance(graph, OnnxGraph):
        return _prepare_onnx(graph, _listed(inputs), options | {"tolerance": None}, engines)
    if isinstance(graph, TorchGraph):
        return _prepare_module(graph, _listed(inputs), options, engines)
    return _prepare_function(graph, _listed(inputs), options, engines)
