"""The repaired graphs in TensorRT itself. The check is off, so that it is the repairs that are tested."""

import subprocess
import sys

import numpy as np
import pytest
from repaired_models import BAD_INDICES, DOUBLES, GOOD_INDICES, GRUS, OPERATORS

from tensoracle.runtime import from_onnx, open_engine

pytestmark = pytest.mark.gpu


def assert_right(case, folder, dtype=None):
    graph = from_onnx(case.write(folder), dtype=dtype)
    with open_engine(graph, name="m", dims=case.dims, verify=False) as engine:
        case.assert_right(folder, engine(case.inputs), 2e-2 if dtype else 5e-3)


@pytest.mark.parametrize("name", OPERATORS)
def test_a_repaired_operator(tmp_path, name):
    assert_right(OPERATORS[name], tmp_path)


@pytest.mark.parametrize("name", BAD_INDICES)
def test_a_bad_index(tmp_path, name):
    assert_right(BAD_INDICES[name], tmp_path)


@pytest.mark.parametrize(
    "name", ["an embedding", "behind a maximum", "behind a pooler", "a causal flag and a mask"]
)
def test_in_16_bits(tmp_path, name):
    assert_right((BAD_INDICES | OPERATORS)[name], tmp_path, "float16")


def test_good_indices_in_a_loop(tmp_path):
    assert_right(GOOD_INDICES["in a loop"], tmp_path)


def test_constant_float64_work(tmp_path):
    assert_right(DOUBLES["constant work"], tmp_path)


@pytest.mark.parametrize("name", GRUS)
def test_a_gru(tmp_path, name):
    """In a process of its own, since the fault that is repaired would end this one."""
    case = GRUS[name]
    np.savez(tmp_path / "inputs.npz", **case.inputs)
    code = (
        "import numpy as np\n"
        "from tensoracle.runtime import from_onnx, open_engine\n"
        f"engine = open_engine(from_onnx({str(case.write(tmp_path))!r}), name='m', dims={case.dims!r}, verify=False)\n"
        f"np.savez({str(tmp_path / 'outputs.npz')!r}, **engine(dict(np.load({str(tmp_path / 'inputs.npz')!r}))))\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
    case.assert_right(tmp_path, dict(np.load(tmp_path / "outputs.npz")), 5e-3)
