"""The operators that come with tensoracle, in the domain "tensoracle". The runtime compiles them on a miss.

To add one, write its CUDA source here, declare it in kernels.toml, and have a pass write a node of its name. The key
of an ONNX model or a module holds the version of the repairs, and not these files. So a change to one of them needs a
new version in tensoracle.runtime.graphs.onnx.rewrites, or old engines stay hits.
"""

import functools
import hashlib
from pathlib import Path

from tensoracle.core.operators import OperatorSpec
from tensoracle.core.scratch import scratch_folder
from tensoracle.producer.build import compile_bundle
from tensoracle.producer.folder import EMBEDDING_NAME
from tensoracle.producer.project import Project, read_project
from tensoracle.producer.spec import KernelSpec

__all__ = ["compile_own_kernel", "own_kernel", "own_operators", "source_digest"]


@functools.cache
def _project() -> Project:
    return read_project(Path(__file__).parent / "kernels.toml")


def own_operators() -> list[OperatorSpec]:
    return _project().operators


def own_kernel(name: str) -> list[KernelSpec]:
    """Its variants."""
    return [spec for spec in _project().specs if spec.name == name]


def source_digest(name: str) -> str:
    """Of what one kernel is compiled from. It needs no compiler."""
    digest = hashlib.sha256()
    for spec in own_kernel(name):
        digest.update(repr((spec.declaration(), spec.compiler_options(), spec.targets)).encode())
        digest.update(Path(spec.source).read_bytes())
    for header in sorted(Path(__file__).parent.glob("*.cuh")):
        digest.update(header.read_bytes())
    return digest.hexdigest()


@functools.cache
def compile_own_kernel(name: str) -> dict[str, bytes]:
    """The files of a bundle that holds that kernel alone. Raises CompileError."""
    with scratch_folder() as folder:
        root = compile_bundle(
            own_kernel(name), folder / "bundle", _project().targets, ptx=_project().ptx
        ).root
        return {
            path.name: path.read_bytes() for path in sorted(root.iterdir()) if path.name != EMBEDDING_NAME
        }
