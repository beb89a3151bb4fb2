"""Nothing that a module or its example holds is stored or shown, but for the weights."""

import argparse
import dataclasses
import enum
import functools
import logging
import os
import pathlib
import struct

import numpy as np
from torch_models import torch

from tensoracle.cache import Cache
from tensoracle.cache.command import main
from tensoracle.runtime import build_engine, from_torch

MARK, NUMBER, FRACTION = "s3cr3t", 7_919_151_331, 0.8675309125
SETTINGS = argparse.Namespace(scale=2.0, token=f"{MARK}-global", account=NUMBER)
TOKEN = f"{MARK}-constant"


@dataclasses.dataclass
class Account:
    password: str
    balance: float


class Tier(enum.Enum):
    GOLD = f"{MARK}-enum"


def note(label, module, arguments):
    assert label


class Holder(torch.nn.Module):
    shared = f"{MARK}-class"

    def __init__(self, key):
        super().__init__()
        self.embed, self.key, self.pin, self.rate = torch.nn.Embedding(256, 4), key, NUMBER, FRACTION
        self.embed.label = f"{MARK}-child"
        self.nested = {"a": [f"{MARK}-list", (NUMBER,)], "b": {f"{MARK}-set"}, "c": MARK.encode()}
        self.by_user = {f"{MARK}-key": 1, NUMBER: 2}
        self.account, self.tier = Account(f"{MARK}-field", FRACTION), Tier.GOLD
        self.path, self.array = pathlib.Path(f"/{MARK}-path"), np.array([NUMBER])
        self.closure = lambda: key
        self.register_forward_pre_hook(functools.partial(note, f"{MARK}-hook"))

    def forward(self, ids, pixels, user, options, greeting=f"{MARK}-default"):
        assert all([TOKEN, self.closure(), self.shared, f"{MARK}-literal", user, options])
        return self.embed(ids).sum(1) * (1 if os.environ.get("PLAIN") else SETTINGS.scale) + pixels


def test_marked_text_and_numbers_reach_no_file_and_no_log(
    tmp_path, private_cache, monkeypatch, caplog, capfd
):
    monkeypatch.setenv("DATABASE_PASSWORD", f"{MARK}-environment")
    caplog.set_level(logging.DEBUG, "tensoracle")
    ids, pixels = torch.tensor([list(f"{MARK}-sentence".encode())]), torch.full((1, 4), FRACTION)
    example = ids, pixels, f"{MARK}-argument", {"pin": NUMBER, "name": f"{MARK}-option"}
    remote, module = tmp_path / "remote", Holder(f"{MARK}-first").eval()
    remote.mkdir()
    build_engine(from_torch(module, example), name="m", remote=str(remote), push=True)
    module.key, module.by_user = f"{MARK}-second", {f"{MARK}-other": 1}
    entry = build_engine(from_torch(module, example), name="m")
    assert "attributes.key" in entry.reason
    Cache().export_archive(tmp_path / "all.toa", "m")
    for form in ([], ["--json"]):
        assert main(["show", entry.key, *form]) == 0

    written = {
        path: path.read_bytes()
        for top in (tmp_path, private_cache)
        for path in top.rglob("*")
        if path.is_file()
    }
    assert sum(path.suffix == ".engine" for path in written) == 3
    written["shown"] = "".join([caplog.text, entry.reason, *capfd.readouterr()]).encode()
    marks = {
        "text": MARK.encode(),
        "number": str(NUMBER).encode(),
        "number's bytes": struct.pack("<q", NUMBER),
        "fraction": str(FRACTION)[:8].encode(),
        "fraction's bytes": struct.pack("<d", FRACTION),
        "pixel": struct.pack("<f", FRACTION),
        **{f"ids as {dtype}": ids.numpy()[0, :4].astype(dtype).tobytes() for dtype in ("i8", "i4")},
    }
    assert [
        (place, name) for place, data in written.items() for name, mark in marks.items() if mark in data
    ] == []
