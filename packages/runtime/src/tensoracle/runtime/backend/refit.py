"""Gives a loaded plan the constants of a network."""

import json
import logging
from collections.abc import Callable
from typing import Any

from tensoracle.core import RefitError, TensoracleError, _native
from tensoracle.runtime.backend.constants import tensorrt_dtype
from tensoracle.runtime.backend.library import Backend
from tensoracle.runtime.backend.loaded_engine import LoadedEngine
from tensoracle.runtime.backend.log import Errors
from tensoracle.runtime.backend.refit_plan import Constants, Layers, plan_refit

_log = logging.getLogger("tensoracle")
_MAX_DONORS = 3


def refit(backend: Backend, loaded: LoadedEngine, wanted: Constants, layers: Layers) -> None:
    """The engine's GPU must be current, and have none of its work. See `plan_refit` for the arguments.

    Raises RefitError. Only after one of the kind "partial" has the engine changed.
    """
    trt, held = backend.module, loaded.build_facts()["constants"]
    owned: list[Any] = []
    with Errors() as errors:
        try:
            owned.append(trt.Refitter(loaded.engine(), backend.logger))
        except TypeError:
            raise RefitError(errors.explain("TensorRT could not create a refitter")) from None
        try:
            offered = {(name, role.name) for name, role in zip(*owned[0].get_all(), strict=True)}
            for (name, role), value in plan_refit(held, wanted, layers, offered).items():
                weights = trt.Weights(tensorrt_dtype(value["dtype"]), value["address"], value["count"])
                if not owned[0].set_weights(name, getattr(trt.WeightsRole, role), weights):
                    raise RefitError(errors.explain(f"TensorRT refused the weights of layer {name!r}"))
            if missing := owned[0].get_missing_weights():
                raise RefitError(
                    f"TensorRT needs the weights {missing[0]!r}, which the network does not show"
                )
            if not owned[0].refit_cuda_engine() or errors.messages:
                raise RefitError(errors.explain("TensorRT could not refit the engine"), kind="partial")
        finally:
            owned.clear()


def _refitted_plan(
    backend: Backend, donor: _native.Entry, wanted: Constants, layers: Layers
) -> Callable[[], Any]:
    def make() -> Any:
        loaded, owned = LoadedEngine(backend, donor), list[Any]()
        try:
            loaded.load(owned)
            refit(backend, loaded, wanted, layers)
            with Errors() as errors:
                if (plan := loaded.engine().serialize()) is None:
                    raise RefitError(errors.explain("TensorRT could not save the refitted engine"))
            return plan
        finally:
            while owned:
                owned.pop()

    return make


def refit_from_donor(backend: Backend, request: _native.Request, layers: Layers) -> bool:
    """Saves the request's entry from the plan of one with the same structure. False if it must be built."""
    found = json.loads(request.find_donors())
    for path in found["donors"][:_MAX_DONORS]:
        try:
            donor = _native.open_entry(json.dumps({"path": path, "will_load": False}))
            plan = _native.call_backend(_refitted_plan(backend, donor, found["constants"], layers))
        except TensoracleError as error:
            _log.info("%r cannot be refitted: %s", path, error)
            continue
        request.set_refitted_plan(donor, plan)
        _log.info("it was refitted from %r", path)
        return True
    return False
