"""The plugins, called as TensorRT calls them."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from pathlib import Path

import numpy as np
import pytest

from tensoracle.core import NoGpuError, describe_gpu

HERE = Path(__file__).parent
FLOAT, HALF, INT32 = 0, 1, 3  # DataType
LINEAR, CHW32 = 0, 5  # TensorFormat
BUILD, RUNTIME = 0, 1
FIELD_TYPES = {"float16": 0, "float32": 1, "bytes8": 6, "int64": 10}
COLUMNS = 768


class Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("type", c_int32), ("length", c_int32))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("rows", c_int64),
        ("columns", c_int64),
        ("type", c_int32),
        ("format", c_int32),
        ("data", c_void_p),
    )


class Handle(c_void_p):
    """As a subclass, it is not turned into an int, which ctypes would pass on as 32 bits."""


def tensors(*items):
    return (Tensor * len(items))(*items), len(items)


def halves(*shapes):
    return tensors(*(Tensor(*shape, HALF) for shape in shapes))


def on_gpu(*arrays):
    return tensors(*(Tensor(*array.shape, HALF, LINEAR, array.data_ptr()) for array in arrays))


def text(word):
    return np.frombuffer(word.encode(), "S1")


@pytest.fixture(scope="session")
def host(compile_cpp):
    host = ctypes.CDLL(compile_cpp("-shared", HERE / "host.cpp", "-ldl"))
    for name in ("open_creator", "create", "clone_plugin", "attach"):
        getattr(host, name).restype = Handle
    host.take_log.restype = host.timing_id.restype = c_char_p
    host.serialised_field.restype = POINTER(Field)
    return host


class Creator:
    def __init__(self, host, path, index=0):
        self.host, self.handle = host, host.open_creator(bytes(path), index)
        assert self.handle, self.log()

    def log(self):
        return self.host.take_log().decode()

    def create(self, fields, phase=BUILD):
        """The plugin gets copies, which are overwritten as soon as it exists."""
        arrays = [
            (name, np.array(values))
            for name, values in (fields.items() if isinstance(fields, dict) else fields)
        ]
        items = [Field(name.encode(), a.ctypes.data, FIELD_TYPES[a.dtype.name], a.size) for name, a in arrays]
        plugin = self.host.create(self.handle, (Field * len(items))(*items), len(items), phase)
        for _, array in arrays:
            array.fill(0)
        return plugin

    def serialise(self, plugin):
        fields, dtypes = (
            {},
            {code: np.dtype(name.replace("bytes8", "S1")) for name, code in FIELD_TYPES.items()},
        )
        while pointer := self.host.serialised_field(plugin, len(fields)):
            field, dtype = pointer[0], dtypes[pointer[0].type]
            fields[field.name.decode()] = np.frombuffer(
                ctypes.string_at(field.data, field.length * dtype.itemsize), dtype
            )
        return fields


@pytest.fixture
def example(host, package):
    return Creator(host, package / "liblayer_norm.so")


@pytest.fixture(scope="session")
def probe_library(compile_cpp, package, tmp_path_factory):
    from tensoracle.bundle import load_bundle
    from tensoracle.producer.embedding import embedding_source

    files = {path.name: path.read_bytes() for path in (package / "bundle").iterdir()}
    source = tmp_path_factory.mktemp("probe") / "bundle.cpp"
    source.write_bytes(embedding_source(load_bundle(package / "bundle").manifest, files))
    return compile_cpp("-shared", HERE / "probe_plugin.cpp", source)


@pytest.fixture
def probe(host, probe_library):
    return Creator(host, probe_library)


@pytest.fixture
def fields():
    gamma, beta = np.random.default_rng(0).standard_normal((2, COLUMNS)).astype(np.float16)
    return {"gamma": gamma, "beta": beta, "epsilon": np.float32([0.25])}


def test_fields_survive_cloning_and_serialisation(host, example, fields):
    original = example.create(fields)
    clone = host.clone_plugin(original)
    host.destroy(original)
    np.testing.assert_equal(example.serialise(clone), fields)
    np.testing.assert_equal(example.serialise(example.create(example.serialise(clone), RUNTIME)), fields)


def test_the_timing_cache_id_covers_the_fields_in_any_order(host, example, fields):
    changes = [{}, {"epsilon": np.float32([0.5])}, {"gamma": fields["beta"], "beta": fields["gamma"]}]
    ids = [host.timing_id(example.create(fields | change)) for change in changes]
    assert len(set(ids)) == 3
    assert host.timing_id(example.create(list(fields.items())[::-1])) == ids[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: {"gamma": f["gamma"]}, "the field 'beta' is missing"),
        (lambda f: f | {"eps": f["epsilon"]}, "'eps' is unknown; the fields are: gamma, beta, epsilon"),
        (lambda f: f | {"gamma": np.float32([1])}, "'gamma' has the type FLOAT32; expected FLOAT16"),
        (lambda f: f | {"epsilon": np.float32([1, 2])}, "has 2 values; expected one"),
        (lambda f: f | {"beta": f["beta"][1:]}, "one value for each column"),
        (lambda f: [*f.items(), ("beta", f["beta"])], "'beta' is given twice"),
    ],
)
def test_bad_fields_give_no_plugin_and_log_the_cause(example, fields, change, cause):
    assert not example.create(change(fields))
    log = example.log()
    assert log.startswith("ResidualLayerNorm: createPlugin failed: ")
    assert cause in log


def test_shapes_and_counts_are_checked(host, example, fields):
    plugin, good = example.create(fields), (4, COLUMNS)
    assert host.output_rank(plugin, 2) == 3
    assert host.change_shape(plugin, *halves(good, good, good)) == 0
    for shapes, cause in [
        ([(4, 512)] * 3, "must have 768 columns"),
        ([good, (5, COLUMNS), good], "the same shape"),
        ([good, good], "has 1 inputs and 1 outputs; expected 2 and 1"),
    ]:
        assert host.change_shape(plugin, *halves(*shapes)) != 0
        assert cause in example.log()


def test_types_and_formats_follow_the_declared_signatures(host, probe):
    plugin, outputs = probe.create({}), (c_int32 * 2)()
    for given, expected in [(HALF, [HALF, HALF]), (FLOAT, [FLOAT, INT32])]:
        assert host.output_types(plugin, (c_int32 * 1)(given), 1, outputs) == 0
        assert list(outputs) == expected
    assert host.output_types(plugin, (c_int32 * 1)(INT32), 1, outputs) != 0
    assert "no declared signature" in probe.log()

    def supported(*formats):
        return [host.supports(plugin, *tensors(*(Tensor(1, 8, *f) for f in formats)), at) for at in range(3)]

    assert supported((FLOAT, CHW32), (FLOAT, CHW32), (INT32, LINEAR)) == [1, 1, 1]
    assert supported((HALF, LINEAR), (HALF, LINEAR), (INT32, LINEAR)) == [1, 1, 0]
    assert supported((FLOAT, LINEAR), (FLOAT, CHW32), (INT32, LINEAR)) == [0, 0, 0]
    assert host.configure(plugin, *halves(*[(5, 8)] * 3)) == 80


def test_no_exception_crosses_into_tensorrt(host, probe, probe_library):
    assert host.output_rank(probe.create({"fail": text("shapes")}), 1) == -1
    assert probe.log() == "Probe: getOutputShapes failed: an exception of unknown type\n"
    assert host.configure(probe.create({"fail": text("workspace")}), *halves(*[(5, 8)] * 3)) == -1
    assert probe.log() == "Probe: configurePlugin failed: no room\n"
    for failure, cause in [("reading", "other than its declared one"), ("counting", "has 2 values")]:
        assert not probe.create({"fail": text(failure), "sizes": np.int64([1, 2])})
        assert cause in probe.log()
    assert not Creator(host, probe_library, 1).create({})
    assert "has no kernel 'softmax'" in probe.log()


def test_a_damaged_embedded_cubin_gives_no_plugin(host, package, fields, tmp_path):
    cubin = next((package / "bundle").glob("*sm86*")).read_bytes()
    damaged = (package / "liblayer_norm.so").read_bytes().replace(cubin, cubin[:-1] + b"\xff")
    (tmp_path / "damaged.so").write_bytes(damaged)
    creator = Creator(host, tmp_path / "damaged.so")
    assert not creator.create(fields)
    assert "in 'the embedded bundle' has the SHA-256 digest" in creator.log()


def test_without_a_gpu_a_context_fails_with_that_cause(host, example, fields):
    try:
        describe_gpu()
    except NoGpuError as error:
        cause = str(error)
    else:
        pytest.skip("needs a machine with no GPU")
    assert not host.attach(example.create(fields))
    assert f"attachToContext failed: {cause}" in example.log()


def reference(torch, x, residual, fields):
    gamma, beta = (torch.tensor(fields[name], device="cuda").double() for name in ("gamma", "beta"))
    return torch.nn.functional.layer_norm(x.double() + residual.double(), gamma.shape, gamma, beta, 0.25)


@pytest.mark.gpu
def test_create_serialise_recreate_clone_change_shape_and_enqueue(host, example, fields):
    torch = pytest.importorskip("torch")
    plugin = example.create(fields)
    for step in (lambda p: example.create(example.serialise(p), RUNTIME), host.clone_plugin, host.attach):
        earlier, plugin = plugin, step(plugin)
        assert plugin, example.log()
        host.destroy(earlier)
    stream = torch.cuda.Stream()
    # An offset of one element leaves only the unaligned variant.
    for rows, offset in [(4, 0), (129, 0), (7, 1), (0, 0)]:
        with torch.cuda.stream(stream):
            values = torch.randn(3 * rows * COLUMNS + offset, device="cuda").half()
            x, residual, out = values[offset:].view(3, rows, COLUMNS)
            bound = on_gpu(x, residual, out)
            assert host.change_shape(plugin, *bound) == 0, example.log()
            assert host.enqueue(plugin, *bound, None, c_void_p(stream.cuda_stream)) == 0, example.log()
            torch.testing.assert_close(
                out.double(), reference(torch, x, residual, fields), atol=1e-3, rtol=1e-3
            )
    host.destroy(plugin)


@pytest.mark.gpu
def test_each_context_has_its_own_constants_and_can_be_captured(host, example, fields):
    torch = pytest.importorskip("torch")
    plugin = example.create(fields)
    first, second = host.attach(plugin), host.attach(plugin)
    assert second, example.log()
    host.destroy(first)
    host.destroy(plugin)
    other = host.attach(example.create(fields | {"gamma": fields["beta"]}))
    x, residual, out = values = torch.zeros(3, 16, COLUMNS, device="cuda").half()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        assert host.enqueue(second, *on_gpu(x, residual, out), None, stream) == 0, example.log()
    values.normal_()
    graph.replay()
    torch.testing.assert_close(out.double(), reference(torch, x, residual, fields), atol=1e-3, rtol=1e-3)
    host.destroy(other)


@pytest.mark.gpu
def test_an_unattached_plugin_uses_its_workspace_and_fills_every_output(host, probe):
    torch = pytest.importorskip("torch")
    plugin = probe.create({})
    x, first, second, workspace = torch.randn(4, 5, 8, device="cuda").half()
    bound, count = on_gpu(x, first, second)
    assert host.enqueue(plugin, bound, count, c_void_p(workspace.data_ptr()), None) == 0, probe.log()
    normalise = torch.nn.functional.layer_norm
    expected = normalise(normalise(2 * x.float(), [8]) + x, [8])
    torch.testing.assert_close([first.float(), second.float()], [expected, expected], atol=5e-3, rtol=5e-3)
    bound[0].type = FLOAT
    assert host.enqueue(plugin, bound, count, c_void_p(workspace.data_ptr()), None) != 0
    assert "an array of float32; it is declared *fp16" in probe.log()
