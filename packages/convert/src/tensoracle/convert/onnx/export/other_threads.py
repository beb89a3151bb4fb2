"""Keeps an export from changing what other threads compute meanwhile."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.export import _trace


@contextlib.contextmanager
def replaced_on_this_thread(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """For the function `name` of the Python module `owner`."""
    original, thread = getattr(owner, name), threading.get_ident()

    @functools.wraps(original)
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    with mock.patch.object(owner, name, choose):
        yield


@contextlib.contextmanager
def with_backends_left_on() -> Iterator[None]:
    """torch.export would turn cuDNN and oneDNN off in the whole process, which changes other threads' kernels.

    It does that so that a traced convolution does not choose a kernel by its sizes. Here that choice is fixed instead.
    """
    plain = torch._C._ConvBackend.Slow2d
    with (
        replaced_on_this_thread(_trace, "_ignore_backend_decomps", contextlib.nullcontext),
        replaced_on_this_thread(torch._C, "_select_conv_backend", lambda *args, **kwargs: plain),
    ):
        yield


def sample_grid_without_cudnn(
    input: Any,
    grid: Any,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Any:
    """torch.nn.functional.grid_sample. Its cuDNN operator cannot be traced."""
    functional = torch.nn.functional
    sampler = torch.grid_sampler_2d if input.ndim == 4 else torch.grid_sampler_3d
    modes = (
        functional.GRID_SAMPLE_INTERPOLATION_MODES[mode],
        functional.GRID_SAMPLE_PADDING_MODES[padding_mode],
    )
    return sampler(input, grid, *modes, bool(align_corners))
