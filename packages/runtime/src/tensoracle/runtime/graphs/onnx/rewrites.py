"""The rewrites that a caller asks of a model. tensoracle-convert carries them out, and is imported on a miss only."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from tensoracle.core import ArgumentError

if TYPE_CHECKING:
    from tensoracle.convert.onnx import RewriteOptions

# Raise a rewrite's version when it would make another network of the same model.
_VERSIONS = {"dtype": 4, "keep_fp32": 1, "accumulate": 1, "outputs": 1}
# An entry with the caller's own `graph_version` stays a hit in every release, so its key keeps these.
_VERSIONS_UNDER_OWN = {"dtype": 3, "keep_fp32": 1, "accumulate": 1, "outputs": 1}
# That of the repairs, which every model gets.
_REPAIRS_VERSION = 2
AUTO = "auto"
_SPELLINGS = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


def _type_name(given: object, what: str, allowed: tuple[str, ...]) -> str | None:
    # A string, a NumPy type or dtype, or a torch.dtype.
    name = str(getattr(given, "__name__", given)).removeprefix("torch.")
    if given is not None and _SPELLINGS.get(name, name) not in allowed:
        raise ArgumentError(f"{what} is {given!r}; give {' or '.join(map(repr, allowed))}, or None")
    return None if given is None else _SPELLINGS.get(name, name)


def _names(given: object, what: str) -> tuple[str, ...]:
    listed = () if given is None else (given,) if isinstance(given, str) else given
    names = tuple(listed) if isinstance(listed, Iterable) else (listed,)
    if not all(isinstance(name, str) and name for name in names):
        raise ArgumentError(f"{what} is {given!r}; give a list of names")
    return tuple(dict.fromkeys(map(str, names)))


@dataclass(frozen=True)
class Rewrites:
    dtype: str | None = None
    keep_fp32: tuple[str, ...] = ()
    accumulate: str | None = None
    outputs: tuple[str, ...] = ()
    found: tuple[str, ...] = ()
    """What stands for AUTO in `keep_fp32`. It is not in the key."""

    @classmethod
    def parse(cls, dtype: object, keep_fp32: object, accumulate: object, outputs: object = None) -> Self:
        """Raises ArgumentError."""
        if outputs is not None and not (outputs := _names(outputs, "outputs")):
            raise ArgumentError("outputs is empty; name a tensor, or leave it out for the model's own")
        return cls(
            _type_name(dtype, "dtype", ("float16", "bfloat16", "float32")),
            tuple(sorted(_names(keep_fp32, "keep_fp32"))),
            _type_name(accumulate, "accumulate", ("float32",)),
            _names(outputs, "outputs"),
        )

    def options(self) -> "RewriteOptions":
        """The keywords of the converter's `rewrite`."""
        kept = (*(pattern for pattern in self.keep_fp32 if pattern != AUTO), *self.found)
        return {"dtype": self.dtype, "keep_fp32": kept, "outputs": self.outputs}

    @property
    def asks_for_any(self) -> bool:
        """False if the model is only repaired."""
        return bool(self.accumulate) or any(self.options().values())

    def declared(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value and name != "found"}

    def identify(self, *, has_own_version: bool = False) -> dict[str, object]:
        """With the caller's own `graph_version`, an entry from before the repairs stays a hit."""
        asked, known = self.declared(), _VERSIONS_UNDER_OWN if has_own_version else _VERSIONS
        versions = {"rewrite_versions": {name: known[name] for name in asked}} if asked else {}
        return asked | versions | ({} if has_own_version else {"repairs_version": _REPAIRS_VERSION})
