"""The ways to run a module that bench_rivals.py compares. Each gives a call that returns the module's first output."""

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from bench_plain import captured
from rival_cases import Made

Call = Callable[[], Any]
OURS, EAGER, FLOOR = "compile_module", "eager", "floor"


@dataclass(frozen=True)
class Setting:
    module: Any
    inputs: Mapping[str, Any]
    """Both are in fp16."""
    source: Made
    """What they were made of, and what `compile_module` is given: the same, or the two in fp32."""
    cache: Path
    """It is empty at a cold start. A warm start finds what the cold one left."""
    torch_tensorrt: Path | None
    other_release: Path | None


@dataclass(frozen=True)
class Started:
    call: Call
    finish: Callable[[], Mapping[str, Call]] = field(default=dict)
    """The work after a cold start's clock has stopped. It returns further calls to time."""


def first_output(result: Any) -> Any:
    return result if torch.is_tensor(result) else result[0]


def _hand_captured(engine: Any, inputs: Mapping[str, Any]) -> Call:
    """The replay of the engine's plan as a CUDA graph, on buffers that never change.

    It goes through the driver, since torch's `replay` adds tens of microseconds.
    """
    outputs, execution = engine(inputs), engine.create_execution()
    addresses = {name: tensor.data_ptr() for name, tensor in {**inputs, **outputs}.items()}
    stream = torch.cuda.Stream().cuda_stream
    torch.cuda.synchronize()
    replay = captured(lambda: execution.enqueue(addresses, stream), stream, replay_stream=0)
    largest = max(outputs.values(), key=torch.numel)

    def call(alive: object = (execution, outputs)) -> Any:
        replay()
        return largest

    return call


def _compile_module(setting: Setting, **options: Any) -> Started:
    from tensoracle.runtime import compile_module

    module, inputs = setting.source
    dtype = None if module is setting.module else "float16"
    fast = compile_module(module, dict(inputs), dtype=dtype, cache_dir=setting.cache, **options)

    def others() -> Mapping[str, Call]:
        return {
            EAGER: lambda: first_output(setting.module(**setting.inputs)),
            FLOOR: _hand_captured(fast.engine, inputs),
        }

    return Started(lambda: first_output(fast(**inputs)), dict if options else others)


def _other_release(setting: Setting) -> Started:
    if setting.other_release is None:
        raise SystemExit("the contender other-release needs --other-release")
    sys.path.insert(0, str(setting.other_release))
    return Started(_compile_module(setting).call)


def _bucketed(setting: Setting) -> Started:
    """The case's shape is one of several buckets, in a graph that was exported with those axes varying."""
    from tensoracle.runtime import Buckets

    shape = next(iter(setting.inputs.values())).shape
    dims = {"batch": Buckets(*sorted({1, 8, shape[0]}))}
    if "input_ids" in setting.inputs:
        dims["length"] = Buckets(shape[1] // 4, shape[1])
    return _compile_module(setting, axes={"*": list(dims)}, dims=dims)


def _backend(setting: Setting, **options: Any) -> Started:
    fast = torch.compile(
        setting.module, backend="tensoracle", options={"cache_dir": setting.cache, "strict": True, **options}
    )
    return Started(lambda: first_output(fast(**setting.inputs)))


def keep_inductor_in(cache: Path) -> None:
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[name] = str(cache / name)


def _torch_compile(setting: Setting) -> Started:
    keep_inductor_in(setting.cache)
    fast, inputs = torch.compile(setting.module, mode="reduce-overhead"), setting.inputs
    return Started(lambda: first_output(fast(**inputs)))


class _Positional(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any, names: list[str]) -> None:
        super().__init__()
        self.module, self.names = module, names

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        result = self.module(**dict(zip(self.names, tensors, strict=True)))
        return (result,) if torch.is_tensor(result) else tuple(result.values())


def _torch_tensorrt(setting: Setting) -> Started:
    """Its warm start loads the program that the cold one saved."""
    if setting.torch_tensorrt:
        sys.path.insert(0, str(setting.torch_tensorrt))
    # Beside TensorRT-RTX, its search for this module fails.
    sys.modules["tensorrt.plugin"] = None  # type: ignore[assignment]
    library = importlib.import_module("torch_tensorrt")
    tensors, saved = tuple(setting.inputs.values()), setting.cache / "program.pt2"
    if saved.exists():
        fast = torch.export.load(saved).module()
        library.runtime.set_cudagraphs_mode(True)
        return Started(lambda: fast(*tensors)[0])
    program = torch.export.export(_Positional(setting.module, list(setting.inputs)), tensors, strict=False)
    timings = str(setting.cache / "timings")
    compiled = library.dynamo.compile(
        program, arg_inputs=tensors, min_block_size=1, timing_cache_path=timings
    )
    fast = library.runtime.enable_cudagraphs(compiled).__enter__()

    def save() -> Mapping[str, Call]:
        library.save(compiled, str(saved), arg_inputs=tensors, retrace=False)
        return {}

    return Started(lambda: fast(*tensors)[0], save)


CONTENDERS: dict[str, Callable[[Setting], Started]] = {
    OURS: _compile_module,
    "tuned": lambda setting: _compile_module(setting, tune=True),
    "one-plan": lambda setting: _compile_module(setting, tune="one_plan"),
    "other-release": _other_release,
    "bucketed": _bucketed,
    "backend-frozen": lambda setting: _backend(setting, frozen=True),
    "backend-live": _backend,
    "torch.compile": _torch_compile,
    "Torch-TensorRT": _torch_tensorrt,
}
