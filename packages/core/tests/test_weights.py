import gc
import json
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save, save_file

from tensoracle.core import ArgumentError, MissingFileError, MissingTensorError, Weights, WeightsError

DATA = Path(__file__).parent / "data"
DTYPES = {
    "BOOL": np.bool_, "U8": np.uint8, "I8": np.int8, "U16": np.uint16, "I16": np.int16, "U32": np.uint32, "I32": np.int32,
    "U64": np.uint64, "I64": np.int64, "F16": np.float16, "F32": np.float32, "F64": np.float64, "C64": np.complex64,
    "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz, "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz, "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}  # fmt: skip


def encode(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def tensor(dtype="F32", shape=(1,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": list(offsets)}


def open_bytes(folder, content):
    (folder / "w.safetensors").unlink(missing_ok=True)
    (folder / "w.safetensors").write_bytes(content)
    return Weights(folder / "w.safetensors")


@pytest.mark.parametrize("padding", [0, 1, 3])
@pytest.mark.parametrize(("name", "dtype"), DTYPES.items())
def test_every_dtype_is_read_aligned_wherever_it_lies(tmp_path, name, dtype, padding):
    values = np.array([[1, 2, 4], [8, 1, 2]]).astype(dtype)
    content = encode(
        json.dumps({"t": tensor(name, (2, 3), (0, values.nbytes))}).encode() + b" " * padding,
        values.tobytes(),
    )
    assert safetensors.deserialize(content)[0][1]["dtype"] == name
    found = open_bytes(tmp_path, content)["t"]
    assert (found.dtype, found.shape, found.tobytes()) == (values.dtype, (2, 3), values.tobytes())
    assert found.flags.aligned
    assert not found.flags.writeable


def test_packed_floats_are_unpacked(tmp_path):
    header = {"four": tensor("F4", (4,), (0, 2)), "six": tensor("F6_E2M3", (4,), (2, 5))}
    six = (0b001000 | 0b010000 << 6 | 0b101000 << 12 | 0b011111 << 18).to_bytes(3, "little")
    weights = open_bytes(tmp_path, encode(header, bytes([0x42, 0xF7]) + six))
    assert weights["four"].astype(float).tolist() == [1, 2, 6, -6]
    assert weights["six"].astype(float).tolist() == [1, 2, -1, 7.5]
    assert weights.raw("four").tolist() == [0x42, 0xF7]


@pytest.mark.parametrize("name", ["read_bf16", "read_fp8", "read_scalar_and_empty"])
def test_files_from_torch_are_read_as_safetensors_reads_them(name):
    path = DATA / f"{name}.safetensors"
    expected = {
        key: (DTYPES[t["dtype"]], tuple(t["shape"]), bytes(t["data"]))
        for key, t in safetensors.deserialize(path.read_bytes())
    }
    assert {
        key: (array.dtype, array.shape, array.tobytes()) for key, array in Weights(path).items()
    } == expected


def test_an_array_is_a_view_of_the_file_and_outlives_the_mapping_object(tmp_path):
    save_file({"t": np.arange(1000.0)}, tmp_path / "w.safetensors", {"format": "np"})
    weights = Weights(tmp_path)
    array = weights["t"]
    assert (weights.metadata, weights.files) == ({"format": "np"}, [tmp_path / "w.safetensors"])
    del weights
    gc.collect()
    ranges = [
        line.split()[0].split("-")
        for line in Path("/proc/self/maps").read_text().splitlines()
        if str(tmp_path) in line
    ]
    assert any(int(start, 16) <= array.ctypes.data < int(end, 16) for start, end in ranges)
    assert array.sum() == 499500
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True


@pytest.mark.parametrize(
    ("content", "kind", "message"),
    [
        (DATA / "read_truncated.safetensors", "truncated", "is incomplete"),
        (DATA / "read_lfs_pointer.safetensors", "lfs_pointer", "git lfs pull"),
        (DATA / "read_nul_padded_header.safetensors", "padding", "invalid header padding"),
        (DATA / "plain_state_dict.pth", "pytorch", "tensoracle convert"),
        (DATA / "legacy_non_zip.bin", "pytorch", "tensoracle convert"),
        (b"", "empty", "is empty"),
        (b"\x10\0\0", "truncated", "ends inside its header"),
        (b"<!DOCTYPE html><html>", "foreign", "web page"),
        (encode({"t": tensor()}, bytes(7)), "trailing", "3 trailing bytes"),
        (encode({"t": tensor(), "u": tensor()}, bytes(4)), "layout", "overlapping"),
        (encode({"t": tensor(offsets=(4, 8))}, bytes(8)), "layout", "gap before tensor 't'"),
        (encode({"t": tensor(shape=(2,))}, bytes(4)), "size", r"do not hold F32 \(2,\)"),
        (encode({"t": tensor(shape=(2**62, 2**62), offsets=(0, 0))}), "size", "do not hold"),
        (encode({"t": tensor(shape=(-1,))}, bytes(4)), "malformed", "no valid shape"),
        (encode({"t": tensor("float32")}, bytes(4)), "dtype", "unknown type 'float32'"),
        (encode({"__metadata__": {"a": 1}}), "malformed", "must be string"),
        (encode(b'{"t": {}, "t": {}}'), "duplicate", "names 't' twice"),
        (encode(b'{"t": ' + b"[" * 10**6), "limit", "nests deeper than 32"),
        (struct.pack("<Q", 10**9) + b"{}", "limit", "the limit is 100000000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_of_bad_file_has_its_own_message(tmp_path, content, kind, message):
    with pytest.raises(WeightsError, match=message) as raised:
        open_bytes(tmp_path, content.read_bytes() if isinstance(content, Path) else content)
    assert raised.value.kind == kind
    assert "w.safetensors" in str(raised.value)


def test_a_header_size_that_looks_like_a_pickle_is_still_safetensors(tmp_path):
    assert len(open_bytes(tmp_path, encode(b"{}".ljust(0x0280)))) == 0


@pytest.fixture
def sharded(tmp_path):
    for name in "ab":
        save_file({f"bert.layer.{name}.weight": np.ones(2)}, tmp_path / f"{name}.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(
        json.dumps({"weight_map": {f"bert.layer.{name}.weight": f"{name}.safetensors" for name in "ab"}})
    )
    return index


def test_an_index_a_folder_and_a_list_give_the_same_tensors(sharded):
    folder = sharded.parent
    (folder / "._a.safetensors").write_bytes(b"resource fork")
    names = ["bert.layer.a.weight", "bert.layer.b.weight"]
    assert (
        list(Weights(sharded))
        == list(Weights([folder / "b.safetensors", str(folder / "a.safetensors"), folder]))
        == names
    )
    save_file({names[0]: np.ones(2)}, folder / "consolidated.safetensors")
    assert list(Weights(folder)) == names
    sharded.unlink()
    with pytest.raises(
        WeightsError, match=r"'bert.layer.a.weight' is in both .*a.safetensors' and .*consolidated"
    ):
        Weights(folder)


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"x": "c.safetensors"}, "'c.safetensors', which is missing"),
        ({"x": "../a.safetensors"}, "outside its folder"),
        ({"x": "a.safetensors"}, "puts tensor 'x' in"),
        ({}, "names no shard"),
        ([], "malformed"),
    ],
)
def test_a_bad_index_is_refused(sharded, weight_map, message):
    sharded.write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ValueError, match=message):
        Weights(sharded)


def test_paths_that_hold_no_weights_are_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(MissingFileError, match=r"no .safetensors file. Convert its PyTorch checkpoint"):
        Weights(tmp_path)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        Weights(tmp_path / "nowhere")
    with pytest.raises(ArgumentError, match="a path or a list of paths, not dict"):
        Weights({"t": np.ones(1)})


def test_a_missing_name_suggests_the_nearest(sharded):
    weights = Weights(sharded)
    for wrong in ("bert.layer.b.wieght", "layer.b.weight"):
        with pytest.raises(MissingTensorError, match=r"nearest names are 'bert\.layer\.b\.weight'"):
            weights[wrong]
    assert weights.get("absent") is None
    assert 3 not in weights


VALID = save(
    {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.zeros((0, 2), np.int8), "c": np.array(True)},
    {"k": "v"},
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.integers(0, len(VALID) - 1), st.sampled_from(b'0123489-,"[]{} FI\0\xff')), max_size=3
    ),
    st.integers(0, 40),
)
def test_a_mutated_file_is_accepted_only_if_safetensors_reads_the_same(tmp_path_factory, edits, cut):
    content = bytearray(VALID if cut > 8 else VALID[: len(VALID) - cut])
    for position, byte in edits:
        content[position % len(content)] = byte
    try:
        expected = {
            name: (item["shape"], bytes(item["data"]))
            for name, item in safetensors.deserialize(bytes(content))
        }
    except safetensors.SafetensorError:
        expected = None
    try:
        found = {
            name: (list(a.shape), a.tobytes())
            for name, a in open_bytes(tmp_path_factory.getbasetemp(), content).items()
        }
    except WeightsError:
        found = None
    assert found == expected
