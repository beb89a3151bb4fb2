"""Folders as transformers and diffusers leave them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tensoracle.core import MissingFileError, Weights, WeightsError

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
DIFFUSERS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def save(tmp_path):
    """Saves the tensors "a" and "b", all of one value: in one file, or in two with an index."""

    def write(value, *files, index=None):
        homes = {"a": files[0], "b": files[-1]}
        for file in files:
            save_file({name: np.full(1, value) for name in homes if homes[name] == file}, tmp_path / file)
        if index:
            (tmp_path / index).write_text(json.dumps({"weight_map": homes}))

    return write


def values(folder, **options):
    return {name: array.item() for name, array in Weights(folder, **options).items()}


@pytest.mark.parametrize("tag", ["fp16", "non_ema", "quantized", "v1.5"])
@pytest.mark.parametrize("plain_is_sharded", [False, True])
@pytest.mark.parametrize(
    ("files", "index"),
    [
        (["model.{}.safetensors"], None),
        ([f"model.{{}}-0000{n}-of-00002.safetensors" for n in (1, 2)], "model.safetensors.index.{}.json"),
        ([f"model-0000{n}-of-00002.{{}}.safetensors" for n in (1, 2)], "model.safetensors.{}.index.json"),
    ],
)
def test_a_variant_is_taken_only_when_asked(tmp_path, save, caplog, tag, plain_is_sharded, files, index):
    save(2, *(file.format(tag) for file in files), index=index and index.format(tag))
    assert values(tmp_path) == {"a": 2, "b": 2}
    save(1, *(SHARDS if plain_is_sharded else ["model.safetensors"]), index=plain_is_sharded and INDEX)
    assert (values(tmp_path), values(tmp_path, variant=tag)) == ({"a": 1, "b": 1}, {"a": 2, "b": 2})
    assert caplog.text == ""


def test_a_variant_that_is_absent_or_not_chosen_is_named(tmp_path, save):
    save(1, "model.fp16.safetensors")
    save(2, "model.bf16.safetensors")
    with pytest.raises(WeightsError, match=r"'bf16' and 'fp16'.*variant="):
        Weights(tmp_path)
    with pytest.raises(MissingFileError, match=r"no variant 'fp8'.*model.fp16"):
        Weights(tmp_path, variant="fp8")


@pytest.mark.parametrize("whole", ["model.safetensors", DIFFUSERS])
@pytest.mark.parametrize("gone", [1, 2])
def test_an_index_left_from_an_earlier_save_is_passed_over(tmp_path, save, caplog, whole, gone):
    save(1, *SHARDS, index=f"{whole}.index.json")
    for shard in SHARDS[:gone]:
        (tmp_path / shard).unlink()
    with pytest.raises(MissingFileError, match="which is missing"):
        Weights(tmp_path)
    save(2, whole)
    assert (values(tmp_path), caplog.text) == ({"a": 2, "b": 2}, "")


@pytest.mark.parametrize(
    ("index", "whole", "taken"),
    [
        (INDEX, "model.safetensors", "model.safetensors"),
        (f"{DIFFUSERS}.index.json", DIFFUSERS, f"{DIFFUSERS}.index.json"),
        (INDEX, "consolidated.safetensors", INDEX),
        (INDEX, "backup.safetensors", INDEX),
        (INDEX, "llama-3.1.safetensors", INDEX),
        ("llama-3.1.safetensors.index.json", "model.safetensors", "model.safetensors"),
    ],
)
def test_two_whole_checkpoints_get_a_warning_that_names_both(tmp_path, save, caplog, index, whole, taken):
    save(1, *SHARDS, index=index)
    save(2, whole)
    assert values(tmp_path)["a"] == (1 if taken == index else 2)
    (warning,) = caplog.messages
    assert f"'{taken}' is taken, and not '{whole if taken == index else index}'" in warning


def test_a_sharded_variant_does_not_hide_a_whole_one(tmp_path, save, caplog):
    shards = (shard.replace("model", "model.best") for shard in SHARDS)
    save(1, *shards, index="model.safetensors.index.best.json")
    save(2, "model.last.safetensors")
    assert values(tmp_path) == {"a": 1, "b": 1}
    assert "index.best.json' is taken, and not 'model.last.safetensors'" in caplog.text


def test_the_file_that_the_configuration_names_comes_first(tmp_path, save):
    save(1, "model.safetensors")
    save(2, "tuned.safetensors")
    (tmp_path / "config.json").write_text('{"transformers_weights": "tuned.safetensors"}')
    assert values(tmp_path) == {"a": 2, "b": 2}


def test_an_index_of_the_whole_file_is_one_checkpoint(tmp_path, save, caplog):
    save(1, "model.safetensors", index=INDEX)
    assert (values(tmp_path), caplog.text) == ({"a": 1, "b": 1}, "")


def test_files_that_add_tensors_are_taken_and_those_that_repeat_them_are_not(tmp_path, save, caplog):
    save(1, "model.safetensors")
    save(2, "model (1).safetensors")
    (tmp_path / "model.fp16.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    parts = ["head.safetensors", "model.2.safetensors", "encoder.fp16.safetensors", "v1.5.safetensors"]
    for part in parts:
        save_file({part: np.full(1, 3)}, tmp_path / part)
    assert values(tmp_path) == {"a": 1, "b": 1} | dict.fromkeys(parts, 3)
    assert "'model.safetensors' is taken, and not 'model (1).safetensors'." in caplog.text


@pytest.mark.parametrize("space", [b" ", b"\n\t\r ", b" " * 585])
def test_white_space_may_come_before_the_header(tmp_path, space):
    header = space + b'{"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}  '
    path = tmp_path / "w.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\1\2")
    assert Weights(path)["a"].tolist() == load_file(path)["a"].tolist() == [1, 2]


def test_a_tilde_expands_in_the_library_too(tmp_path, save, monkeypatch):
    from tensoracle.core import _native, digest_file

    monkeypatch.setenv("HOME", str(tmp_path))
    save(1, *SHARDS, index=INDEX)
    assert _native.open_weights(["~"]).names() == list(Weights(f"~/{INDEX}")) == ["a", "b"]
    assert digest_file(f"~/{INDEX}") == digest_file(tmp_path / INDEX)
