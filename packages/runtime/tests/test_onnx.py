import gc
import mmap
import os
import shutil
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_models import external, helper, onnx, save, scaling, scattered, tensor, tensoracle, written

from tensoracle.core import ArgumentError, BuildError, MissingFileError
from tensoracle.runtime import OnnxError, build_engine, from_onnx
from tensoracle.runtime.graphs.onnx.encoding import external_tensors

PLACES = ["constant", "subgraph", "initializer", "function"]


def build(path, **options):
    return build_engine(from_onnx(path), name="model", **options)


def refusal(path):
    with pytest.raises(OnnxError) as caught:
        from_onnx(path)
    return caught.value


@pytest.mark.parametrize("version", [None, "mine"])
def test_every_file_enters_the_identity_by_content(tmp_path, version):
    (tmp_path / "a").mkdir()
    model = scattered(tmp_path / "a")
    graph = from_onnx(model)
    assert [path.stem for path in graph.graph_files] == ["scattered", *PLACES]
    keys = {build(model, graph_version=version).key}
    moved = shutil.copytree(model.parent, tmp_path / "b") / model.name
    assert not build(moved.rename(moved.with_name("renamed.onnx")), graph_version=version).built
    for place in PLACES:
        np.full(64, 11, np.float32).tofile(model.with_name(f"{place}.bin"))
        entry = build_engine(graph, name="model", graph_version=version)
        assert entry.built
        assert "graph.files" in entry.reason
        keys.add(entry.key)
    assert len(keys) == 5


def test_a_version_does_not_hide_a_changed_model(tmp_path):
    graph = from_onnx(scaling(tmp_path / "m.onnx"))
    assert build_engine(graph, name="m", graph_version="1").built
    assert not build_engine(graph, name="m", graph_version="1", check_graph=True).built
    scaling(graph.path, tensor("scale", 3))
    assert build_engine(graph, name="m", graph_version="1").built


def test_a_model_that_has_gained_external_data_is_not_built_under_the_old_files(tmp_path):
    graph = from_onnx(scaling(tmp_path / "m.onnx"))
    scaling(graph.path, external(tmp_path, "scale"))
    with pytest.raises(OnnxError, match="call from_onnx again"):
        build_engine(graph, name="m")
    assert build(graph.path).built


def test_the_walk_knows_every_way_to_a_tensor_in_the_schema():
    from tensoracle.runtime.graphs.onnx.encoding import _CHILDREN

    kinds = {f"{kind.title()}Proto": kind for kind in [*_CHILDREN, "tensor"]}
    kinds["SparseTensorProto"] = kinds.pop("SparseProto")
    for message, kind in kinds.items():
        fields = [field for field in getattr(onnx, message).DESCRIPTOR.fields if field.message_type]
        leading = {f.number: kinds[f.message_type.name] for f in fields if f.message_type.name in kinds}
        assert _CHILDREN.get(kind, {}) == leading, message


def test_the_walk_does_not_read_weights(tmp_path):
    large = onnx.numpy_helper.from_array(np.zeros(1 << 20, np.float32), "large")
    model = save(tmp_path / "m.onnx", [], [large, external(tmp_path, "after")])
    touched = []

    class Watched(mmap.mmap):
        def __getitem__(self, index):
            touched.append(index.stop - index.start if isinstance(index, slice) else 1)
            return super().__getitem__(index)

        def find(self, text, start, stop):
            touched.append(stop - start)
            return super().find(text, start, stop)

    with model.open("rb") as file, Watched(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        assert [found.name for found in external_tensors(data)] == ["after"]
    assert 0 < sum(touched) < 1000


def test_the_parser_lives_through_the_build_and_no_longer(tmp_path, monkeypatch):
    from tensoracle.runtime.backend import builder

    graph, parsers, alive = from_onnx(scaling(tmp_path / "m.onnx")), [], []
    configure = builder._configure

    def watch(*arguments):
        gc.collect()
        alive.append(parsers[0]() is not None)
        return configure(*arguments)

    monkeypatch.setattr(builder, "_configure", watch)
    build_engine(lambda network, _: parsers.append(weakref.ref(graph(network))), name="m", graph_version="1")
    gc.collect()
    assert alive == [True]
    assert parsers[0]() is None


def test_a_function_around_the_model_is_known_by_what_the_parser_defines(tmp_path):
    def around(network, weights):
        from_onnx(tmp_path / "m.onnx")(network, weights)

    scaling(tmp_path / "m.onnx")
    assert [build_engine(around, name="m").built for _ in range(2)] == [True, False]


def test_weights_beside_a_model_that_has_its_own_are_refused(tmp_path, options):
    with pytest.raises(ArgumentError, match="weights= is for a graph function; this model has its own"):
        build_engine(from_onnx(scaling(tmp_path / "m.onnx")), name="m", weights=options["weights"])


def test_parser_errors_name_the_node(tmp_path, private_cache):
    nodes = [
        helper.make_node("Neg", ["x"], ["a"]),
        helper.make_node("Frobnicate", ["a"], ["y"], name="layer/7"),
    ]
    with pytest.raises(
        BuildError, match=r"(?s)node 'layer/7' \(Frobnicate, number 1\).*It has no Frobnicate"
    ):
        build(save(tmp_path / "m.onnx", nodes))
    odd = onnx.numpy_helper.from_array(np.ones((3, 5), np.float32), "odd")
    with pytest.raises(BuildError, match=r"node 'sum' \(Add, number 0\).*broadcast") as caught:
        build(save(tmp_path / "m.onnx", [helper.make_node("Add", ["x", "odd"], ["y"], name="sum")], [odd]))
    assert "driver" not in str(caught.value)
    assert not list(private_cache.glob("engines/*"))


@pytest.mark.parametrize(
    ("content", "kind", "words"),
    [
        (b"", "empty", "is empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\r\noid sha256:0\r\nsize 9\r\n",
            "lfs_pointer",
            "git lfs pull",
        ),
        (b"\n<!DOCTYPE html><html>", "not_onnx", "a web page"),
        (b"PK\x03\x04" + bytes(40), "not_onnx", "torch.onnx.export"),
        (b'\x08\0\0\0\0\0\0\0{"a":{}}', "not_onnx", "safetensors"),
        (b"ir_version: 9\n", "not_onnx", "binary form"),
        (b"\x1f\x8b\x08", "not_onnx", "gzip"),
        (bytes(100), "not_onnx", "starts with"),
        (b"\x08\x09" + bytes(100), "damaged", "byte 2"),
    ],
)
def test_a_wrong_file_is_named_for_what_it_is(tmp_path, content, kind, words):
    (tmp_path / "m.onnx").write_bytes(content)
    error = refusal(tmp_path / "m.onnx")
    assert error.kind == kind
    assert words in str(error)
    assert "m.onnx" in str(error)


def test_what_is_no_file_is_refused(tmp_path):
    with pytest.raises(MissingFileError, match=r"m\.onnx' does not exist"):
        from_onnx(tmp_path / "m.onnx")
    os.mkfifo(tmp_path / "pipe")
    assert [refusal(path).kind for path in (tmp_path, tmp_path / "pipe")] == ["not_a_file"] * 2
    with pytest.raises(ArgumentError, match="path is a NoneType"):
        from_onnx(None)
    with pytest.raises(ArgumentError, match=r"^path is b'.{,40}; give the name"):
        from_onnx(scaling(tmp_path / "m.onnx").read_bytes())


def test_a_model_cut_off_anywhere_is_truncated(tmp_path):
    model = onnx.load(scaling(tmp_path / "m.onnx"))
    del model.opset_import[1]
    whole = model.SerializeToString()
    for size in range(1, len(whole)):
        (tmp_path / "m.onnx").write_bytes(whole[:size])
        assert refusal(tmp_path / "m.onnx").kind == "truncated", size


def test_damage_raises_only_the_documented_errors(tmp_path):
    model = scattered(tmp_path)
    whole = model.read_bytes()

    @settings(max_examples=300, deadline=None, database=None)
    @given(st.dictionaries(st.integers(0, len(whole) - 1), st.integers(0, 255), min_size=1, max_size=4))
    def check(changes):
        model.write_bytes(bytes(changes.get(index, byte) for index, byte in enumerate(whole)))
        try:
            files = from_onnx(model).graph_files
        except (OnnxError, MissingFileError):
            return
        assert all(path.parent == tmp_path and path.is_file() for path in files)

    check()


def test_wrong_external_data_gets_its_own_message(tmp_path):
    model, data = scaling(tmp_path / "m.onnx", external(tmp_path, "scale")), tmp_path / "scale.bin"
    data.write_bytes(bytes(255))
    assert "255 bytes, and the tensor 'scale' ends at byte 256" in str(refusal(model))
    data.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "scale.bin' is a Git LFS pointer" in str(refusal(model))
    data.unlink()
    with pytest.raises(
        MissingFileError, match=r"scale\.bin' does not exist; 'm\.onnx' keeps the tensor 'scale'"
    ):
        from_onnx(model)


@pytest.mark.parametrize(
    "location", ["../scale.bin", "sub/../../scale.bin", "..\\scale.bin", "{}/scale.bin", "link"]
)
def test_external_data_must_be_in_the_folder(tmp_path, location):
    (tmp_path / "model/sub").mkdir(parents=True)
    (tmp_path / "model/link").symlink_to("../scale.bin")
    model = scaling(tmp_path / "model/m.onnx", external(tmp_path, "scale", location.format(tmp_path)))
    assert refusal(model).kind == "outside_folder"


def test_the_links_of_the_hugging_face_cache_are_followed(tmp_path, monkeypatch):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    (snapshot / "m.onnx").symlink_to(scaling(blobs / "1234", external(blobs, "scale", "m.onnx_data")))
    (snapshot / "m.onnx_data").symlink_to(blobs / "scale.bin")
    monkeypatch.chdir(snapshot)
    graph = from_onnx("m.onnx")
    monkeypatch.chdir(tmp_path)
    assert build_engine(graph, name="m").built


def test_a_file_for_each_tensor_may_pass_the_limit_on_open_files(tmp_path, run_python):
    held = [external(tmp_path, f"t{index}") for index in range(300)]
    model = save(tmp_path / "m.onnx", [helper.make_node("Mul", ["x", "t299"], ["y"])], held)
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        print(build_engine(from_onnx(model), name="m").built, "onnx" in sys.modules)
    """
    assert [run_python(code, model=str(model))[0] for _ in range(2)] == ["True True", "False False"]


@pytest.mark.network
def test_minilm_builds_from_its_onnx_file():
    hub = pytest.importorskip("huggingface_hub", reason="huggingface_hub is not installed")
    model = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    shapes = [
        f"--{bound}Shapes=input_ids:{shape},attention_mask:{shape},token_type_ids:{shape}"
        for bound, shape in (("min", "1x1"), ("opt", "8x64"), ("max", "16x128"))
    ]
    first, second = (tensoracle("build", model, *shapes, "--json").json for _ in range(2))
    assert (first["built"], second["built"], second["key"]) == (True, False, first["key"])
    assert first["size"] > 22_000_000 * 4
    assert "last_hidden_state" in tensoracle("cache", "show", first["path"]).out


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("Unique(x)", r"\(Unique, number 0\): it is not supported\.\n"),
        ("Mod(x, x)", r"\(Mod, number 0\): The fmod attribute is set to 0\."),
        ("Cast<to=8>(x)", r"\(Cast, number 0\): Unsupported data type for the Cast operator!\n  You can cut"),
    ],
)
def test_the_parsers_errors_come_without_its_source_code(tmp_path, node, words):
    path = written(tmp_path / "m.onnx", f"g (float[4] x) => (float[?] y) {{ y = {node} }}")
    with pytest.raises(BuildError, match=words):
        build_engine(from_onnx(path), name="m")
