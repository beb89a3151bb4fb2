"""A source model's own answers, which the entry stores and the core checks its engine against."""

import json
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import ArgumentError, _native
from tensoracle.core.dtypes import dtype_code, numpy_dtype
from tensoracle.runtime.declaring.options import Shape
from tensoracle.runtime.declaring.patterns import by_pattern, unmatched
from tensoracle.runtime.graphs.made_up import Draw, Values
from tensoracle.runtime.graphs.varying import Shapes

Arrays = Mapping[str, NDArray[Any]]
HostTensor = tuple[str, int, list[int], Any]

# The relative L2 error that an output may have, by the coarsest type that the engine computes in.
DEFAULT_LIMITS = {"float32": 1e-2, "float16": 3e-2, "bfloat16": 1e-1, "quantized": 2e-1}
# The distance between two runs in fp32, on any two devices. It is far below what an engine's rounding hides.
SAME_ANSWER = 1e-4
# The noise that finds near ties, as a share of the limit. A sound engine's own error is about a tenth of it.
JITTER_SHARE = 1 / 3
# Raise it when the same declaration would be checked in another way.
_VERSION = 3
# An entry with the caller's own `graph_version` stays a hit in every release, so its key keeps this one.
_VERSION_UNDER_OWN = 2
# The bytes of outputs in all of an entry's samples, and the least and most elements of one output.
_OUTPUT_BYTES, _KEPT = 4 << 20, (64, 1 << 18)
_NO_LIMIT = 1e300
_ADVICE = {
    "float32": "writing that part of the model in another way, since TensorRT or the export has changed an "
    "operator's meaning",
    "float16": "dtype='bfloat16' if a value overflows; accumulate='float32'; keep_fp32='auto'; "
    "tune=True, which tries the graph's other forms; dtype='float32', to see whether the precision is the cause",
    "bfloat16": "dtype='float16', which has more digits; keep_fp32='auto'; tune=True, which tries the graph's "
    "other forms; dtype='float32', to see whether the precision is the cause",
    "quantized": "the model before it was quantised, to see whether that is the cause",
}
# For the rule of a sample that is checked after the first, at other sizes, has passed.
AT_OTHER_SIZES = {
    "if_far_off": "The engine is right at the sizes that were checked first, and this is far more than rounding, so "
    "most likely a size was built into it. Look for code that takes a size for a constant, or for an export at fixed "
    "sizes; or declare that one size only."
}


@dataclass(frozen=True)
class Reference:
    inputs: Arrays
    outputs: Arrays
    slack: Mapping[str, float] = field(default_factory=dict)
    """Added to an output's limit where near ties, as in a top-k, make the source's own answer unsteady."""
    draws: Mapping[str, Draw] = field(default_factory=dict)
    """What stands for those of the inputs that are too large to store."""


@dataclass(frozen=True)
class Rows:
    """What the source has shown of the axes that vary."""

    independent: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each size along which it computes each row alone, the axis of each input and output that has it."""
    mixed: list[tuple[str, int]] = field(default_factory=list)
    """The inputs' axes along which it does not."""


@dataclass(frozen=True)
class References:
    samples: Sequence[Reference]
    source: str
    """What gave the answers, as in "the module in fp32"."""
    precision: str
    """A key of DEFAULT_LIMITS."""
    rows: Rows = field(default_factory=Rows)


LiveSource = Callable[[Shapes, int, bool], Reference | None]
"""Answers made-up inputs of these shapes and this seed, while the engine serves. The flag says whether the entry's
stored rows could do instead."""


def parse_tolerance(tolerance: Any) -> dict[str, float]:
    """Limits by pattern of output names. Raises ArgumentError."""
    given = {} if tolerance is None else tolerance if isinstance(tolerance, Mapping) else {"*": tolerance}
    for name, limit in given.items():
        if not isinstance(name, str) or not isinstance(limit, numbers.Real) or not float(limit) >= 0:
            raise ArgumentError(
                f"tolerance is {tolerance!r}; give a relative error such as 0.05, or one for each output's name"
            )
    return {name: min(float(limit), _NO_LIMIT) for name, limit in given.items()}


def identify_check(limits: Mapping[str, float], *, has_own_version: bool = False) -> dict[str, object]:
    version = _VERSION_UNDER_OWN if has_own_version else _VERSION
    return {"check_version": version} | ({"tolerance": limits} if limits else {})


def identify_arrays(arrays: Arrays) -> dict[str, str]:
    return {
        name: f"{array.shape} {_native.digest_bytes(np.ravel(array).view(np.uint8))[:32]}"
        for name, array in arrays.items()
    }


def shapes_of(arrays: Arrays) -> dict[str, Shape]:
    return {name: array.shape for name, array in arrays.items()}


def resized(array: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """Cut or repeated along each axis, so that ids and masks stay valid."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = np.take(array, np.arange(size), axis, mode="wrap")
    return array


def values_like(given: NDArray[Any]) -> Values:
    """For inputs that the caller has allowed the entry to store: those, resized; or a pool of their values."""

    def make(shape: Shape, random: "np.random.Generator") -> NDArray[Any]:
        if len(shape) == given.ndim or not given.size:
            return resized(given, shape)
        return random.choice(given.reshape(-1), shape)

    return Values(make)


def usual_magnitude(arrays: Sequence[NDArray[Any]]) -> float:
    """That of an output. One small value, by chance near zero, is measured against it."""
    if arrays[0].dtype.kind != "f":
        return 0.0
    values = np.concatenate([array.reshape(-1)[:: array.size // 4096 + 1] for array in arrays])
    values = np.abs(values[np.isfinite(values)], dtype=np.float64)
    # The median is deaf to a mask's sentinels.
    return float(np.median(values)) if values.size else 0.0


def limits_of(names: Sequence[str], limits: Mapping[str, float], precision: str) -> dict[str, float]:
    """Each output's limit, from those by pattern or else the default. Raises ArgumentError."""
    if unknown := unmatched(limits, names):
        raise ArgumentError(
            f"tolerance names {unknown[0]!r}, but the outputs are {', '.join(map(repr, names))}"
        )
    given = {name: by_pattern(limits, name) for name in names}
    return {name: DEFAULT_LIMITS[precision] if limit is None else limit for name, limit in given.items()}


def host_tensors(arrays: Arrays) -> list[HostTensor]:
    """As the core takes them."""
    return [
        (name, dtype_code(array.dtype), list(array.shape), np.ravel(array).view(np.uint8))
        for name, array in arrays.items()
    ]


def _row_limit(bounds: Mapping[str, float], has_slack: bool) -> dict[str, float]:
    """An output whose size depends on the data is matched row by row, which allows for near ties by itself."""
    return {"row_limit": bounds.get("row_limit", bounds["limit"])} if has_slack else {}


def encode_reference(
    sample: Reference, rule: Mapping[str, Any], types: Mapping[str, str]
) -> tuple[list[HostTensor], str]:
    """The arguments of `Request.add_reference`. `types` has those of the network's inputs."""
    tensors: list[HostTensor] = []
    for name, array in sample.inputs.items():
        values = np.asarray(
            sample.draws[name].pool if name in sample.draws else array, numpy_dtype(types[name])
        )
        tensors.append((name, dtype_code(values.dtype), list(array.shape), np.ravel(values).view(np.uint8)))
    outputs = {
        name: own
        | {"limit": min(own["limit"] + sample.slack.get(name, 0), _NO_LIMIT)}
        | _row_limit(own, name in sample.slack)
        for name, own in rule["outputs"].items()
    }
    drawn = {name: {"seed": draw.seed, "pool": draw.pool.size} for name, draw in sample.draws.items()}
    return tensors + host_tensors(sample.outputs), json.dumps({**rule, "outputs": outputs, "drawn": drawn})


def _most_kept(samples: Sequence[Reference]) -> int:
    """The elements to store of each output, so that all fit their room. Small outputs leave theirs to large ones."""
    outputs = [array for sample in samples for array in sample.outputs.values()]
    kept = _KEPT[1]
    while kept > _KEPT[0] and sum(min(one.size, kept) * one.itemsize for one in outputs) > _OUTPUT_BYTES:
        kept //= 2
    return kept


def add_references(
    request: _native.Request, references: References, limits: Mapping[str, float], types: Mapping[str, str]
) -> None:
    """Call it once the request has its network. `types` has those of the network's inputs."""
    samples = references.samples
    outputs = {
        name: {"limit": limit, "scale": usual_magnitude([sample.outputs[name] for sample in samples])}
        for name, limit in limits_of(list(samples[0].outputs), limits, references.precision).items()
    }
    advice = (
        f"{_ADVICE[references.precision]}; `tensoracle debug`, which finds the node; "
        "or a larger tolerance, if this error will do"
    )
    rule = {"source": references.source, "advice": advice, "outputs": outputs, "kept": _most_kept(samples)}
    for sample in samples:
        own = rule if shapes_of(sample.inputs) == shapes_of(samples[0].inputs) else rule | AT_OTHER_SIZES
        request.add_reference(*encode_reference(sample, own, types))
    request.add_notes(json.dumps({"rows": references.rows.independent, "mixed_rows": references.rows.mixed}))


def stored_references(entry: _native.Entry) -> Iterator[tuple[Reference, dict[str, tuple[Shape, int]]]]:
    """Each of the entry's, and for each output its shape and the step between the elements that it keeps."""
    for index, record in enumerate(json.loads(entry.describe()).get("samples", ())):
        if "rule" not in record:
            continue
        inputs, outputs, layouts = {}, {}, {}
        for name, tensor in record["tensors"].items():
            array = np.frombuffer(entry.sample_data(index, name), numpy_dtype(tensor["dtype"]))
            shape = tuple(tensor["shape"])
            if name in record["rule"]["outputs"]:
                outputs[name], layouts[name] = array, (shape, tensor.get("step", 1))
            else:
                inputs[name] = (
                    Draw(array, tensor["seed"]).tensor(shape) if "seed" in tensor else array.reshape(shape)
                )
        yield Reference(inputs, outputs), layouts


def distance(found: NDArray[Any], expected: NDArray[Any]) -> float:
    """Between two runs of one source: the relative L2 error, or of integers the share that differ."""
    if found.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return np.count_nonzero(found != expected) / max(expected.size, 1)
    # Equal sentinels, such as a masked logit's -3.4e38, would drown every other element.
    same = ((found == expected) & ~(np.abs(expected) < 1e8)) | (np.isnan(found) & np.isnan(expected))
    found, expected = found[~same].astype(np.float64), expected[~same].astype(np.float64)
    if not (np.isfinite(found).all() and np.isfinite(expected).all()):
        return math.inf
    error, size = float(np.linalg.norm(found - expected)), float(np.linalg.norm(expected))
    return error / size if size else math.inf if error else 0.0
