"""Loading an engine that exists, with no graph and no builder."""

import os
from collections.abc import Iterable, Sequence

from tensoracle.core import (
    ArgumentError,
    MissingFileError,
    _native,
)
from tensoracle.core.weights import PathLike, path_list
from tensoracle.runtime.backend.library import active_backend
from tensoracle.runtime.backend.plugins import register_plugins
from tensoracle.runtime.declaring.options import DeclaredIo, Inputs, parse_profiles
from tensoracle.runtime.declaring.request import encode_cache, encode_profiles, to_json
from tensoracle.runtime.opening.refitting import allow_refits
from tensoracle.runtime.resolving import loading
from tensoracle.runtime.running.engine import Engine


def _refuse_other_than_engine(path: str) -> None:
    if path.endswith(".onnx"):
        raise ArgumentError(
            f"{path!r} is a model, not an engine; call open_engine(from_onnx({path!r}), name=...)"
        )
    if os.sep not in path and not path.endswith((".engine", ".plan")) and not os.path.isfile(path):
        raise MissingFileError(
            f"there is no engine file {path!r}; for the cached engine of that name, call load_engine(name={path!r})"
        )


def load_engine(
    path: PathLike | None = None,
    *,
    name: str | None = None,
    key: str | None = None,
    latest: bool = False,
    io: DeclaredIo | None = None,
    plugins: PathLike | Iterable[PathLike] = (),
    device: int | None = None,
    cache_dir: PathLike | None = None,
    cache_layers: PathLike | Iterable[PathLike] | None = None,
) -> Engine:
    """Loads one engine file, with no graph, weights or builder: by `path`, or from the cache by `name` or `key`.

    The start of a key is enough. A name or key must single out one entry that this GPU and backend can load; with
    `latest`, the last of them to be built is taken.
    `plugins` are registered first, for libraries that are neither in the cache nor where they were at build time.

    Raises CorruptEngineError, IncompatibleEngineError, CacheMissError, or SignatureError if `io` does not match.
    """
    if (path is None) == (name is None and key is None):
        raise ArgumentError("give either a path, or a name or key")
    if path is not None:
        _refuse_other_than_engine(path_list([path], "path")[0])
    chosen = loading.start_cuda(device)
    query = encode_cache(cache_dir, cache_layers) | {"name": name, "key": key, "device": chosen}
    query["latest"] = bool(latest)
    query |= (
        {"backend": active_backend().describe()} if path is None else {"path": path_list([path], "path")[0]}
    )
    native = _native.open_entry(to_json(query))
    register_plugins(plugins)
    return allow_refits(loading.load(native, chosen, io), {})


def load_plan(
    path: PathLike,
    *,
    io: DeclaredIo | None = None,
    plugins: PathLike | Iterable[PathLike] = (),
    value_ranges: Inputs | Sequence[Inputs] | None = None,
    allow_host_code: bool = False,
    device: int | None = None,
    cache_dir: PathLike | None = None,
    cache_layers: PathLike | Iterable[PathLike] | None = None,
) -> Engine:
    """Loads a bare TensorRT plan, such as trtexec and Polygraphy save. It has no checksum: damage can go unnoticed.

    Compiled kernels are kept in the cache, under the plan's digest. `value_ranges` gives the Range of each shape
    tensor's values, where TensorRT does not report it. `allow_host_code` lets a version-compatible plan run the code
    that it carries.

    Raises CorruptEngineError for a file that is no plan, LoadError, or SignatureError if `io` does not match.
    """
    file = path_list([path], "path")[0]
    chosen = loading.start_cuda(device)
    query = encode_cache(cache_dir, cache_layers) | {
        "plan": file,
        "backend": active_backend().describe(),
        "value_ranges": encode_profiles(parse_profiles(value_ranges)),
        "allow_host_code": bool(allow_host_code),
    }
    native = _native.open_entry(to_json(query))
    register_plugins(plugins)
    return allow_refits(loading.load(native, chosen, io), {})
