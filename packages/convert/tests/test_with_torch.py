"""torch as the oracle: whatever torch.save wrote must come out as torch itself reads it."""

import argparse
import collections
import random
import shutil

import pytest

from tensoracle.convert import pth_to_safetensors

torch = pytest.importorskip("torch", minversion="2.6", reason="needs torch; `nox -s torch` installs it")
library = pytest.importorskip("safetensors.torch")
nn = torch.nn

NAMES = (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64 "
    "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
)
DTYPES = [getattr(torch, name) for name in NAMES.split() if hasattr(torch, name)]


def check(forge, tensors):
    """The output must equal what safetensors' own writer makes of torch's own copies."""
    oracle = forge.output.with_name("oracle.safetensors")
    resolved = {name: t.detach().resolve_conj().resolve_neg().cpu() for name, t in tensors.items()}
    library.save_file(
        {name: t.clone(memory_format=torch.contiguous_format) for name, t in resolved.items()}, oracle
    )
    assert forge.read() == forge.read(oracle)


def generated(seed, device="cpu"):
    choose, tensors = random.Random(seed), {}
    torch.manual_seed(seed)
    for dtype in DTYPES:
        base = (
            torch.randint(0, 2 if dtype == torch.bool else 256, (4096,), dtype=torch.uint8)
            .to(device)
            .view(dtype)
        )
        tensors[f"{dtype}.whole"] = base
        for number in range(4):
            shape = [choose.randrange(6) for _ in range(choose.randrange(5))]
            strides = [choose.randrange(20) for _ in shape]
            tensors[f"{dtype}.{number}"] = base.as_strided(shape, strides, choose.randrange(100))
    waves = torch.randn(3, 4, dtype=torch.complex64).to(device)
    return tensors | {"conj": waves.conj().T, "neg": waves.clone().conj().imag}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", range(6))
def test_generated_checkpoints(forge, protocol, zipped):
    tensors = generated(protocol)
    torch.save(tensors, forge.path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert pth_to_safetensors(forge.path, forge.output, strict=True).checksums_verified == zipped
    check(forge, tensors)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_memory_and_both_readers_give_the_same_bytes(forge, device):
    tensors = generated(9, device) | {"large": torch.randn(1100, 1200, device=device)}
    tensors["transposed"] = tensors["large"].T
    torch.save(tensors, forge.path)
    outputs = set()
    for source, use_torch in [(tensors, False), (forge.path, False), (forge.path, True)]:
        pth_to_safetensors(source, forge.output, use_torch=use_torch)
        outputs.add(forge.output.read_bytes())
    on_host = generated(9) | {name: tensors[name].cpu().contiguous() for name in ("large", "transposed")}
    pth_to_safetensors(on_host, forge.output)
    assert len(outputs | {forge.output.read_bytes()}) == 1


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no float4")
def test_packed_float4(forge):
    tensors = {"w": torch.arange(12, dtype=torch.uint8).reshape(3, 4).view(torch.float4_e2m1fn_x2)}
    torch.save(tensors, forge.path)
    pth_to_safetensors(forge.path, forge.output, dtype="float16")
    assert forge.read() == {"w": ("F4", [3, 8], bytes(range(12)))}
    assert library.load_file(forge.output)["w"].shape == (3, 4)


def language_model():
    layer = nn.TransformerEncoderLayer(16, 2, 32)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(50, 16), encoder, nn.Linear(16, 50))
    model[2].weight = model[0].weight
    return model, torch.randint(50, (5, 2))


def image_model():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 4, 3))
    return nn.Sequential(*layers).to(memory_format=torch.channels_last), torch.randn(2, 3, 8, 8)


def recurrent_model():
    return nn.LSTM(4, 8, 2, bidirectional=True), torch.randn(3, 2, 4)


@pytest.mark.parametrize("make", [language_model, image_model, recurrent_model])
def test_a_training_checkpoint_restores_its_model(forge, make):
    model, inputs = make()
    optimizer = torch.optim.AdamW(model.parameters())
    model(inputs)[0].square().sum().backward()
    optimizer.step()
    state = (
        nn.DataParallel(model).cpu().state_dict(keep_vars=True)
        if make is language_model
        else model.state_dict()
    )
    torch.save(
        {"model": state, "optimizer": optimizer.state_dict(), "args": argparse.Namespace(lr=1)}, forge.path
    )
    left_out = {
        entry.name: entry.tensor_count for entry in pth_to_safetensors(forge.path, forge.output).left_out
    }
    assert left_out == {"optimizer.state": 3 * len(optimizer.state), "optimizer.param_groups": 0, "args": 0}
    pth_to_safetensors(forge.path, forge.output, select="model", strip_prefix="module.", strict=True)
    check(forge, model.state_dict())
    restored, _ = make()
    restored.load_state_dict(library.load_file(forge.output))
    assert torch.equal(restored.eval()(inputs)[0], model.eval()(inputs)[0])


@pytest.mark.parametrize("target", ["float16", "bfloat16", "float32"])
def test_casts_match_torch(forge, target):
    values = torch.randn(300, 300) * torch.logspace(-9, 5, 300)
    tensors = {str(dtype): values.to(dtype).T for dtype in (torch.float32, torch.float16, torch.bfloat16)}
    tensors["float8"] = values.clamp(-400, 400).to(torch.float8_e4m3fn)
    result = pth_to_safetensors(tensors, forge.output, dtype=target)
    cast = {name: tensor.to(getattr(torch, target)) for name, tensor in tensors.items()}
    check(forge, cast)
    overflows = {name: int((cast[name].isinf() & t.float().isfinite()).sum()) for name, t in tensors.items()}
    assert result.overflows == {name: count for name, count in overflows.items() if count}


def test_tensors_with_attributes(forge):
    tensors = {"parameter": nn.Parameter(torch.randn(3)), "buffer": nn.Buffer(torch.randn(3))}
    tensors["parameter"].note = "hello"
    torch.save(tensors, forge.path)
    pth_to_safetensors(forge.path, forge.output, strict=True)
    check(forge, tensors)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: torch.eye(2).to_sparse_csr(), "sparse"),
        (lambda: torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.quint8), "quantized"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.empty(2, device="meta"), "no_data"),
        (nn.UninitializedParameter, "no_data"),
        (lambda: torch.ones(2, dtype=torch.complex32), "dtype"),
    ],
)
def test_what_cannot_be_written_is_named_from_files_and_from_memory(forge, make, kind):
    content = {"culprit": make()}
    torch.save(content, forge.path)
    legacy = forge.path.with_name("legacy.pt")
    torch.save(content, legacy, _use_new_zipfile_serialization=False)
    for source in (forge.path, legacy, content):
        error = forge.refusal(source)
        assert (error.kind, "'culprit'" in str(error)) == (kind, True), error


def test_cycles_freed_storages_and_models_in_memory(forge):
    cyclic, freed = {}, torch.ones(4)
    cyclic["self"] = cyclic
    freed.untyped_storage().resize_(0)
    assert [forge.refusal(source).kind for source in (cyclic, {"w": freed})] == ["cycle", "no_data"]
    with pytest.raises(ValueError, match=r"model\.state_dict"):
        pth_to_safetensors(nn.Linear(1, 1), forge.output)


def test_archives_without_checksums_or_without_data(forge):
    tensors = {"w": torch.randn(64)}
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(tensors, forge.path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert not pth_to_safetensors(forge.path, forge.output).checksums_verified
    check(forge, tensors)
    with torch.serialization.skip_data():
        torch.save(tensors, forge.path)
    assert forge.refusal(forge.path).kind == "no_data"


@pytest.mark.parametrize("use_torch", [False, True])
def test_an_archive_that_was_unzipped_and_zipped_again(forge, tmp_path, use_torch):
    tensors = generated(3)
    torch.save(tensors, forge.path)
    shutil.unpack_archive(forge.path, tmp_path / "unzipped", "zip")
    again = shutil.make_archive(tmp_path / "again", "zip", tmp_path / "unzipped")
    pth_to_safetensors(again, forge.output, use_torch=use_torch)
    check(forge, tensors)


def test_use_torch_reads_what_the_caller_allows_and_no_more(forge):
    tensors = {"w": torch.randn(3)}
    torch.save(collections.ChainMap(tensors), forge.path)
    assert forge.refusal(forge.path).kind == "no_tensors"
    refused = forge.refusal(forge.path, use_torch=True)
    assert (refused.kind, "ChainMap" in str(refused), "weights_only" in str(refused)) == (
        "torch_refused",
        True,
        False,
    )
    with torch.serialization.safe_globals([collections.ChainMap]):
        pth_to_safetensors(forge.path, forge.output, use_torch=True)
    check(forge, tensors)


def test_use_torch_checks_the_checksums_and_the_version(forge, monkeypatch):
    torch.save({"w": torch.full((64,), 65, dtype=torch.uint8)}, forge.path)
    forge.path.write_bytes(forge.path.read_bytes().replace(b"A" * 64, b"A" * 63 + b"C"))
    assert forge.refusal(forge.path, use_torch=True).kind == "checksum"
    monkeypatch.setattr(torch, "__version__", "2.5.1+cpu")
    assert "2.6 or later" in str(forge.refusal(forge.path, use_torch=True))


def detector():
    """With what a state dict omits, repeats and renames."""
    shared = nn.Linear(2, 2, bias=False)
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), shared, shared, nn.LSTM(2, 2), nn.ReLU())
    model.append(nn.ParameterList([nn.Parameter(torch.randn(3))]))
    model.append(nn.ModuleDict({"head": nn.utils.spectral_norm(nn.Linear(2, 2)), "absent": None}))
    model[0].register_buffer("anchors", torch.randn(3), persistent=False)
    model[0].register_buffer("unset", None)
    model[0].stride_tensor = torch.ones(3)
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("protocol", "zipped"), [(1, True), (2, False), (2, True), (4, True)])
def test_a_pickled_module_gives_its_state_dict(forge, protocol, zipped):
    model = detector()
    content = {"epoch": 3, "ema": model, "best_fitness": torch.ones(1)}
    torch.save(content, forge.path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    for source in (forge.path, content):
        pth_to_safetensors(source, forge.output, select="ema", strict=True)
        check(forge, model.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_a_traced_module_converts_and_a_quantized_one_is_refused(forge):
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
    torch.save(traced, forge.path)
    pth_to_safetensors(forge.path, forge.output)
    check(forge, traced.state_dict())
    for layer in (torch.ao.nn.quantized.Linear(2, 2), torch.ao.nn.quantized.Conv2d(1, 1, 1)):
        content = {"model": nn.Sequential(nn.LayerNorm(2), layer)}
        torch.save(content, forge.path)
        assert [forge.refusal(source).kind for source in (forge.path, content)] == ["quantized"] * 2


@pytest.mark.filterwarnings("ignore")
def test_the_way_out_of_a_distributed_checkpoint_works(forge, tmp_path, monkeypatch):
    import torch.distributed.checkpoint.format_utils

    monkeypatch.chdir(tmp_path)
    tensors = nn.Linear(2, 3).state_dict()
    torch.distributed.checkpoint.save(tensors, checkpoint_id=tmp_path / "step", no_dist=True)
    eval(str(forge.refusal(tmp_path / "step")).split("`")[1])
    pth_to_safetensors("whole.pt", forge.output)
    check(forge, tensors)
