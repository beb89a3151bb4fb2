"""Layouts, containers and casts, against NumPy and exact arithmetic."""

import argparse
import collections
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest

from tensoracle.convert import LeftOut, pth_to_safetensors
from tensoracle.convert.checkpoints import elements, records

FORMS = [
    *({"protocol": protocol, "legacy": legacy} for protocol in range(6) for legacy in (False, True)),
    {"compression": zipfile.ZIP_DEFLATED},
    {"compression": zipfile.ZIP_DEFLATED, "zip64": True},
    {"zip64": True},
    {"order": "big"},
]


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_random_overlapping_views_keep_their_bits_in_every_form(forge, monkeypatch, form):
    # Small pieces put their edges inside the views, and send the wider ones through a mapping.
    monkeypatch.setattr(records, "CHUNK", 256)
    monkeypatch.setattr(records, "_LARGEST_READ", 300)
    monkeypatch.setattr(records, "_HUGE_RECORD", 10_000)
    monkeypatch.setattr(elements, "_GATHER_BYTES", 96)
    random, content, expected = np.random.default_rng(FORMS.index(form)), {}, {}
    for dtype in ("u1", "f2", "f4", "i8", "c8"):
        base = np.frombuffer(random.bytes(2000 * np.dtype(dtype).itemsize), dtype)
        storage = forge.storage(base)
        for number in range(16):
            shape = tuple(random.integers(0, 8, random.integers(0, 4)).tolist())
            strides = tuple(random.integers(0, 40, len(shape)).tolist())
            if number % 3 == 0:
                strides = np.empty(shape, "u1").strides
            offset = int(random.integers(0, 1000))
            content[f"{dtype}.{number}"] = forge.view(storage, offset, shape, strides)
            view = np.lib.stride_tricks.as_strided(base[offset:], shape, [s * base.itemsize for s in strides])
            expected[f"{dtype}.{number}"] = (list(shape), view.tobytes())
    pth_to_safetensors(forge.save(content, **form), forge.output, strict=True)
    assert {name: tensor[1:] for name, tensor in forge.read().items()} == expected


def test_lazy_negation_and_conjugation_are_applied(forge):
    reals, complexes, integers = np.array([0.0, -1.5], "f2"), np.array([1 + 2j, -3j], "c8"), np.array([5, -7])
    cases = {
        "real": (reals, {"neg": True}, -reals),
        "integer": (integers, {"neg": True}, -integers),
        "conj": (complexes, {"conj": True}, complexes.conj()),
        "both": (complexes, {"neg": True, "conj": True}, -complexes.conj()),
    }
    forge.convert({name: forge.tensor(array, flags) for name, (array, flags, _) in cases.items()})
    assert {name: t[2] for name, t in forge.read().items()} == {
        name: c[2].tobytes() for name, c in cases.items()
    }


class Settings(dict):
    pass


@pytest.mark.parametrize("protocol", range(6))
def test_mappings_of_any_class_are_followed_and_the_rest_is_reported(forge, capsys, monkeypatch, protocol):
    tensor = forge.tensor()
    monkeypatch.setattr(Settings, "__module__", "not_installed")
    forge.named("not_installed.Other")
    forge.modules["not_installed"].Settings = Settings
    content = {
        "ordered": collections.OrderedDict(w=tensor),
        "default": collections.defaultdict(
            list, w=forge.call("torch._utils._rebuild_parameter", tensor, True, {})
        ),
        "user": collections.UserDict(w=tensor),
        "custom": Settings({"gewicht\u00e4": tensor}),
        "optimizer": {"state": {0: {"step": tensor, "mean": tensor}, 1: {"step": tensor}}},
        "args": argparse.Namespace(
            bias=tensor, tags={"a"}, frozen=frozenset("b"), raw=bytearray(3), big=2**80
        ),
        "best": np.float32(0.5),
        "history": [0.5, None, np.arange(3), (tensor,)],
        "trainer": forge.call("not_installed.Trainer", b"\xff"),
    }
    result = pth_to_safetensors(forge.save(content, protocol=protocol), forge.output)
    assert set(forge.read()) == {"ordered.w", "default.w", "user.w", "custom.gewicht\u00e4"}
    assert result.left_out == (
        LeftOut("optimizer.state", "2 entries whose keys are not text", 3),
        LeftOut("args", "argparse.Namespace", 1),
        LeftOut("best", "NumPy scalar"),
        LeftOut("history", "list", 1),
        LeftOut("trainer", "not_installed.Trainer"),
    )
    assert "args: argparse.Namespace, holding 1 tensor\n" in capsys.readouterr().err


def test_the_output_is_aligned_and_independent_of_the_order_of_keys(forge):
    content = {
        "a": forge.tensor(np.ones(3, "u1")),
        "b": forge.tensor(np.ones(3, "f2")),
        "c": forge.tensor([7.5]),
    }
    forge.convert(content)
    first = forge.output.read_bytes()
    forge.convert(dict(reversed(content.items())))
    assert forge.output.read_bytes() == first
    assert first.index(np.float64(7.5).tobytes()) % 8 == first.index(np.ones(3, "f2").tobytes()) % 2 == 0


def test_select_follows_dotted_keys_and_skips_what_lies_outside(forge):
    broken = forge.call("torch._utils._rebuild_sparse_tensor")
    content = {"net": {"enc.w": forge.tensor(), "enc": {"b": forge.tensor()}, "encoder": broken}, "n": 1}
    content["loop"] = content
    assert [t.name for t in forge.convert(content, select="net.enc", strict=True).tensors] == ["w", "b"]
    assert [t.name for t in forge.convert(content, select="net.enc.b").tensors] == ["b"]


@pytest.mark.parametrize("source", ["f4", "f8"])
@pytest.mark.parametrize("target", ["float16", "bfloat16"])
def test_casts_round_to_nearest_even_around_every_midpoint(forge, source, target):
    bits = np.arange(np.array(ml_dtypes.finfo(target).max, target).view("u2"), dtype="u2")
    middle = ((bits.view(target).astype("f8") + (bits + 1).view(target).astype("f8")) / 2).astype(source)
    values = np.stack([np.nextafter(middle, 0), middle, np.nextafter(middle, np.inf)])
    expected = np.stack([bits, bits + bits % 2, bits + 1])
    content = {"plus": forge.tensor(values), "minus": forge.tensor(-values), "ids": forge.tensor([70000])}
    assert forge.convert(content, dtype=target).overflows == {}
    written = forge.read()
    assert written["plus"][2] == expected.tobytes()
    assert written["minus"][2] == (expected | 0x8000).tobytes()
    assert written["ids"][0] == "I64"


def test_overflow_is_counted_reported_and_refused_when_strict(forge, capsys):
    content = {
        "w": forge.tensor([65519.0, 65520.0, -1e300, np.inf, np.nan]),
        "half": forge.tensor(np.ones(1, "f2")),
    }
    assert forge.convert(content, dtype="float16").overflows == {"w": 2}
    np.testing.assert_equal(
        np.frombuffer(forge.read()["w"][2], "f2"), [65504, np.inf, -np.inf, np.inf, np.nan]
    )
    assert "overflowed float16 and are now infinite:\n  w: 2" in capsys.readouterr().err
    for dtype in ("bfloat16", "float32"):
        assert forge.convert(content, dtype=dtype, quiet=True).overflows == {"w": 1}
    assert capsys.readouterr().err == ""
    assert forge.read()["half"] == ("F32", [1], np.float32(1).tobytes())
    assert forge.refusal(forge.path, dtype="float16", strict=True).kind == "overflow"


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_large_tensor_is_streamed(forge, compression):
    forge.save({"w": forge.tensor(np.zeros(96 << 20, "u1"))}, compression=compression)
    script = """
import re, sys
from tensoracle.convert import pth_to_safetensors
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
assert pth_to_safetensors(*sys.argv[1:]).size > 96 << 20
print(peak() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script, forge.path, forge.output])) < 24 * 1024
    for path in (forge.path, forge.output):
        path.unlink()
