"""A source model's own answers, which the entry stores and the core checks its engine against."""

import json
import logging
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoracle.core import ArgumentError, _native
from tensoracle.core.dtypes import dtype_code, numpy_dtype
from tensoracle.runtime.declaration import Profile, Shape
from tensoracle.runtime.patterns import by_pattern, unmatched

Arrays = Mapping[str, NDArray[Any]]
Shapes = Mapping[str, Shape]

_log = logging.getLogger("tensoracle")
# The relative L2 error that an output may have, by the coarsest type that the engine computes in.
DEFAULT_LIMITS = {"float32": 1e-2, "float16": 3e-2, "bfloat16": 1e-1, "quantized": 2e-1}
# Raise it when the same declaration would be checked in another way.
_VERSION = 2
# What one more sample may cost: the source's time, against that at the opt shapes, and elements in the entry.
_MOST_GROWTH, _MOST_ELEMENTS = 4, 1 << 22
_NO_LIMIT = 1e300
_ADVICE = {
    "float32": "NVIDIA_TF32_OVERRIDE=0 in the environment, if the error is small; otherwise TensorRT or the export has "
    "changed an operator's meaning, so write that part of the model in another way",
    "float16": "dtype='bfloat16' if a value overflows; accumulate='float32'; keep_fp32='auto'; "
    "tune=True, which tries the graph's other forms; dtype='float32', to see whether the precision is the cause",
    "bfloat16": "dtype='float16', which has more digits; keep_fp32='auto'; tune=True, which tries the graph's "
    "other forms; dtype='float32', to see whether the precision is the cause",
    "quantized": "the model before it was quantised, to see whether that is the cause",
}


@dataclass(frozen=True)
class Reference:
    inputs: Arrays
    outputs: Arrays
    slack: Mapping[str, float] = field(default_factory=dict)
    """Added to an output's limit where near ties, as in a top-k, make the source's own answer unsteady."""


@dataclass(frozen=True)
class References:
    samples: Sequence[Reference]
    source: str
    """What gave the answers, as in "the module in fp32"."""
    precision: str
    """A key of DEFAULT_LIMITS."""


def parse_tolerance(tolerance: Any) -> dict[str, float]:
    """Limits by pattern of output names. Raises ArgumentError."""
    given = {} if tolerance is None else tolerance if isinstance(tolerance, Mapping) else {"*": tolerance}
    for name, limit in given.items():
        if not isinstance(name, str) or not isinstance(limit, numbers.Real) or not float(limit) >= 0:
            raise ArgumentError(
                f"tolerance is {tolerance!r}; give a relative error such as 0.05, or one for each output's name"
            )
    return {name: min(float(limit), _NO_LIMIT) for name, limit in given.items()}


def identify_check(limits: Mapping[str, float]) -> dict[str, object]:
    return {"check_version": _VERSION} | ({"tolerance": limits} if limits else {})


def identify_arrays(arrays: Arrays) -> dict[str, str]:
    return {
        name: f"{array.shape} {_native.digest_bytes(np.ravel(array).view(np.uint8))[:32]}"
        for name, array in arrays.items()
    }


def resized(array: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """Cut or repeated along each axis, so that ids and masks stay valid."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = np.take(array, np.arange(size), axis, mode="wrap")
    return array


def holds(profile: Profile, shapes: Shapes) -> bool:
    return clamped(profile, shapes) == shapes


def clamped(profile: Profile, shapes: Shapes, growth: int = 0) -> dict[str, Shape]:
    """The shapes within `profile` that are nearest to `shapes` with each size raised by `growth`."""
    result = dict(shapes)
    for name, bounds in profile.items():
        sizes = zip(bounds.min, shapes[name], bounds.max, strict=True)
        result[name] = tuple(min(max(low, size + growth), high) for low, size, high in sizes)
    return result


def at_bound(profile: Profile, shapes: Shapes, bound: str) -> dict[str, Shape]:
    return dict(shapes) | {name: getattr(bounds, bound) for name, bounds in profile.items()}


def _beyond_opt(profile: Profile, shapes: Shapes) -> list[Shapes]:
    """Shapes on the way from max to opt, without those that would cost too much."""

    def at_share(share: float) -> Shapes:
        return dict(shapes) | {
            name: tuple(
                low + math.ceil(share * (high - low)) for low, high in zip(own.opt, own.max, strict=True)
            )
            for name, own in profile.items()
        }

    def elements(own: Shapes) -> int:
        return sum(map(math.prod, own.values()))

    most = min(_MOST_GROWTH * elements(at_share(0)), _MOST_ELEMENTS)
    return [own for own in (at_share(0.5**halvings) for halvings in range(8)) if elements(own) <= most]


def at_other_shapes(
    answer: Callable[[Shapes], Reference],
    profiles: Sequence[Profile],
    done: Sequence[Shapes],
    suspects: Iterable[Shapes] = (),
) -> Iterator[Reference]:
    """Answers at each profile's min, just above the first of `done`, beyond opt, and at `suspects`.

    An export can bake its example's sizes in, and TensorRT picks other kernels for large shapes.
    A range may also hold sizes that the source itself refuses.
    """
    first, seen = done[0], list(done)
    home = next(profile for profile in profiles if holds(profile, first))
    larger = [clamped(home, first, 1), at_bound(home, first, "opt"), at_bound(home, first, "max")]
    choices: list[Sequence[Shapes]] = [[at_bound(profile, first, "min")] for profile in profiles]
    choices += [
        [shapes for shapes in larger if shapes != first],
        _beyond_opt(home, first),
        *([shapes] for shapes in suspects),
    ]
    declared = [at_bound(profile, first, bound) for profile in profiles for bound in ("min", "opt", "max")]
    for candidates in choices:
        for shapes in candidates:
            if shapes in seen:
                break
            try:
                reference = answer(shapes)
            # The source is the caller's code.
            except Exception as error:
                level = logging.WARNING if shapes in declared else logging.DEBUG
                message = "the model itself fails at %s, which the engine accepts; it is unchecked there: %s"
                _log.log(level, message, shapes, error)
                continue
            seen.append(shapes)
            yield reference
            break


def _scale(arrays: Sequence[NDArray[Any]]) -> float:
    """An output's usual size. One small value, by chance near zero, is measured against it."""
    if arrays[0].dtype.kind != "f":
        return 0.0
    values = np.concatenate([array.reshape(-1)[:: array.size // 4096 + 1] for array in arrays])
    values = np.abs(values[np.isfinite(values)])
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


def add_references(
    request: _native.Request, references: References, limits: Mapping[str, float], types: Mapping[str, str]
) -> None:
    """Call it once the request has its network. `types` has those of the network's inputs."""
    outputs = {
        name: {"limit": limit, "scale": _scale([sample.outputs[name] for sample in references.samples])}
        for name, limit in limits_of(
            list(references.samples[0].outputs), limits, references.precision
        ).items()
    }
    advice = (
        f"{_ADVICE[references.precision]}; `tensoracle debug`, which finds the node; "
        "or a larger tolerance, if this error will do"
    )
    for sample in references.samples:
        own = {
            name: output | {"limit": min(output["limit"] + sample.slack.get(name, 0), _NO_LIMIT)}
            for name, output in outputs.items()
        }
        rule = json.dumps({"source": references.source, "advice": advice, "outputs": own})
        inputs = {name: np.asarray(array, numpy_dtype(types[name])) for name, array in sample.inputs.items()}
        tensors = [
            (name, dtype_code(array.dtype), list(array.shape), np.ravel(array).view(np.uint8))
            for name, array in (*inputs.items(), *sample.outputs.items())
        ]
        request.add_reference(tensors, rule)


def stored_references(entry: _native.Entry) -> Iterator[tuple[Reference, dict[str, tuple[Shape, int]]]]:
    """Each of the entry's, and for each output its shape and the step between the elements that it keeps."""
    for index, record in enumerate(json.loads(entry.describe()).get("samples", ())):
        if "rule" not in record:
            continue
        inputs, outputs, layouts = {}, {}, {}
        for name, tensor in record["tensors"].items():
            array = np.frombuffer(entry.sample_data(index, name), numpy_dtype(tensor["dtype"]))
            if name in record["rule"]["outputs"]:
                outputs[name], layouts[name] = array, (tuple(tensor["shape"]), tensor.get("step", 1))
            else:
                inputs[name] = array.reshape(tensor["shape"])
        yield Reference(inputs, outputs), layouts


def differs(found: NDArray[Any], expected: NDArray[Any], limit: float) -> bool:
    """Whether two runs of one source disagree by more than `limit`, relative to the whole tensor."""
    if found.shape != expected.shape:
        return True
    if expected.dtype.kind != "f":
        return bool(np.count_nonzero(found != expected) > math.floor(limit * expected.size))
    # Equal sentinels, such as a masked logit's -3.4e38, would drown every other element.
    same = ((found == expected) & ~(np.abs(expected) < 1e8)) | (np.isnan(found) & np.isnan(expected))
    found, expected = found[~same].astype(np.float64), expected[~same].astype(np.float64)
    if not (np.isfinite(found).all() and np.isfinite(expected).all()):
        return True
    return bool(np.linalg.norm(found - expected) > limit * np.linalg.norm(expected))
