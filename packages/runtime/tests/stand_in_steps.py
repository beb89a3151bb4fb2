"""A generator with no GPU. Its memory is the host's, its sampler is sampler.cu compiled for one CPU thread, and its
engines are the step in PyTorch, or the exported step in onnxruntime. Everything between those is the real code.
"""

import contextlib
import ctypes
import json
import subprocess
from types import SimpleNamespace

import numpy as np

from tensoracle.runtime.generation import loading, sampler, steps

ONE_THREAD = """
#include <cmath>
#include <cstring>
#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
struct Index { unsigned x; } threadIdx{0}, blockDim{1}, blockIdx;
constexpr int warpSize = 1;
void __syncthreads() {}
template <class T> T __shfl_xor_sync(unsigned, T value, int) { return value; }
void atomicAdd(unsigned* sum, unsigned value) { *sum += value; }
unsigned __float_as_uint(float value) { unsigned bits; std::memcpy(&bits, &value, 4); return bits; }
extern "C" void set_block(unsigned block) { blockIdx.x = block; }
"""


class HostKernel:
    def __init__(self, folder):
        library = folder / "sampler.so"
        command = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=ONE_THREAD + sampler.SOURCE.read_text(), text=True, check=True)
        self._library = ctypes.CDLL(str(library))

    def launch(self, *arguments, grid, **ignored):
        for block in range(grid):
            self._library.set_block(block)
            self._library.choose_tokens(*map(ctypes.c_void_p, arguments[:-2]), *arguments[-2:])


def bytes_at(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


class HostQueue:
    """Work is done at once. A graph is a function."""

    stream = 0

    def __init__(self, device):
        self.device, self._memory = device, []

    def scope(self):
        return contextlib.nullcontext()

    def allocate(self, size):
        # As NaN, or as ids that do not exist.
        self._memory.append(np.full(size, 255, np.uint8))
        return self._memory[-1].ctypes.data

    def allocate_on_host(self, shape):
        return np.full(shape, -7, np.int32)

    def upload(self, address, array):
        bytes_at(address, array.nbytes)[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def download(self, address, shape, dtype):
        return (
            bytes_at(address, int(np.prod(shape)) * np.dtype(dtype).itemsize)
            .view(dtype)
            .reshape(shape)
            .copy()
        )

    def zero(self, address, size, repeats, stride):
        for index in range(repeats):
            bytes_at(address + index * stride, size)[:] = 0

    def capture(self, issue):
        return lambda: issue(0)

    def adopt(self, graph):
        return graph

    def chain(self, *graphs):
        return graphs

    def launch(self, graphs):
        for graph in graphs:
            graph()

    def nothing(self, *arguments):
        pass

    wait = close = switch_to = create_event = record = wait_for = nothing


class HostEngine(contextlib.AbstractContextManager):
    """`compute` maps the inputs' arrays to the outputs'. It is its own execution."""

    device = 0

    def __init__(self, entry, inputs, outputs, compute):
        self.entry, self._ports, self.outputs, self._compute = entry, inputs, outputs, compute
        self.inputs = {
            name: SimpleNamespace(shape=[size if isinstance(size, int) else -1 for size in axes])
            for name, (_, axes) in inputs.items()
        }
        self._native, self.is_closed, self.activation_bytes = self, False, 0

    def create_execution(self, **options):
        return self

    def set_input_shapes(self, shapes):
        self._shapes = shapes

    def capture(self, addresses):
        shapes = {name: self._shapes.get(name, spec.shape) for name, spec in self.inputs.items()}

        def run():
            sizes = {
                name: int(np.prod(shapes[name])) * dtype.itemsize for name, (dtype, _) in self._ports.items()
            }
            arrays = {
                name: bytes_at(addresses[name], size).view(self._ports[name][0]).reshape(shapes[name])
                for name, size in sizes.items()
            }
            for name, array in self._compute(arrays).items():
                HostQueue.upload(None, addresses[name], array)

        return run

    def enqueue(self, addresses, stream):
        self.capture(addresses)()

    def _open(self):
        return self

    def recall(self, claim):
        return json.dumps({"failure": self.entry.verdict})

    def remember(self, claim, failure):
        self.entry.verdict = failure

    def close(self):
        self.is_closed = True

    def __exit__(self, *exception):
        self.close()

    record_example = save_kernels = HostQueue.nothing


def _in_torch(graph):
    import torch

    from tensoracle.runtime.arrays.torch_tensors import to_array
    from tensoracle.runtime.pytorch.generation import calling, rehearsal, step

    subject = graph._subject
    if graph.part == "steps":
        last = subject.answers[-1]
        replica = rehearsal.faithful_step_model(subject.model, subject.layout, last.script, last.logits)
        run, outputs = step.run_step, ["logits"]
    else:
        replica, run, outputs = calling.replicate_model(subject.model), step.run_source, graph.outputs()

    def compute(arrays):
        # The rows that fill a bucket may hold anything.
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if "positions" in tensors:
            tensors["positions"] = tensors["positions"].clamp(0, subject.layout.sizes.capacity - 1)
        with torch.no_grad():
            results = run(replica, subject.layout, tensors)
        return {name: to_array(results[name]) for name in outputs}

    return outputs, compute


def _in_onnxruntime(graph):
    import onnx_ir as ir
    import onnxruntime

    from tensoracle.convert.onnx.graph.editing import Editor

    model = graph.export()[0]
    # As ONNX defines the operator: TensorRT takes it in any operator set, and with 32-bit indices.
    for node in list(model.graph) if graph.part == "steps" else ():
        if node.op_type == "TensorScatter":
            node.replace_input_with(2, Editor(model).cast(node, node.inputs[2], ir.DataType.INT64))
            model.opset_imports[""] = 24
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    outputs, taken = ([one.name for one in own] for own in (session.get_outputs(), session.get_inputs()))
    return outputs, lambda arrays: dict(
        zip(outputs, session.run(None, {name: arrays[name] for name in taken}), strict=True)
    )


def install(monkeypatch, kernel, *, exported=False):
    """With `exported`, the engines run the graphs that TensorRT would be given."""
    import torch

    from tensoracle.runtime.pytorch.generation import buffers, building

    def resolve(graph, options, remote, *, will_load):
        outputs, compute = (_in_onnxruntime if exported else _in_torch)(graph)
        ports = {name: (np.dtype(str(dtype)[6:]), axes) for name, (dtype, axes) in graph._ports.items()}
        facts = json.dumps({"identity": {"name": options["name"]}, "build": {"notes": graph.notes()}})
        entry = SimpleNamespace(describe=lambda: facts, name=options["name"], key="0" * 64, verdict=None)
        entry.load = lambda: HostEngine(entry, ports, outputs, compute)
        return entry

    monkeypatch.setattr(building, "entries", SimpleNamespace(resolve=resolve))
    monkeypatch.setattr(building, "describe_entry", lambda entry: entry)
    monkeypatch.setattr(building, "loading", SimpleNamespace(start_cuda=lambda device: 0))
    monkeypatch.setattr(loading, "loading", SimpleNamespace(load=lambda entry, *rest: entry.load()))
    monkeypatch.setattr(loading, "open_sampler", lambda files: kernel)
    monkeypatch.setattr(loading, "describe_gpu", lambda device: {"kind": {"name": "the stand-in"}})
    monkeypatch.setattr(sampler, "compile_sampler", dict)
    monkeypatch.setattr(steps, "Queue", HostQueue)
    monkeypatch.setattr(steps, "ActivationMemory", lambda *engines: SimpleNamespace(size=0))
    monkeypatch.setattr(
        buffers, "bytes_at", lambda address, size, _: torch.from_numpy(bytes_at(address, size))
    )
    monkeypatch.setattr(buffers, "current_stream", lambda device: 0)
