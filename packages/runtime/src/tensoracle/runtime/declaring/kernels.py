"""The operators that a graph may call: those of the bundles in `kernels=`, and tensoracle's own."""

import difflib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensoracle.core import ArgumentError, BuildError, _native
from tensoracle.core.errors import file_errors
from tensoracle.core.paths import PathLike, path_list
from tensoracle.runtime.declaring.extras import needs_extra

# They are imported where they are used, since most opens have no operator.
if TYPE_CHECKING:
    from tensoracle.core.operators import OperatorSpec

_MANIFEST = "bundle.json"
# What decides a launch. The other fields, such as the digests of the sources, do not.
_LAUNCHED = ("sha256", "symbol", "signature", "divisible_by", "dynamic_shared_memory", "architecture")


def _digest(document: object) -> str:
    return _native.digest_bytes(json.dumps(document, sort_keys=True).encode())


@dataclass(frozen=True)
class Overload:
    spec: "OperatorSpec"
    signature: Sequence[Sequence[str]]
    kernel_digest: str
    bundle: str
    """Equal for those that share their files."""
    files: Callable[[], Mapping[str, bytes]]
    """Its bundle's. It may compile them."""

    @property
    def digest(self) -> str:
        return _digest([self.spec.to_manifest(), self.kernel_digest])


def _read_files(root: Path, manifest: Mapping[str, Any]) -> dict[str, bytes]:
    """The manifest is the one in the key. The core holds the cubins to it before it saves them."""
    with file_errors("read the bundle", root):
        files = {cubin["file"]: (root / cubin["file"]).read_bytes() for cubin in manifest["cubins"]}
    return files | {_MANIFEST: json.dumps(manifest).encode()}


def _overloads_in(path: str) -> list[Overload]:
    from tensoracle.core.operators import OperatorSpec

    root = Path(path).expanduser().absolute()
    if root.suffix == ".toml" or ((root / "kernels.toml").is_file() and not (root / _MANIFEST).exists()):
        raise ArgumentError(
            f"kernels has {path!r}, which is the source of a bundle. Compile it with `tensoracle producer build`, "
            "and give the folder that it writes."
        )
    manifest = _native.open_bundle(root).manifest()
    if not manifest.get("operators"):
        raise ArgumentError(
            f"the bundle {path!r} declares no operator; add an [[operator]] to its kernels.toml, and build it again"
        )
    files = partial(_read_files, root.parent if root.is_file() else root, manifest)
    overloads = []
    for spec in map(OperatorSpec.from_manifest, manifest["operators"]):
        cubins = [cubin for cubin in manifest["cubins"] if cubin["kernel"] == spec.kernel]
        if not cubins:
            raise ArgumentError(f"the bundle {path!r} lacks the kernel of its operator {spec.name!r}")
        spec.check_against(cubins[0]["signature"])
        digest = _digest([[cubin[field] for field in _LAUNCHED] for cubin in cubins])
        overloads.append(Overload(spec, cubins[0]["signature"], digest, manifest["digest"], files))
    return overloads


def _own_overloads(name: str) -> list[Overload]:
    with needs_extra("kernels", f"compiling the operator {name!r}"):
        from tensoracle.producer import operators
    return [
        Overload(
            spec,
            operators.own_kernel(spec.kernel)[0].declaration()["signature"],
            operators.source_digest(spec.kernel),
            spec.kernel,
            partial(operators.compile_own_kernel, spec.kernel),
        )
        for spec in operators.own_overloads(name)
    ]


class Kernels:
    def __init__(self, bundles: PathLike | Iterable[PathLike] | None = None) -> None:
        """Verifies the bundles. Raises BundleError, MissingFileError and ArgumentError."""
        self._operators: dict[str, list[Overload]] = {}
        for path in () if bundles is None else path_list(bundles, "kernels"):
            found = _overloads_in(path)
            for name in dict.fromkeys(overload.spec.name for overload in found):
                own = [overload for overload in found if overload.spec.name == name]
                if self._operators.setdefault(name, own)[0].bundle != own[0].bundle:
                    raise ArgumentError(f"two of the bundles in kernels declare the operator {name!r}")

    def identify(self) -> dict[str, object]:
        """For the key, so that a miss names the kernel or the operator that has changed."""
        kernels: dict[str, set[str]] = {}
        for overload in (overload for own in self._operators.values() for overload in own):
            kernels.setdefault(overload.spec.kernel, set()).add(overload.kernel_digest)
        facts: dict[str, object] = {
            "kernels": {name: _digest(sorted(digests)) for name, digests in kernels.items()},
            "operators": {
                name: _digest([overload.spec.to_manifest() for overload in own])
                for name, own in self._operators.items()
            },
        }
        return facts if kernels else {}

    def find(self, name: str) -> list[Overload]:
        """Empty if there is no such operator. Raises BackendError for one of tensoracle's without its producer."""
        from tensoracle.core.operators import OWN_DOMAIN

        if name not in self._operators and name.startswith(f"{OWN_DOMAIN}::"):
            return _own_overloads(name)
        return self._operators.get(name, [])

    def specs(self, name: str) -> list[tuple["OperatorSpec", Sequence[Sequence[str]]]]:
        """As the converter takes them: each overload with its kernel's signature."""
        return [(overload.spec, overload.signature) for overload in self.find(name)]

    def missing(self, name: str) -> BuildError:
        if not self._operators:
            advice = "Declare it in a kernels.toml, build that, and give the bundle's folder as kernels=[...]"
        elif close := difflib.get_close_matches(name, self._operators, n=1):
            advice = f"Did you mean {close[0]!r}?"
        else:
            advice = f"The bundles in kernels have {', '.join(map(repr, self._operators))}"
        return BuildError(f"there is no operator {name!r}. {advice}", kind="operator")
