"""A call that TensorRT fails says why."""

from unittest import mock

import pytest

from tensoracle.core import ExecutionError
from tensoracle.runtime.backend import log
from tensoracle.runtime.backend.context import Context

# As TensorRT-RTX 1.6.1 logs it.
LONG_SCATTER = """IExecutionContext::enqueueV3: Error Code 1: Myelin ([immediate.cpp:345: exec]
Error during shape inference of
y : f32[__mye880_proxy, 6, 16] = scatter_elements(x, places, ones), axis=1, name=/node_scatter
Error is:;"""


@pytest.mark.parametrize(
    ("message", "words", "kind"),
    [
        (LONG_SCATTER, "the scatter '/node_scatter' at these shapes. It takes no more indices", ""),
        ("Cuda Runtime (cudaError 2: out of memory)", "could not run the engine", "out_of_memory"),
    ],
)
def test_the_cause_is_named(message, words, kind):
    def fail(stream):
        log._record(1, message)
        return False

    context = Context(mock.Mock(execute_async_v3=fail), ["x"], ["y"], 0)
    with pytest.raises(ExecutionError, match=words) as caught:
        context.enqueue([256, 512], 0, False)
    assert caught.value.kind == kind
