"""compile_module with no GPU: TensorRT builds each engine, and onnxruntime stands in for it with the same graph."""

import shutil

import pytest
from torch_models import library, torch

from tensoracle.runtime.graphs.onnx import forms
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
        shutil.copytree(path.parent, tmp_path / "parsed", dirs_exist_ok=True)
        return parse(network, path, source)

    class Engine:
        _plan = None

        def __init__(self, native, *_):
            self.entry, self._native = describe_entry(native), self
            self.session = library("onnxruntime").InferenceSession(tmp_path / "parsed/model.onnx")

        def _execution_for_thread(self):
            return self

        def run_module(self, inputs, spares, made_on):
            assert not spares
            results = self.session.run(None, {name: one.numpy(force=True) for name, one in inputs.items()})
            return {
                output.name: torch.from_numpy(result)
                for output, result in zip(self.session.get_outputs(), results, strict=True)
            }

    monkeypatch.setattr(forms, "parse_model", keep)
    monkeypatch.setattr(loading, "load", Engine)


@pytest.fixture(params=["onnxruntime", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the stand-in, and again on a GPU. It is the device for modules and tensors."""
    if request.param == "onnxruntime":
        request.getfixturevalue("onnxruntime_for_a_gpu")
    return "cuda" if request.param == "gpu" else "cpu"
