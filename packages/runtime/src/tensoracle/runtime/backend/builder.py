"""Runs a graph function and TensorRT's builder for one request."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from tensoracle.core import ArgumentError, BuildError, Weights, _native
from tensoracle.core.scratch import remove_abandoned_scratch
from tensoracle.runtime.backend.constants import held_arrays
from tensoracle.runtime.backend.layer_timer import keep_layer_details
from tensoracle.runtime.backend.library import Backend
from tensoracle.runtime.backend.log import Errors
from tensoracle.runtime.backend.network_record import record_network
from tensoracle.runtime.backend.onnx_parser import libraries_of_parsed_plugins
from tensoracle.runtime.backend.output_views import viewed_outputs, with_viewed_outputs_copied
from tensoracle.runtime.backend.programs.calls import allow_operators, required_calls
from tensoracle.runtime.backend.progress import BuildProgress
from tensoracle.runtime.backend.refit import refit_from_donor
from tensoracle.runtime.backend.refit_plan import Layers
from tensoracle.runtime.backend.retaining_network import RetainingNetwork
from tensoracle.runtime.backend.split_products import ProductSplitter
from tensoracle.runtime.backend.standard_plugins import register_standard_plugins
from tensoracle.runtime.backend.timed_build import TimedBuild
from tensoracle.runtime.declaring.kernels import Kernels

Profiles = Sequence[Mapping[str, Any]]
# Each of a program's plans has all of the network's inputs.
_UNUSED_INPUTS = ("Unused Input: ", "[RemoveDeadLayers] Input Tensor ")


class Buildable(Protocol):
    """The part of a Graph that a build needs."""

    may_round_attention: bool

    def define(self, network: Any, weights: Weights) -> Mapping[str, object]: ...

    def add_checks(self, request: _native.Request, types: Mapping[str, str]) -> None: ...

    def notes(self) -> Mapping[str, object]: ...


def _add_profiles(builder: Any, config: Any, network: Any, profiles: Profiles) -> None:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    ranged = [tensor for tensor in inputs if tensor.is_shape_tensor or -1 in tuple(tensor.shape)]
    for ranges in profiles if ranged else []:
        profile = builder.create_optimization_profile()
        for tensor in ranged:
            declare = profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape
            declare(tensor.name, *(ranges[tensor.name][bound] for bound in ("min", "opt", "max")))
        config.add_optimization_profile(profile)


def _name_every_axis(network: Any) -> None:
    """TensorRT-RTX fails where a named axis must equal one with no name, unless either may be 1."""
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    axes = [(tensor, axis) for tensor in inputs for axis, size in enumerate(tensor.shape) if size < 0]
    unnamed = [(tensor, axis) for tensor, axis in axes if not tensor.get_dimension_name(axis)]
    for tensor, axis in unnamed if len(unnamed) < len(axes) else ():
        tensor.set_dimension_name(axis, f"axis {axis} of {tensor.name}")


def _set_capabilities(trt: Any, config: Any, capabilities: list[int]) -> None:
    known = sorted(int(name[2:]) for name in trt.ComputeCapability.__members__ if name.startswith("SM"))
    config.num_compute_capabilities = len(capabilities)
    for index, capability in enumerate(capabilities):
        if capability not in known:
            raise ArgumentError(
                f"TensorRT-RTX cannot build for compute capability {capability}; it knows {known}"
            )
        config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{capability}"), index)


def _require_sound_refit(backend: Mapping[str, str]) -> None:
    if backend["name"] == "tensorrt" and backend["version"].startswith("11.3."):
        raise BuildError(
            f"TensorRT {backend['version']} can drop a layer's bias from a refittable engine, even one that is never "
            "refitted, as its manual warns. Leave out refittable=True, or use another release of TensorRT.",
            kind="refit",
        )


def _has_selecting_layer(trt: Any, network: Any) -> bool:
    kinds = {trt.ILayer.type.fget(network.get_layer(index)).name for index in range(network.num_layers)}
    return not kinds.isdisjoint(("NON_ZERO", "NMS"))


def _configure(trt: Any, builder: Any, network: Any, identity: dict[str, Any], profiles: Profiles) -> Any:
    """Reads only the identity and what follows from it, so no setting can shape the plan without being in its key."""
    settings = identity["settings"]
    config = builder.create_builder_config()
    config.builder_optimization_level = settings["optimization_level"]
    (config.set_flag if settings["tf32"] else config.clear_flag)(trt.BuilderFlag.TF32)
    if "workspace_limit" in settings:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings["workspace_limit"])
    if settings.get("refittable"):
        _require_sound_refit(identity["backend"])
        config.set_flag(trt.BuilderFlag.REFIT)
    if settings.get("version_compatible"):
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        config.plugins_to_serialize = libraries_of_parsed_plugins(network)
    if settings.get("exclude_lean_runtime"):
        config.set_flag(trt.BuilderFlag.EXCLUDE_LEAN_RUNTIME)
    if level := settings.get("hardware_compatibility"):
        config.hardware_compatibility_level = getattr(trt.HardwareCompatibilityLevel, level.upper())
    if isinstance(capabilities := identity["target"].get("compute_capabilities"), list):
        _set_capabilities(trt, config, capabilities)
    _name_every_axis(network)
    _add_profiles(builder, config, network, profiles)
    return config


def _run(graph: Buildable, network: Any, weights: Weights, errors: Errors) -> Mapping[str, object]:
    try:
        known = graph.define(network, weights)
    except Exception as error:
        # A layer that TensorRT refuses comes back as None, which fails a line later for no visible reason.
        for message in errors.messages:
            error.add_note(f"TensorRT: {message}")
        raise
    if errors.messages:
        raise BuildError(errors.explain("TensorRT refused part of the network"))
    return known


class Build:
    """A request's build callback. It runs the graph function once, and keeps the network until `release`."""

    def __init__(
        self,
        backend: Backend,
        graph: Buildable,
        request: _native.Request,
        kernels: Kernels,
        *,
        is_versioned: bool,
        keeps: bool = False,
    ) -> None:
        self._backend, self._graph, self._request, self._keeps = backend, graph, request, keeps
        self._kernels, self._is_versioned = kernels, is_versioned
        self._builder: Any = None
        self._network: RetainingNetwork | None = None
        self._record: dict[str, Any] = {}

    def __call__(self, weights: Weights, define_only: bool) -> None:
        """Delivers the network, if it has not yet, and unless `define_only` the plan."""
        network = self._define(weights) if self._network is None else self._network
        if not define_only:
            remove_abandoned_scratch()
            self._refuse_refittable_program(network)
            types = {tensor["name"]: tensor["dtype"] for tensor in self._record["tensors"]}
            self._graph.add_checks(self._request, types)
            self._request.add_notes(json.dumps(self._graph.notes()))
            identity = json.loads(self._request.describe())["identity"]
            refittable = identity["settings"].get("refittable")
            if required_calls(network).made:
                program: Any = _native.call_backend(lambda: self._build_program(network))
                self._request.set_program(*program)
            elif not (refittable and refit_from_donor(self._backend, self._request, self._record["layers"])):
                self._request.set_plan(_native.call_backend(lambda: self._build(network)))
            if not self._keeps:
                self.release()

    @property
    def layers(self) -> Layers | None:
        """Those of the network, if it has been defined and not released. They point to its constants."""
        return None if self._network is None else self._record["layers"]

    def release(self) -> None:
        if self._network is not None:
            held_arrays(self._network).clear()
        self._builder = self._network = None

    def _define(self, weights: Weights) -> RetainingNetwork:
        trt = self._backend.module
        with Errors() as errors:
            try:
                self._builder = trt.Builder(self._backend.logger)
            except TypeError:
                raise BuildError(errors.explain("TensorRT could not create a builder")) from None
            register_standard_plugins(self._backend)
            flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
            self._network = RetainingNetwork(self._builder.create_network(flags))
            allow_operators(self._network, self._kernels)
            errors.messages.clear()
            known = _run(self._graph, self._network, weights, errors)
        self._record = {**record_network(self._network), **known}
        if (calls := required_calls(self._network)).made:
            self._record["network"]["operators"] = calls.describe()
            self._record["tensors"] = calls.as_given(self._record["tensors"])
        self._note_copied_outputs(self._network)
        self._request.set_network(json.dumps(self._record, check_circular=False))
        return self._network

    def _note_copied_outputs(self, network: RetainingNetwork) -> None:
        """An entry of the same layers that was built without those copies may be wrong, so it must be no hit.

        With a `graph_version` the network is not in the key, and `check_graph` compares the caller's layers alone.
        """
        if self._backend.is_rtx and not self._is_versioned and (viewed := viewed_outputs(network._network)):
            whole, copies = self._record["network"], [f"add_identity({name!r})" for name in sorted(viewed)]
            whole["calls"] = "; ".join([*filter(None, [whole.get("calls")]), *copies])

    def _refuse_refittable_program(self, network: RetainingNetwork) -> None:
        calls = required_calls(network).made
        if calls and json.loads(self._request.describe())["identity"]["settings"].get("refittable"):
            raise BuildError(
                f"this engine cannot be refittable: it launches {calls[0].overload.spec.name!r} between its plans, "
                "and a refit gives new weights to one plan. Leave refittable out; each checkpoint then has an entry "
                "of its own.",
                kind="program",
            )

    def _prepare(self, network: RetainingNetwork) -> Profiles:
        """Makes the last changes to the network, which are not in its record."""
        request = json.loads(self._request.describe())
        if request["split_products"]:
            with Errors():
                ProductSplitter(network).split(allow_attention=self._graph.may_round_attention)
        identity = request["identity"]
        profiles: Profiles = self._record.get("profiles") or [
            identity["inputs"],
            *identity.get("more_profiles", []),
        ]
        return profiles

    def _build(self, network: RetainingNetwork) -> Any:
        plan, log = self._build_plan(network, self._prepare(network))
        self._request.add_notes(json.dumps({"log": log}))
        return plan

    def _build_program(self, network: RetainingNetwork) -> tuple[str, dict[str, Any]]:
        from tensoracle.runtime.backend.programs.assembly import ProgramAssembler

        logs = []

        def build(profiles: Profiles) -> Any:
            plan, log = self._build_plan(network, profiles)
            logs.append(log)
            return plan

        assembler = ProgramAssembler(
            network, required_calls(network), self._record["tensors"], self._prepare(network)
        )
        program = assembler.assemble(build)
        self._request.add_notes(json.dumps({"log": logs}))
        return program, assembler.sections

    def _build_plan(self, retaining: RetainingNetwork, profiles: Profiles) -> tuple[Any, str]:
        """With the totals that the builder logged."""
        identity, network = json.loads(self._request.describe())["identity"], retaining._network
        with Errors(expected=_UNUSED_INPUTS if required_calls(retaining).made else ()) as errors:
            config = _configure(self._backend.module, self._builder, retaining, identity, profiles)
            keep_layer_details(network, config)
            with BuildProgress(identity["name"]) as progress:
                config.progress_monitor = progress.monitor
                if self._backend.is_rtx:
                    with with_viewed_outputs_copied(network):
                        plan = self._builder.build_serialized_network(network, config)
                else:
                    timed = TimedBuild(self._builder, network, config)
                    self._request.build_with_timings(timed)
                    plan = timed.plan
        if plan is None and "CUDA error 222" in "".join(errors.messages):
            errors.messages.append(
                "This build compiles on the GPU, and the driver is older than its CUDA. Update the driver, or "
                "install tensorrt-rtx-cu12 in place of tensorrt-rtx-cu13."
            )
        if plan is None and self._backend.is_rtx and _has_selecting_layer(self._backend.module, network):
            errors.messages.append(
                "TensorRT-RTX builds no NonZero or NMS layer. Give the model as an ONNX file or a PyTorch module, and "
                "tensoracle's own kernels run them."
            )
        if plan is None:
            raise BuildError(
                errors.explain(f"TensorRT could not build {identity['name']!r}"), kind=errors.kind("builder")
            )
        return plan, errors.totals
