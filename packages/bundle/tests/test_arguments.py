"""What is decided before a launch, and so needs no GPU."""

from pathlib import Path

import numpy as np
import pytest

from tensoracle.bundle import CubinArchitectureError, load_bundle
from tensoracle.core import ArgumentError

DATA = Path(__file__).parent / "data"
ADDRESS = 0x7F0000000000


@pytest.fixture
def scale():
    return load_bundle(DATA / "bundle_v1")["scale"]


@pytest.mark.parametrize(
    ("address", "n", "variant"),
    [(ADDRESS, 8, "n4_y16"), (ADDRESS + 4, 8, "generic"), (ADDRESS, 7, "generic"), (None, -4, "n4_y16")],
)
def test_the_most_specialised_variant_that_fits_is_chosen(scale, address, n, variant):
    assert scale.select(address, 2.0, n, compute_capability=90)["variant"] == variant


@pytest.mark.parametrize(("gpu", "image"), [(80, "sm80"), (89, "sm80"), (90, "sm90"), (120, "compute80")])
def test_the_best_image_for_the_gpu_is_chosen(scale, gpu, image):
    assert scale.select(ADDRESS, 2.0, 8, compute_capability=gpu)["architecture"] == image


def test_a_gpu_with_no_image_gets_the_list_of_architectures(scale):
    with pytest.raises(CubinArchitectureError, match=r"this GPU \(sm75\).* for sm80, sm90, compute80\."):
        scale.select(ADDRESS, 2.0, 8, compute_capability=75)


def test_numpy_scalars_and_cuda_pythons_addresses_are_accepted(scale):
    driver = pytest.importorskip("cuda.bindings.driver")
    for address in (np.uint64(ADDRESS), driver.CUdeviceptr(ADDRESS)):
        for factor in (2, np.float16(2), np.float32(2), np.float64(2), float("inf")):
            assert scale.select(address, factor, np.int64(8), compute_capability=90)["variant"] == "n4_y16"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ADDRESS, 2.0), r"takes 3 arguments \(y: \*fp32, factor: fp32, n: i32\), and was given 2"),
        ((0,) * 1000, "was given 1000"),
        ((ADDRESS, 2.0, 8.0), "'n' of kernel 'scale' is the floating-point number 8; it is declared i32"),
        ((ADDRESS, 2.0, np.float32(8)), "declared i32"),
        ((ADDRESS, 2.0, None), "declared i32"),
        ((ADDRESS, 2.0, 1 << 31), "does not fit in i32"),
        ((ADDRESS, 2.0, 1 << 64), "does not fit in 64 bits"),
        ((ADDRESS, 1e39, 8), "does not fit in fp32"),
        ((ADDRESS, "2", 8), "'factor' of kernel 'scale' is a str"),
        ((ADDRESS, np.complex64(1j), 8), "is a complex64"),
        ((ADDRESS, np.True_, 8), "is a boolean"),
        ((1.5, 2.0, 8), r"declared \*fp32"),
        ((-16, 2.0, 8), r"declared \*fp32"),
        ((ADDRESS + 2, 2.0, 8), "not a multiple of 4"),
        ((np.zeros(8, np.float32), 2.0, 8), "in host memory"),
    ],
)
def test_wrong_arguments_are_refused_before_the_driver_is_opened(scale, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        scale.launch(*arguments, grid=1, block=32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": -1}, "grid is -1"),
        ({"grid": 1.5}, "grid is 1.5"),
        ({"grid": ()}, r"grid is \(\)"),
        ({"grid": (1, 1, 1, 1)}, "one to three"),
        ({"grid": (1, 65536)}, "the limit is"),
        ({"block": 0}, r"block of kernel 'scale' is \(0, 1, 1\)"),
        ({"block": [np.int64(1), 1, 65]}, r"is \(1, 1, 65\)"),
        ({"shared_memory": -1}, "shared_memory cannot be -1"),
        ({"stream": "default"}, "pass a CUDA stream"),
    ],
)
def test_wrong_launch_options_are_refused(scale, options, message):
    with pytest.raises(ArgumentError, match=message):
        scale.launch(ADDRESS, 2.0, 8, **{"grid": 1, "block": 32} | options)


def test_arguments_that_no_variant_accepts_name_the_broken_rule(stored):
    stored.manifest["cubins"] = [cubin for cubin in stored.manifest["cubins"] if cubin["divisible_by"]]
    stored.save()
    scale = load_bundle(stored.root)["scale"]
    with pytest.raises(ArgumentError, match="the address of 'y' must be divisible by 16, and leaves 8"):
        scale.launch(ADDRESS + 8, 2.0, 8, grid=1, block=32)
    with pytest.raises(ArgumentError, match="'n' must be divisible by 4, and leaves 3"):
        scale.launch(ADDRESS, 2.0, 7, grid=1, block=32)
