"""The search on modules, with NumPy in fp16 as the engine."""

import numpy as np
import pytest
from onnx_models import tensoracle
from planted_models import numpy_runner, plant_overflow

from tensoracle.runtime import debug, from_torch
from tensoracle.runtime.debugging import entry_point, subjects

torch = pytest.importorskip("torch", reason="torch is not installed")


@pytest.fixture(autouse=True)
def in_numpy(monkeypatch):
    monkeypatch.setattr(entry_point, "require_gpu", lambda device: None)
    monkeypatch.setattr(subjects, "tensorrt_runner", lambda *_: numpy_runner())
    torch.manual_seed(0)


class Loud(torch.nn.Module):
    """Its scores overflow inside the attention, where no tensor shows it."""

    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        query, key, value = (part(x).view(1, 8, 2, 16).transpose(1, 2) for part in self.parts)
        return torch.nn.functional.scaled_dot_product_attention(query * 1000, key * 1000, value)


def test_the_fault_and_the_cure_go_by_modules_paths():
    model = torch.nn.Sequential(
        *(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()) for _ in range(3))
    ).eval()
    example = {"input": torch.randn(2, 8)}
    path = plant_overflow(model, example, 1)
    found = debug(from_torch(model, example["input"], dtype="float16"))
    assert [(fault.kind, fault.module) for fault in found.faults] == [("overflow", path)]
    assert "planted_models.py" in found.faults[0].place
    assert found.cure.keep_fp32 == (path, path.replace(".up", ".down"))


def test_the_cure_of_an_attention_holds_for_a_new_export():
    model, x = torch.nn.Sequential(Loud(), torch.nn.Linear(16, 4)).eval(), torch.randn(1, 8, 32)
    found = debug(from_torch(model, x, dtype="float16"))
    assert (found.faults[0].kind, found.faults[0].module) == ("overflow", "0")
    assert debug(from_torch(model, x, dtype="float16", keep_fp32=found.cure.keep_fp32)).sound


def test_the_command_takes_a_module_and_tells_when_its_export_is_at_fault(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two_faced.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x * (2 if torch.compiler.is_exporting() else 3)\n"
        "net = Net().eval()\n"
    )
    np.save("saved.npy", np.ones(4, np.float32))
    result = tensoracle("debug", "two_faced.py:net", "saved.npy")
    assert (result.status, "The export is at fault, not TensorRT" in result.out) == (1, True), result.err
