"""A model repository for Triton Inference Server: NAME/config.pbtxt and NAME/VERSION/model.plan."""

import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensoracle.cache.entries import SHORT_KEY, inspect_file
from tensoracle.cache.parcel import Parcel
from tensoracle.cache.triton_config import model_config
from tensoracle.core import ArgumentError, _native, digest_file
from tensoracle.core.atomic_file import atomic_write
from tensoracle.core.errors import file_errors

_log = logging.getLogger("tensoracle")
_PLAN = "model.plan"


@dataclass(frozen=True)
class TritonModel:
    """An exported entry. `name` is the model's, which is the entry's where a folder can have that."""

    name: str
    key: str
    version: int
    plan: Path


def _config_for(folder: Path, header: dict[str, Any]) -> str | None:
    """None if the one that is there was written for the same tensors. It stays, with any edits."""
    config, path = model_config(folder.name, header), folder / "config.pbtxt"
    stamp = f"# From tensoracle, for the signature {hashlib.sha256(config.encode()).hexdigest()[:16]}."
    with file_errors("read", path):
        if not path.exists():
            return f"{stamp}\n{config}"
        if stamp.encode() in path.read_bytes():
            return None
    raise ArgumentError(
        f"{os.fspath(path)!r} was not written for this engine's tensors and ranges. "
        "Remove that model's folder, or export to another repository."
    )


def _add_version(folder: Path, engine: Path) -> int:
    """The version that holds the plan. Triton may be polling, so a new one appears whole."""
    numbers = [int(name) for name in os.listdir(folder) if re.fullmatch("[1-9][0-9]*", name)]
    last = max(numbers, default=0)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
        staged, present = Path(scratch, "version"), folder / str(last) / _PLAN
        staged.mkdir()
        _native.open_entry(json.dumps({"path": os.fspath(engine), "will_load": False})).save_plan(
            staged / _PLAN
        )
        if present.is_file() and digest_file(present) == digest_file(staged / _PLAN):
            return last
        staged.rename(folder / str(last + 1))
    return last + 1


def _advise(name: str, identity: dict[str, Any], libraries: Sequence[Path]) -> None:
    needs = "Triton needs, for %r, --backend-config=tensorrt,%s"
    if libraries:
        _log.warning(needs, name, f'plugins="{";".join(os.fspath(path.absolute()) for path in libraries)}"')
    if identity["settings"].get("version_compatible"):
        _log.warning(needs, name, "version-compatible=true")
    if identity["backend"]["name"] == "tensorrt_rtx":
        _log.warning(
            "%r was built by TensorRT-RTX, whose plans Triton's TensorRT backend does not load; "
            "for that backend, build it with the server's version of TensorRT",
            name,
        )


def _write_model(folder: Path, parcel: Parcel, config: str | None) -> TritonModel:
    with file_errors("write", folder):
        folder.mkdir(parents=True, exist_ok=True)
        if config is not None:
            with atomic_write(folder / "config.pbtxt") as file:
                file.write(config.encode())
        for library in (file for file in parcel.files if file.name.endswith(".so")):
            with library.open() as source, atomic_write(folder / Path(library.name).name) as copy:
                shutil.copyfileobj(source, copy)
        version = _add_version(folder, parcel.files[-1].source)
    return TritonModel(folder.name, parcel.key, version, folder / str(version) / _PLAN)


def write_repository(repository: Path, parcels: Sequence[Parcel]) -> list[TritonModel]:
    by_folder: dict[Path, Parcel] = {}
    for parcel in parcels:
        folder = repository / re.sub(r"^\.|[^A-Za-z0-9_.-]", "_", parcel.name)
        if (other := by_folder.setdefault(folder, parcel)) is not parcel:
            raise ArgumentError(
                f"{other.key[:SHORT_KEY]} and {parcel.key[:SHORT_KEY]} would both be the model {folder.name!r}; "
                "give the key of one",
                kind="ambiguous",
            )
    headers = {
        folder: inspect_file(parcel.files[-1].source)["header"] for folder, parcel in by_folder.items()
    }
    configs = {folder: _config_for(folder, header) for folder, header in headers.items()}
    models = []
    for folder, parcel in by_folder.items():
        models.append(_write_model(folder, parcel, configs[folder]))
        identity = headers[folder]["identity"]
        _advise(folder.name, identity, [folder / f"{digest}.so" for digest in identity["plugins"]])
    return models
