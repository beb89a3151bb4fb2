"""A stand-in for TensorRT-RTX's bindings, on the core's test driver. Whatever the plan, it computes y = 2x + 1.

It lets tests drive the execution core from Python with no GPU. It is never in one process with NVIDIA's libraries.
"""

import ctypes
import enum
import json
import os
import sys
import types
import weakref

from small_graphs import ROWS, WIDTH

from tensoracle.runtime.backend import library
from tensoracle.runtime.backend.log import make_logger

Word = enum.Enum(
    "Word", "INPUT OUTPUT DEVICE LINEAR DETAILED LAYER_NAMES_ONLY JSON USER_MANAGED LAZY EAGER NONE"
)
TensorFormat = ExecutionContextAllocationStrategy = DynamicShapesKernelSpecializationStrategy = Word
ProfilingVerbosity = LayerInformationFormat = Word
_VERBOSE = 4
# Weak references with no callback, since Python swallows a signal's exception in one.
contexts = []


class ILogger:
    pass


class IProfiler:
    pass


class Cache:
    def __init__(self):
        self.kernels = set()

    def serialize(self):
        return b" ".join(sorted(self.kernels))

    def deserialize(self, saved):
        self.kernels.update(saved.split())
        return True


class Config:
    create_runtime_cache = Cache

    def set_execution_context_allocation_strategy(self, strategy):
        pass

    def set_runtime_cache(self, cache):
        self.cache = weakref.proxy(cache)


class Context:
    nvtx_verbosity, profiler = Word.DETAILED, None

    def __init__(self, engine, config):
        self.engine, self.cache, self.addresses = weakref.proxy(engine), config.cache, {}
        self.cache.kernels.add(b"generic")
        contexts.append(weakref.ref(self))

    def set_device_memory(self, address, size):
        self.activations = address

    def set_input_shape(self, name, shape):
        self.shape = shape
        return True

    def infer_shapes(self):
        return []

    def get_tensor_shape(self, name):
        return self.shape

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def is_stream_capturable(self, stream):
        return True

    def execute_async_v3(self, stream):
        alive = [context for context in contexts[-50:] if context() is not None]
        self.engine.logger.log(_VERBOSE, "enqueuing")
        self.cache.kernels.add(b"%d" % self.shape[0])
        count = self.shape[0] * WIDTH
        failed = _affine(stream, self.addresses["x"], self.activations, count, 2, 0)
        failed |= _affine(stream, self.activations, self.addresses["y"], count, 1, 1)
        if "ONE_ENGINE" in os.environ and any(context() is None for context in alive):
            print("a context was destroyed during another's enqueue", file=sys.stderr)
            os._exit(3)
        for name, milliseconds in (
            (("scale_myl0_0", 0.003), ("__myl_Add_myl0_1", 0.001)) if self.profiler else ()
        ):
            self.profiler.report_layer_time(name, milliseconds)
        return not failed


class Engine:
    num_io_tensors, num_optimization_profiles, device_memory_size_v2 = 2, 1, ROWS.max[0] * WIDTH * 4
    create_runtime_config = Config

    def __init__(self, logger):
        self.logger = logger
        self.get_tensor_name = "xy".__getitem__
        self.get_tensor_mode = {"x": Word.INPUT, "y": Word.OUTPUT}.get
        self.get_tensor_dtype = lambda name: "float32"
        self.get_tensor_shape = lambda name: (-1, WIDTH)
        self.get_tensor_location = lambda name: Word.DEVICE
        self.get_tensor_format = lambda name, profile: Word.LINEAR
        self.is_shape_inference_io = lambda name: False
        self.get_aliased_input_tensor = lambda name: None
        self.get_tensor_profile_shape = lambda name, profile: (ROWS.min, ROWS.opt, ROWS.max)

    def create_engine_inspector(self):
        tensors = [{"Name": "x", "Dimensions": [-1, WIDTH], "Datatype": "Float"}]
        layers = [
            {"Name": "scale_myl0_0", "LayerType": "gemm", "Inputs": tensors, "Metadata": "[Layer: scale]"},
            {
                "Name": "__myl_Add_myl0_1",
                "LayerType": "kgen",
                "Outputs": tensors,
                "Metadata": "[Layer: shift]",
            },
        ]
        return types.SimpleNamespace(get_engine_information=lambda form: json.dumps({"Layers": layers}))

    def create_execution_context(self, config):
        return Context(self, config)


class Runtime:
    def __init__(self, logger):
        self.logger = logger

    def deserialize_cuda_engine(self, plan):
        return Engine(self.logger)


class DataType:
    pass


class INetworkDefinition:
    pass


def install(driver, version):
    """Makes this module the process's backend, and the library at `driver` its CUDA driver."""
    global _affine
    _affine = ctypes.CDLL(driver).test_driver_affine
    _affine.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_uint64, ctypes.c_float, ctypes.c_float]
    module = sys.modules[__name__]
    library._active = library.Backend("tensorrt_rtx", version, module, make_logger(module))
