import pytest

from tensoracle.core import ArgumentError
from tensoracle.producer import KernelSpec, compile_bundle

VALID = {"name": "scale", "source": "k.cu", "signature": (("y", "*fp32"), ("f", "fp32"), ("n", "i32"))}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "../scale"}, "letters, digits and underscores"),
        ({"name": 3}, "name is 3; expected a string"),
        ({"variant": "a b"}, "a variant is named"),
        ({"source": None}, "expected a path"),
        ({"signature": "y: *fp32"}, "expected pairs"),
        ({"signature": ("y", "*fp32")}, "holds 'y'"),
        ({"signature": {"y": "float*"}}, r"has the type 'float\*'; use one of bool"),
        ({"signature": {"y": "void"}}, "has the type 'void'"),
        ({"signature": {"y": ""}}, "has the type ''"),
        ({"signature": [("y", "i32"), ("y", "i32")]}, "names 'y' twice"),
        ({"signature": {f"a{i}": "i32" for i in range(257)}}, "the limit is 256"),
        ({"divisible_by": {"y": 12}}, "power of two"),
        ({"divisible_by": {"y": 0}}, "power of two"),
        ({"divisible_by": {"y": True}}, "whole number"),
        ({"divisible_by": {"y": "16"}}, "whole number"),
        ({"divisible_by": {"x": 16}}, "names no argument"),
        ({"divisible_by": {"f": 2}}, "pointers and integers"),
        ({"divisible_by": ["y"]}, "expected a mapping"),
        ({"dynamic_shared_memory": -1}, "whole number"),
        ({"defines": {"A B": 1}}, "not the name of a macro"),
        ({"defines": {"A": [1]}}, "a string or a number"),
        ({"options": ["-I/usr/include"]}, "use include_dirs"),
        ({"options": "-arch=sm_80"}, "use targets"),
        ({"options": ["-rdc=true"]}, "gives no cubin"),
        ({"options": ["-include", "x.h"]}, "from the source"),
        ({"targets": ["hopper"]}, "not a target"),
        ({"targets": []}, "no targets"),
        ({"source": "k.cubin", "defines": {"A": 1}}, "compiled already"),
    ],
)
def test_an_invalid_spec_is_refused_when_it_is_made(fields, message):
    with pytest.raises(ArgumentError, match=message):
        KernelSpec(**VALID | fields)


def test_a_bundle_needs_specs_and_a_folder(shop):
    with pytest.raises(ArgumentError, match="one or more KernelSpec"):
        shop.build([])
    with pytest.raises(ArgumentError, match="at least 1"):
        shop.build(shop.spec(), jobs=0)
    with pytest.raises(ArgumentError, match="is a file"):
        compile_bundle(shop.spec(), shop.write("file", "x"))
