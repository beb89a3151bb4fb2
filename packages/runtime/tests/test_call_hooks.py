import numpy as np
import pytest

from tensoracle.core import ArgumentError
from tensoracle.runtime.running.call_hooks import as_array


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (3, "int32", "int32"),
        (3, "float16", "float16"),
        (0.1, "float32", "float32"),
        (True, "bool", "bool"),
        (np.float32(2), "float16", "float32"),
    ],
)
def test_pythons_scalars_take_the_engines_type_and_numpys_keep_theirs(value, dtype, expected):
    array = as_array(value, dtype, "input 's'", False)
    assert (array.shape, array.dtype.name, array) == ((), expected, np.dtype(expected).type(value))


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (2.5, "int32", "holds 2.5, which int32 cannot"),
        (1 << 40, "int32", "which int32 cannot"),
        (1 << 70, "int64", "which int64 cannot"),
        (1e6, "float16", "which float16 cannot"),
        (2, "bool", "which bool cannot"),
        ([[1], [2, 3]], "int64", "is no array"),
        (["1"], "int64", "which int64 cannot"),
        ("1", "int64", "is a str"),
    ],
)
def test_a_scalar_or_list_that_does_not_fit_is_refused(value, dtype, message):
    with pytest.raises(ArgumentError, match=f"input 's' .*{message}"):
        as_array(value, dtype, "input 's'", True)
