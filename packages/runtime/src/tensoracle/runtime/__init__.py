"""Build, save, reopen and run TensorRT engines. TensorRT itself is imported at first use."""

import importlib
from typing import TYPE_CHECKING

from tensoracle.runtime.backend.constants import as_weights, constant, tensorrt_dtype
from tensoracle.runtime.backend.library import Backend, active_backend, trt
from tensoracle.runtime.backend.plugins import PluginCreator, PluginLibrary, check_plugin, register_plugins
from tensoracle.runtime.declaring.options import Buckets, EngineOptions, Range, Sample, TensorSpec
from tensoracle.runtime.opening.engines import build_engine, open_engine
from tensoracle.runtime.opening.saved import load_engine, load_plan
from tensoracle.runtime.running.engine import ActivationMemory, Engine
from tensoracle.runtime.running.entry import Entry, Timings
from tensoracle.runtime.running.execution import Execution, ExecutionStatistics

# What only some programs need is imported when it is asked for.
if TYPE_CHECKING:
    from tensoracle.runtime.backend.programs.add_operator import add_operator
    from tensoracle.runtime.debugging.diagnosis import Diagnosis
    from tensoracle.runtime.debugging.entry_point import debug
    from tensoracle.runtime.debugging.findings import Cure, Fault, Reading
    from tensoracle.runtime.generation.generator import Generator
    from tensoracle.runtime.generation.loading import load_generator
    from tensoracle.runtime.generation.request import GenerateOptions
    from tensoracle.runtime.graphs.onnx.files import OnnxError
    from tensoracle.runtime.graphs.onnx.model import OnnxGraph, from_onnx
    from tensoracle.runtime.graphs.torch.graph import TorchGraph, from_torch
    from tensoracle.runtime.profiling.layers import LayerProfile, LayerTime
    from tensoracle.runtime.pytorch.compiled_module import CompiledModule as CompiledModule
    from tensoracle.runtime.pytorch.compiling import compile_module
    from tensoracle.runtime.pytorch.generation.building import build_generator
    from tensoracle.runtime.pytorch.pipeline.compiled_pipeline import CompiledPipeline as CompiledPipeline
    from tensoracle.runtime.pytorch.pipeline.entry_point import compile_pipeline
    from tensoracle.runtime.pytorch.pipeline.report import ModuleReport
    from tensoracle.runtime.serving.batcher import Batcher
    from tensoracle.runtime.serving.errors import QueueFullError, RequestTimeoutError
    from tensoracle.runtime.serving.scheduler import BatcherStatistics
else:

    def __getattr__(name: str) -> object:
        for module, names in _LATE.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_LATE = {
    "backend.programs.add_operator": ("add_operator",),
    "debugging.diagnosis": ("Diagnosis",),
    "debugging.findings": ("Cure", "Fault", "Reading"),
    "debugging.entry_point": ("debug",),
    "generation.generator": ("Generator",),
    "generation.loading": ("load_generator",),
    "generation.request": ("GenerateOptions",),
    "pytorch.generation.building": ("build_generator",),
    "graphs.onnx.files": ("OnnxError",),
    "graphs.onnx.model": ("OnnxGraph", "from_onnx"),
    "graphs.torch.graph": ("TorchGraph", "from_torch"),
    "pytorch.compiled_module": ("CompiledModule",),
    "pytorch.compiling": ("compile_module",),
    "pytorch.pipeline.compiled_pipeline": ("CompiledPipeline",),
    "pytorch.pipeline.entry_point": ("compile_pipeline",),
    "pytorch.pipeline.report": ("ModuleReport",),
    "profiling.layers": ("LayerProfile", "LayerTime"),
    "serving.batcher": ("Batcher",),
    "serving.errors": ("QueueFullError", "RequestTimeoutError"),
    "serving.scheduler": ("BatcherStatistics",),
}

# Without the classes that need torch, so that `import *` does not.
__all__ = [
    "ActivationMemory",
    "Backend",
    "Batcher",
    "BatcherStatistics",
    "Buckets",
    "Cure",
    "Diagnosis",
    "Engine",
    "EngineOptions",
    "Entry",
    "Execution",
    "ExecutionStatistics",
    "Fault",
    "GenerateOptions",
    "Generator",
    "LayerProfile",
    "LayerTime",
    "ModuleReport",
    "OnnxError",
    "OnnxGraph",
    "PluginCreator",
    "PluginLibrary",
    "QueueFullError",
    "Range",
    "Reading",
    "RequestTimeoutError",
    "Sample",
    "TensorSpec",
    "Timings",
    "TorchGraph",
    "active_backend",
    "add_operator",
    "as_weights",
    "build_engine",
    "build_generator",
    "check_plugin",
    "compile_module",
    "compile_pipeline",
    "constant",
    "debug",
    "from_onnx",
    "from_torch",
    "load_engine",
    "load_generator",
    "load_plan",
    "open_engine",
    "register_plugins",
    "tensorrt_dtype",
    "trt",
]
