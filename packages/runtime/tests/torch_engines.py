"""compile_module with no GPU: TensorRT builds each engine, and onnxruntime stands in for it with the same graph."""

import shutil
import types

import pytest
from torch_models import library, torch

from tensoracle.core import ArgumentError
from tensoracle.runtime.backend.live_inputs import LIVE_PREFIX
from tensoracle.runtime.graphs.onnx import forms
from tensoracle.runtime.graphs.torch import bound_weights
from tensoracle.runtime.graphs.torch.exporting import ModuleExporter
from tensoracle.runtime.pytorch import module_engine, timing, trials
from tensoracle.runtime.pytorch.dynamo import backend
from tensoracle.runtime.pytorch.pipeline import compiled_pipeline
from tensoracle.runtime.resolving import loading
from tensoracle.runtime.running.entry import describe_entry

nn = torch.nn


class Does(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture
def onnxruntime_for_a_gpu(monkeypatch, tmp_path):
    parse = forms.parse_model

    def keep(network, path, source):
        shutil.rmtree(tmp_path / "parsed", ignore_errors=True)
        shutil.copytree(path.parent, tmp_path / "parsed")
        return parse(network, path, source)

    class Engine:
        _plan = _activations = None
        activation_bytes = 0

        def __init__(self, native, device, io, graph, early=None):
            self.entry, self.device, self._native = describe_entry(native), device, self
            if not (folder := tmp_path / self.entry.key).exists():
                shutil.copytree(tmp_path / "parsed", folder)
            self.session = library("onnxruntime").InferenceSession(folder / "model.onnx")
            live = graph.live_inputs(device)
            self._live = {LIVE_PREFIX + name: tensor for name, tensor in live.owners.items()} if live else {}
            graph.live_source(native)

        def _execution_for_thread(self):
            return self

        def _pad_calls(self, pad):
            raise ArgumentError("the stand-in does not pad")

        def close(self):
            self.session = None

        def try_module(self, *arguments):
            return None

        def run_module(self, inputs, inference_mode, meanwhile):
            given = inputs | self._live
            feeds = {one.name: given[one.name].numpy(force=True) for one in self.session.get_inputs()}
            outputs = {
                output.name: torch.from_numpy(result)
                for output, result in zip(
                    self.session.get_outputs(), self.session.run(None, feeds), strict=True
                )
            }
            if meanwhile is not None:
                meanwhile()
            return outputs

    monkeypatch.setattr(forms, "parse_model", keep)
    monkeypatch.setattr(loading, "load", Engine)
    monkeypatch.setattr(bound_weights, "engine_device", lambda index: torch.device("cpu"))
    monkeypatch.setattr(module_engine, "ActivationMemory", lambda engine: object())
    for user in (compiled_pipeline, backend):
        monkeypatch.setattr(user, "describe_gpu", lambda device: {"kind": {"name": "onnxruntime"}})


@pytest.fixture
def timings(monkeypatch):
    """Tiny models gain nothing, so this says that PyTorch takes `in_pytorch` seconds and an engine gains `gain`."""
    seconds_of = timing.seconds_of
    said = types.SimpleNamespace(in_pytorch=1.0, gain=lambda calls: 2.0, count=0)

    def measure(prepare, device, **counts):
        said.count += 1
        seconds_of(prepare, device, warm_ups=0, most=1)
        return said.in_pytorch

    def time_engines(calls, *others, real=trials.time_engines):
        real(calls, *others)
        return said.gain(calls)

    monkeypatch.setattr(timing, "seconds_of", measure)
    monkeypatch.setattr(trials, "time_engines", time_engines)
    return said


@pytest.fixture
def exports(monkeypatch):
    """The class of each module that is exported."""
    names, export = [], ModuleExporter.export

    def note(self, *arguments):
        names.append(type(self.module).__name__)
        return export(self, *arguments)

    monkeypatch.setattr(ModuleExporter, "export", note)
    return names


def close(found, expected, tolerance=2e-3):
    return found.shape == expected.shape and (found - expected).norm() <= tolerance * expected.norm()


@pytest.fixture(params=["onnxruntime", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the stand-in, and again on a GPU. It is the device for modules and tensors."""
    if request.param == "onnxruntime":
        request.getfixturevalue("onnxruntime_for_a_gpu")
    return "cuda" if request.param == "gpu" else "cpu"
