"""Shapes on the command line: `ids:8x64,mask:8x64`, as trtexec spells them, and `ids:1x1/8x64/64x512`."""

import logging
import re
from collections.abc import Iterable, Iterator

from tensoracle.core.frame import UsageError
from tensoracle.runtime.declaring.options import Buckets, Range, Shape

_log = logging.getLogger("tensoracle")
_SHAPE = r"(?:scalar|[0-9]{1,18}(?:\s*x\s*[0-9]{1,18})*)"
# A name may hold colons, as TensorFlow's do. In quotes it may hold commas too.
_ITEM = re.compile(
    rf"""\s*(?:'(?P<single>[^']+)'|"(?P<double>[^"]+)"|(?P<bare>[^,\s][^,]*?))\s*:\s*"""
    rf"(?P<shapes>{_SHAPE}(?:/{_SHAPE}/{_SHAPE})?)\s*(?:,\s*|$)",
    re.IGNORECASE,
)
_DIM = re.compile(
    r"\s*'?(.+?)'?\s*[=:]\s*([0-9]{1,18})(?:/([0-9]{1,18})/([0-9]{1,18})|((?:\+[0-9]{1,18})+))?\s*"
)


def _shape(text: str) -> Shape:
    return tuple(map(int, re.findall("[0-9]+", text)))


def _items(text: str, flag: str) -> Iterator[tuple[str, Shape | Range]]:
    position = 0
    while position < len(text) or not position:
        match = _ITEM.match(text, position)
        # Two items with no comma between them would otherwise read as one long name.
        if match is None or re.search(r":\s*[0-9x/]+[\s;]", match["bare"] or ""):
            raise UsageError(
                f"{flag} has {text[position:]!r}; write NAME:SIZExSIZE, with commas between inputs, as in "
                "ids:8x64,mask:8x64"
            )
        shapes = [_shape(part) for part in match["shapes"].split("/")]
        yield match["single"] or match["double"] or match["bare"], Range(*shapes) if shapes[1:] else shapes[0]
        position = match.end()


def parse_profile(texts: Iterable[str], flag: str) -> dict[str, Shape | Range]:
    """All uses of one flag, as `inputs=` takes them. Raises UsageError."""
    profile: dict[str, Shape | Range] = {}
    for text in texts:
        for name, shapes in _items(text, flag):
            if profile.setdefault(name, shapes) != shapes:
                raise UsageError(f"{flag} gives {name!r} two different shapes")
    return profile


def parse_dims(texts: Iterable[str]) -> dict[str, tuple[int, int, int] | Buckets]:
    """All uses of --dims, as in `batch=1+8+32,length=1/128/512,width=64`. Raises UsageError."""
    dims: dict[str, tuple[int, int, int] | Buckets] = {}
    for item in (item for text in texts for item in re.findall(r"(?:'[^']*'|[^,])+", text) or [""]):
        match = _DIM.fullmatch(item)
        if match is None:
            raise UsageError(
                f"--dims has {item!r}; write NAME=SIZE or NAME=MIN/OPT/MAX, as in batch=1/8/32,length=128; "
                "buckets are batch=1+8+32"
            )
        bounds = int(match[2]), int(match[3] or match[2]), int(match[4] or match[2])
        given = Buckets(bounds[0], *_shape(match[5])) if match[5] else bounds
        if dims.setdefault(match[1], given) != given:
            raise UsageError(f"--dims gives {match[1]!r} two different sizes")
    return dims


def parse_shapes(texts: Iterable[str], flag: str) -> dict[str, Shape]:
    """As `parse_profile`, where a range makes no sense."""
    shapes = {}
    for name, shape in parse_profile(texts, flag).items():
        if isinstance(shape, Range):
            raise UsageError(f"{flag} gives {name!r} a range; it takes one shape for each input")
        shapes[name] = shape
    return shapes


def merge_bounds(
    shapes: dict[str, Shape | Range], low: dict[str, Shape], opt: dict[str, Shape], high: dict[str, Shape]
) -> dict[str, Shape | Range]:
    """One profile from --shapes and the three bounds. Raises UsageError.

    As in trtexec, an optimum alone is a fixed shape, and two bounds supply the third, with a warning.
    """
    profile = dict(shapes)
    for name in low | opt | high:
        given = shapes.get(name)
        if isinstance(given, Range):
            raise UsageError(f"{name!r} has a range in --shapes, and bounds in other flags; give it one way")
        best = opt.get(name, given)
        if best is not None and name not in low and name not in high:
            if given not in (None, best):
                raise UsageError(f"--shapes and --opt-shapes give {name!r} different shapes, and no range")
            profile[name] = best
        elif best is not None and name in low and name in high:
            profile[name] = Range(low[name], best, high[name])
        else:
            profile[name] = _completed(name, low.get(name), best, high.get(name))
    return profile


def _completed(name: str, low: Shape | None, best: Shape | None, high: Shape | None) -> Range:
    bounds = {"--min-shapes": low, "--opt-shapes": best, "--max-shapes": high}
    missing = [flag for flag, shape in bounds.items() if shape is None]
    tuned = high if best is None else best
    if tuned is None or len(missing) > 1:
        raise UsageError(
            f"{name!r} is missing from {' and '.join(missing)}; give a range's bounds, or one shape with --shapes"
        )
    effect = "it is tuned for its largest shape" if best is None else "its optimum is that bound too"
    _log.warning("%r has no %s, so as in trtexec %s, %s", name, missing[0], effect, tuned)
    return Range(tuned if low is None else low, tuned, tuned if high is None else high)
