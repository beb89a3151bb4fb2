import gc
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tensoracle.bundle import CorruptCubinError, CubinArchitectureError, load_bundle
from tensoracle.core import ArgumentError, CudaError, describe_gpu

pytestmark = pytest.mark.gpu

DATA = Path(__file__).parent / "data"
KERNELS = DATA / "kernels/kernels.toml"
LAYER_NORM = Path(__file__).parents[3] / "examples/cubin_plugin/kernels/kernels.toml"


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def target():
    return f"sm{describe_gpu()['kind']['compute_capability']}"


@pytest.fixture(scope="module")
def root(build_without_gpu, target):
    return build_without_gpu(KERNELS, "--targets", f"sm75,{target}")


@pytest.fixture
def bundle(root):
    return load_bundle(root)


@pytest.fixture(scope="module")
def layer_norm(build_without_gpu):
    return load_bundle(build_without_gpu(LAYER_NORM))["residual_layer_norm"]


def ramp(torch, n=1024):
    return torch.arange(n, device="cuda", dtype=torch.float32)


def triple(scale, y, **options):
    scale.launch(y, 3.0, 1024, None, grid=1, block=256, **options)


def test_the_stored_bundle_from_a_host_with_no_gpu_runs(torch, target):
    if target[:-1] not in ("sm8", "sm9"):
        pytest.skip("the stored bundle has cubins for sm80 and sm90")
    scale = load_bundle(DATA / "bundle_v1")["scale"]
    for start in (0, 1):
        y = ramp(torch)[start:]
        scale.launch(y, 0.5, len(y), grid=1, block=256)
        assert torch.equal(y, ramp(torch)[start:] / 2)


@pytest.mark.parametrize(("start", "n", "width"), [(0, 4096, 4), (4, 1000, 4), (1, 1000, 1), (0, 1001, 1)])
def test_scale_runs_the_right_variant_on_arrays_that_stay_resident(torch, bundle, start, n, width):
    whole, used = ramp(torch, 5000), torch.zeros(1, device="cuda", dtype=torch.int32)
    for factor in (2, 1.5):
        bundle["scale"].launch(whole[start : start + n], factor, n, used, grid=8, block=128)
    expected = ramp(torch, 5000)
    expected[start : start + n] *= 3
    assert torch.equal(whole, expected)
    assert used.item() == width


def test_bias_matches_torch(torch, bundle):
    y, b = torch.randn(37, 96, device="cuda").bfloat16(), torch.randn(96, device="cuda").bfloat16()
    expected = y + b
    bundle["bias"].launch(y, b, y.numel(), 96, grid=14, block=256)
    assert torch.equal(y, expected)


@pytest.mark.parametrize(
    ("columns", "offset", "block", "variant"),
    [
        (768, 0, 32, "vectorised"),
        (4096, 0, 128, "vectorised"),
        (8, 0, 1024, "vectorised"),
        (8192, 0, 64, "vectorised"),
        (768, 1, 192, "unaligned"),
        (1001, 0, 32, "unaligned"),
        (1, 0, 32, "unaligned"),
    ],
)
def test_the_fused_layer_norm_matches_float64(torch, layer_norm, columns, offset, block, variant):
    rows = 33
    x = (torch.randn(rows * columns + offset, device="cuda") + 50).half()[offset:].view(rows, columns)
    residual, out = (torch.randn(rows, columns, device="cuda").half() for _ in range(2))
    gamma, beta = (torch.randn(columns, device="cuda").half() for _ in range(2))
    arguments = (out, x, residual, gamma, beta, columns, 1e-5)
    assert layer_norm.select(*arguments)["variant"] == variant
    layer_norm.launch(*arguments, grid=rows, block=block)
    expected = torch.nn.functional.layer_norm(
        x.double() + residual.double(), [columns], gamma.double(), beta.double()
    )
    torch.testing.assert_close(out.double(), expected, atol=1e-3, rtol=1e-3)


def test_every_scalar_type_arrives(torch, bundle):
    reals, integers = torch.zeros(5, device="cuda").double(), torch.zeros(9, device="cuda").long()
    fp8 = torch.tensor([1.75], device="cuda").to(torch.float8_e4m3fn)
    whole = [True, -128, 255, -32768, 65535, -(2**31), 2**32 - 1, -(2**63), 2**64 - 1]
    bundle["echo"].launch(reals, integers, *whole, 0.1, -0.1, 0.1, 0.1, fp8, grid=1, block=1)
    assert integers.tolist() == [*whole[:-1], -1]
    bfloat = torch.tensor(-0.1).bfloat16().item()
    assert reals.tolist() == [float(np.float16(0.1)), bfloat, float(np.float32(0.1)), 0.1, 1.75]


def test_grid_and_block_have_three_dimensions(torch, bundle):
    out = torch.zeros(8, 6, 20, device="cuda", dtype=torch.int32)
    bundle["coordinates"].launch(out, grid=(5, 3, 0), block=(4, 2, 4))
    assert not out.any()
    bundle["coordinates"].launch(out, grid=(5, 3, 2), block=(4, 2, 4))
    z, y, x = np.indices(out.shape)
    np.testing.assert_array_equal(out.cpu(), x + 100 * y + 10000 * z)


def test_shared_memory_goes_above_48_kib(torch, bundle):
    reverse, most = bundle["reverse"], describe_gpu()["kind"]["shared_memory_per_block_opt_in"]
    for n, options in [(16384, {}), (most // 4, {"shared_memory": most})]:
        y = ramp(torch, n)
        reverse.launch(y, n, grid=1, block=256, **options)
        assert torch.equal(y, ramp(torch, n).flip(0))
    with pytest.raises(ArgumentError, match=f"can give it {most}"):
        reverse.launch(y, 1, grid=1, block=256, shared_memory=most + 1)


def test_wrong_arrays_are_refused_and_left_alone(torch, bundle):
    y = ramp(torch, 2048)
    for wrong, message in [
        (y.int(), "an array of int32"),
        (y[::2], "not contiguous"),
        (y.cpu(), "host memory"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            triple(bundle["scale"], wrong)
    halves = y.bfloat16()
    with pytest.raises(ArgumentError, match="divisible by 4"):
        bundle["bias"].launch(halves[1:], halves, 8, 8, grid=1, block=32)
    with pytest.raises(ArgumentError, match="at most 512"):
        bundle["bias"].launch(halves, halves, 8, 8, grid=1, block=(32, 32))
    with pytest.raises(ArgumentError, match="the launch is on GPU 63"):
        triple(bundle["scale"], y, device=63)
    assert torch.equal(y, ramp(torch, 2048))
    assert torch.equal(halves, y.bfloat16())


def test_cupy_arrays_and_streams_work(bundle):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        y = cupy.arange(1025, dtype="float32")
        triple(bundle["scale"], y[1:])
        triple(bundle["scale"], y[1:].data.ptr, stream=stream)
        np.testing.assert_array_equal(y.get(), 9 * np.arange(1025))
        bundle["scale"].launch(y[:0], 3.0, 0, None, grid=0, block=256)
        for wrong, message in [(y.astype("float64"), "an array of float64"), (y[::2], "not contiguous")]:
            with pytest.raises(ArgumentError, match=message):
                triple(bundle["scale"], wrong)


def test_an_array_that_has_only_the_dlpack_methods_works(torch, bundle):
    y = ramp(torch)

    class Plain:
        __dlpack__, __dlpack_device__ = y.__dlpack__, y.__dlpack_device__

    triple(bundle["scale"], Plain())
    assert torch.equal(y, 3 * ramp(torch))


@pytest.mark.parametrize("named", [False, True])
def test_a_launch_follows_the_work_that_fills_its_arrays(torch, bundle, named):
    bundle["scale"].load()
    y, filling, other = ramp(torch), torch.cuda.Stream(), torch.cuda.Stream()
    y.fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(filling):
        torch.cuda._sleep(100_000_000)
        y.fill_(1)
        triple(bundle["scale"], y, stream=other if named else None)
    torch.cuda.synchronize()
    assert y.tolist() == [3] * 1024


def test_a_launch_can_be_captured_in_a_graph(torch, bundle):
    y, graph = ramp(torch), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        triple(bundle["scale"], y)
    graph.replay()
    graph.replay()
    assert torch.equal(y, 9 * ramp(torch))


def test_a_kernel_outlives_its_bundle_and_its_files(torch, root, tmp_path):
    scale = load_bundle(shutil.copytree(root, tmp_path / "copy"))["scale"]
    shutil.rmtree(tmp_path / "copy")
    gc.collect()
    y = ramp(torch)
    triple(scale, y)
    torch.cuda._sleep(50_000_000)
    triple(scale, y)
    del scale
    assert torch.equal(y, 9 * ramp(torch))


def test_threads_that_have_no_context_share_a_kernel(torch, bundle):
    rows = torch.ones(8, 1024, device="cuda")
    with ThreadPoolExecutor(8) as pool:
        addresses = [row.data_ptr() for row in rows]
        list(pool.map(lambda address: [triple(bundle["scale"], address) for _ in range(10)], addresses))
    assert (rows == 3**10).all()


def test_a_kernel_works_in_contexts_that_come_and_go(bundle):
    driver = pytest.importorskip("cuda.bindings.driver")

    def call(function, *arguments):
        status, *results = function(*arguments)
        assert status == driver.CUresult.CUDA_SUCCESS, function.__name__
        return results[0] if results else None

    for _ in range(3):
        context = call(driver.cuCtxCreate, None, 0, call(driver.cuDeviceGet, 0))
        try:
            y = np.arange(16384, dtype=np.float32)
            address = call(driver.cuMemAlloc, y.nbytes)
            call(driver.cuMemcpyHtoD, address, y.ctypes.data, y.nbytes)
            bundle["reverse"].launch(address, len(y), grid=1, block=256)
            assert int(call(driver.cuCtxGetCurrent)) == int(context)
            call(driver.cuMemcpyDtoH, y.ctypes.data, address, y.nbytes)
            np.testing.assert_array_equal(y, np.arange(16384)[::-1])
        finally:
            call(driver.cuCtxDestroy, context)


def test_attributes_and_occupancy_agree_with_the_manifest_and_with_cupy(root, bundle, target):
    cupy = pytest.importorskip("cupy")
    attributes = bundle["bias"].attributes()
    (entry,) = [cubin for cubin in bundle.manifest["cubins"] if cubin["file"] == attributes["file"]]
    assert (attributes["architecture"], attributes["registers"]) == (target, entry["registers"])
    assert attributes["max_threads_per_block"] == 512
    module = cupy.RawModule(path=str(root / entry["file"]))
    function = module.get_function("bias")
    for threads, shared in [(32, 0), (256, 0), (128, 40000)]:
        expected = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
            function.kernel.ptr, threads, shared
        )
        assert bundle["bias"].active_blocks(threads, shared) == expected


def test_available_shared_memory_is_the_most_that_keeps_the_blocks_resident(bundle):
    scale = bundle["scale"]
    assert scale.available_shared_memory(128) == describe_gpu()["kind"]["shared_memory_per_block_opt_in"]
    room = scale.available_shared_memory(128, 4, variant="generic")
    assert [scale.active_blocks(128, room + more, variant="generic") for more in (0, 1)] == [4, 3]
    with pytest.raises(ArgumentError, match="no variant 'fast'"):
        scale.attributes(variant="fast")
    with pytest.raises(ArgumentError, match="not 1000"):
        scale.available_shared_memory(128, 1000)


def run_ptx(torch, root, launch):
    """PTX runs if the driver is as new as the compiler, and is otherwise refused with that reason."""
    bundle, y = load_bundle(root), ramp(torch)
    major, minor, _ = map(int, bundle.manifest["compiler"]["nvrtc"].split("."))
    if 1000 * major + 10 * minor <= describe_gpu()["driver"]:
        launch(bundle["scale"], y)
        assert torch.equal(y, 3 * ramp(torch))
    else:
        with pytest.raises(CudaError, match="driver is too old"):
            launch(bundle["scale"], y)


def test_ptx_serves_a_gpu_with_no_cubin(torch, build_without_gpu):
    root = build_without_gpu(KERNELS, "--targets", "compute75")
    assert load_bundle(root)["scale"].select(0, 1.0, 4, None)["architecture"] == "compute75"
    run_ptx(torch, root, triple)


def test_stored_ptx_runs_or_says_that_the_driver_is_too_old(torch, stored):
    stored.manifest["cubins"] = [cubin for cubin in stored.manifest["cubins"] if cubin["format"] == "ptx"]
    stored.save()
    run_ptx(torch, stored.root, lambda scale, y: scale.launch(y, 3.0, 1024, grid=1, block=256))


def test_a_bundle_for_other_gpus_lists_them(build_without_gpu, target):
    other = "sm90" if target.startswith("sm12") else "sm120"
    with pytest.raises(CubinArchitectureError, match=rf"this GPU \({target}\).* for {other}\."):
        load_bundle(build_without_gpu(KERNELS, "--targets", other))["scale"].load()


@pytest.mark.parametrize(
    "options", [["-cubin"], ["-fatbin"], ["-fatbin", "-Xfatbin", "-compress-all"]], ids=" ".join
)
def test_code_from_nvcc_runs(torch, target, tmp_path, options):
    producer = pytest.importorskip("tensoracle.producer")
    nvcc = shutil.which("nvcc") or pytest.skip("needs nvcc")
    code = tmp_path / f"kernels.{options[0][1:]}"
    subprocess.run(
        [nvcc, *options, f"-arch=sm_{target[2:]}", DATA / "kernels/kernels.cu", "-o", code], check=True
    )

    def load(n_type):
        spec = producer.KernelSpec("reverse", code, {"y": "*fp32", "n": n_type}, dynamic_shared_memory=4096)
        return load_bundle(producer.compile_bundle([spec], tmp_path / n_type).root)["reverse"]

    y = ramp(torch)
    load("i32").launch(y, 1024, grid=1, block=64)
    assert torch.equal(y, ramp(torch).flip(0))
    with pytest.raises(
        CorruptCubinError if "-compress-all" in options else ArgumentError, match="declared i64"
    ):
        load("i64").load()
