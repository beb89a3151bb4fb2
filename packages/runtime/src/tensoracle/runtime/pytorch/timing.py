"""How long one call takes, from its start until the GPU has finished."""

import contextlib
import statistics
import time
from collections.abc import Callable

import torch

from tensoracle.runtime.pytorch.call_forms import Form

_MOST_CALLS, _ENOUGH_SECONDS = 9, 0.25


def autocast_as(form: Form) -> contextlib.AbstractContextManager[object]:
    """The autocast that the call was made under."""
    if form.autocast is None:
        return contextlib.nullcontext()
    on_gpu = any(device.type == "cuda" for _, _, device in form.tensors)
    context: contextlib.AbstractContextManager[object] = torch.autocast(
        "cuda" if on_gpu else "cpu", form.autocast
    )
    return context


def wait_for(device: int) -> None:
    # Not for the whole device, which would spoil another thread's capture.
    if torch.cuda.is_initialized():
        torch.cuda.current_stream(device).synchronize()


def seconds_of(
    prepare: Callable[[], Callable[[], object]], device: int, *, warm_ups: int, most: int = _MOST_CALLS
) -> float:
    """The median time of what `prepare` returns, which is called once."""
    times: list[float] = []
    while len(times) < warm_ups + most and sum(times[warm_ups:]) < _ENOUGH_SECONDS:
        call = prepare()
        wait_for(device)
        start = time.perf_counter()
        call()
        wait_for(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_ups:])
