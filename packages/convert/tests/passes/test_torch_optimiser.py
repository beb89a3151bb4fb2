"""onnxscript's optimiser keeps a model's answer."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tensoracle.convert.onnx import reference_session

pytest.importorskip("torch", reason="torch is not installed")


def test_the_halves_of_an_odd_length_keep_their_sizes():
    from tensoracle.convert.onnx.export.optimiser import optimise

    model = ir.from_proto(
        onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 20]>
        g (float[5] x) => (float[?] first, float[?] second)
        <int64[1] zero = {0}, int64[1] two = {2}, int64[1] five = {5}> {
            second = Slice(x, two, five, zero)  first = Slice(x, zero, two, zero) }""")
    )
    optimise(model)
    with reference_session(model) as run:
        found = run({"x": np.arange(5, dtype=np.float32)})
    assert {name: array.tolist() for name, array in found.items()} == {"first": [0, 1], "second": [2, 3, 4]}
