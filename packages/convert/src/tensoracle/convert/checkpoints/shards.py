"""Sharded checkpoints: a JSON index whose `weight_map` gives each tensor's file."""

import json
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from tensoracle.convert.checkpoints import limits
from tensoracle.convert.checkpoints.errors import CheckpointError, damaged, quote
from tensoracle.convert.checkpoints.formats import Format, identify
from tensoracle.convert.checkpoints.tree import Checkpoint, Object


def _read_weight_map(index: Path) -> dict[str, str]:
    if index.stat().st_size > limits.INDEX_BYTES:
        raise limits.exceeded(f"{quote(index)} is an index of over {limits.INDEX_BYTES >> 20} MiB")
    try:
        weight_map = json.loads(index.read_bytes()).get("weight_map")
    except (ValueError, RecursionError, AttributeError) as error:
        raise damaged(index, f"it is not a valid JSON object ({error})") from None
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise CheckpointError(
            f'{quote(index)} has no "weight_map" from names to files; name the *.index.json or the checkpoint',
            kind="index",
        )
    return weight_map


def _locate(index: Path, shard: str) -> Path:
    relative = PurePosixPath(shard)
    if not shard.isprintable() or not relative.parts or relative.is_absolute() or ".." in relative.parts:
        raise CheckpointError(
            f"{quote(index)} names the shard {quote(shard)}, which is not inside its folder; "
            "put the shards beside the index, and name them so",
            kind="index",
        )
    path = index.parent / relative
    if not os.path.exists(path):
        raise CheckpointError(
            f"the shard {quote(path)} is missing; fetch every file that {quote(index.name)} names",
            kind="missing_shard",
        )
    target = path.resolve()
    # The Hugging Face cache links each file of a snapshot into its `blobs` folder.
    if not target.is_relative_to(index.parent.resolve()) and "blobs" not in target.parts[-3:-1]:
        raise CheckpointError(
            f"the shard {quote(path)} is a link to {quote(target)}, which is not inside the index's folder; "
            "copy the file there",
            kind="index",
        )
    return path


def load_shards(index: Path, load: Callable[[Path, Format], Checkpoint]) -> Checkpoint:
    """The content of every shard as one mapping. Where shards share a name, the index decides."""
    weight_map = _read_weight_map(index)
    paths = {shard: _locate(index, shard) for shard in sorted(set(weight_map.values()))}
    pairs: list[tuple[object, object]] = []
    keys: dict[Path, set[str]] = {}
    checksummed = True
    for path in dict.fromkeys(paths.values()):
        if (form := identify(path)) == "index":
            raise CheckpointError(f"the shard {quote(path)} is JSON, not a checkpoint", kind="index")
        shard = load(path, form)
        if not isinstance(shard.root, Object) or shard.root.pairs is None:
            raise CheckpointError(
                f"the shard {quote(path)} is not a state dict; save it as one", kind="index"
            )
        checksummed &= shard.checksummed
        keys[path] = {key for key, _ in shard.root.pairs if isinstance(key, str)}
        for key, value in shard.root.pairs:
            if isinstance(key, str) and key in weight_map and paths[weight_map[key]] != path:
                value = Object(f"a copy in {path.name}, which the index does not use", value)
            pairs.append((key, value))
    for name, shard_name in weight_map.items():
        present = keys[paths[shard_name]]
        if name not in present and name.partition(".")[0] not in present:
            raise CheckpointError(
                f"{quote(index)} puts {quote(name)} in {quote(shard_name)}, which does not have it; "
                "fetch the index and the shards from the same revision",
                kind="index",
            )
    return Checkpoint(Object("dict", pairs=pairs), (index, *keys), checksummed)
