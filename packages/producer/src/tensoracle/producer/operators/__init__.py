"""The operators that come with tensoracle, in the domain "tensoracle". The runtime compiles them on a miss.

To add one, write its CUDA source here, declare it, and have a pass write a node of its name. kernels.toml declares the
fixed kernels; a *family*, which is compiled for the sizes in an operator's name, has a function here. The key
of an ONNX model or a module holds the version of the repairs, and not these files. So a change to one of them needs a
new version in tensoracle.runtime.graphs.onnx.rewrites, or old engines stay hits.
"""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path

from tensoracle.core.operators import OWN_DOMAIN, OperatorSpec
from tensoracle.core.scratch import scratch_folder
from tensoracle.producer.build import compile_quietly
from tensoracle.producer.folder import EMBEDDING_NAME
from tensoracle.producer.operators.attention import declare_attention, declare_attention_mask
from tensoracle.producer.operators.depthwise import declare_depthwise
from tensoracle.producer.operators.family import Declared
from tensoracle.producer.operators.norms import declare_group_norm, declare_row_norm
from tensoracle.producer.operators.positions import declare_grid_bias, declare_relative_bias, declare_rotation
from tensoracle.producer.operators.product import declare_product
from tensoracle.producer.project import Project, read_project
from tensoracle.producer.sources import SourceSet
from tensoracle.producer.spec import KernelSpec

__all__ = ["compile_own_kernel", "own_kernel", "own_overloads", "source_digest"]

_FAMILIES = (
    declare_attention,
    declare_attention_mask,
    declare_rotation,
    declare_grid_bias,
    declare_relative_bias,
    declare_depthwise,
    declare_product,
    declare_row_norm,
    declare_group_norm,
)


@functools.cache
def _project() -> Project:
    return read_project(Path(__file__).parent / "kernels.toml")


@functools.cache
def _of_families(name: str) -> list[Declared]:
    return [own for declare in _FAMILIES for own in declare(name)]


def own_overloads(name: str) -> list[OperatorSpec]:
    """Of an operator such as "tensoracle::sort_rows"."""
    listed = [spec for spec in _project().operators if spec.name == name]
    return listed or [own.operator for own in _of_families(name.removeprefix(f"{OWN_DOMAIN}::"))]


def own_kernel(name: str) -> Sequence[KernelSpec]:
    """Its variants. In a family, a kernel has its operator's name, and may have its type behind that."""
    if listed := [spec for spec in _project().specs if spec.name == name]:
        return listed
    declared = _of_families(name) or _of_families(name.rpartition("_")[0])
    return next(own.variants for own in declared if own.operator.kernel == name)


def source_digest(name: str) -> str:
    """Of what one kernel is compiled from. It needs no compiler."""
    digest = hashlib.sha256()
    for spec in own_kernel(name):
        digest.update(repr((spec.declaration(), spec.compiler_options(), spec.targets)).encode())
        digest.update(repr(SourceSet(spec.source, ()).digests()).encode())
    return digest.hexdigest()


@functools.cache
def compile_own_kernel(name: str) -> dict[str, bytes]:
    """The files of a bundle that holds that kernel alone. Raises CompileError."""
    with scratch_folder() as folder:
        root = compile_quietly(
            own_kernel(name), folder / "bundle", _project().targets, ptx=_project().ptx
        ).root
        return {
            path.name: path.read_bytes() for path in sorted(root.iterdir()) if path.name != EMBEDDING_NAME
        }
