import io

import numpy as np
import pytest
from safetensors.numpy import load

from tensoracle.core import ArgumentError
from tensoracle.core.safetensors_writer import write_safetensors


def test_the_safetensors_library_reads_arrays_of_any_layout():
    grid = np.arange(6).reshape(2, 3)
    arrays = {
        "odd": np.array([True, False, True]),
        "transposed": grid.astype("f4").T,
        "big-endian": grid.astype(">i8"),
        "scalar é": np.array(2.5, "f2"),
        "empty": np.zeros((0, 4), "i4"),
    }
    file = io.BytesIO()
    write_safetensors(file, arrays)
    found = load(file.getvalue())
    assert {name: (a.dtype.name, a.shape, a.tolist()) for name, a in found.items()} == {
        name: (a.dtype.name, a.shape, a.tolist()) for name, a in arrays.items()
    }


@pytest.mark.parametrize("arrays", [{"__metadata__": np.ones(1)}, {"text": np.array(["a"])}])
def test_what_the_format_lacks_is_refused(arrays):
    with pytest.raises(ArgumentError, match=next(iter(arrays))):
        write_safetensors(io.BytesIO(), arrays)
