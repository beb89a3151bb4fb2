"""`debug`. The search is imported at its first call."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tensoracle.core import FileError, NoGpuError, describe_gpu
from tensoracle.core.paths import PathLike, user_path
from tensoracle.runtime.debugging.diagnosis import Diagnosis
from tensoracle.runtime.declaring.options import check_keywords, plain_option
from tensoracle.runtime.graphs.references import parse_tolerance


def require_gpu(device: int | None) -> None:
    """Before an export or a build has taken its time."""
    try:
        describe_gpu(plain_option("device", device))
    except NoGpuError as error:
        raise NoGpuError(f"debugging runs engines, which needs a GPU, but {error}") from None


def debug(
    graph: Any,
    given: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    /,
    *,
    cure: bool = True,
    fault_dir: PathLike | None = ".",
    **options: Any,
) -> Diagnosis:
    """Runs the engine of `graph` beside a reference, and finds the first node that goes wrong, why, and the cure.

    `graph` and `options` are as for `open_engine`, but `name` and the sizes may be left out. The second argument is
    the inputs by name, or a list of such; by default a module's example, or made-up ones for an ONNX model.
    `tolerance` says what is wrong. A model that shows a fault of TensorRT's is written into `fault_dir`, unless that
    is None. The cache is neither read nor written.

    Raises ArgumentError, NoGpuError, and BuildError if the model itself cannot be built or run by the reference.
    """
    from tensoracle.runtime.debugging.search import Search
    from tensoracle.runtime.debugging.subjects import prepare
    from tensoracle.runtime.debugging.trial_engines import TrialEngines

    named: Any = {"name": "model"} | options
    check_keywords(named)
    limits = parse_tolerance(named.get("tolerance"))
    folder = None if fault_dir is None else user_path(fault_dir, "fault_dir")
    if folder is not None and not folder.is_dir():
        raise FileError(f"fault_dir is {str(folder)!r}, which is not a folder")
    stem = folder and folder / (re.sub(r"[^\w.-]", "_", str(named["name"]))[:64] + "-fault")
    require_gpu(named.get("device"))
    verify = named.pop("verify", None)
    if given is None and not isinstance(verify, bool):
        given = verify
    with contextlib.ExitStack() as stack:
        subject, cases = prepare(graph, given, named, TrialEngines(named, stack))
        return Search(subject, cases, limits).run(cure=cure, stem=stem)
