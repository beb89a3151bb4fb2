"""Compile CUDA C++ to a cubin bundle, with no GPU and no CUDA Toolkit."""

from tensoracle.core.operators import OperatorSpec
from tensoracle.producer.build import BuildResult, RegisterSpillWarning, compile_bundle
from tensoracle.producer.compiler import CompileError
from tensoracle.producer.spec import KernelSpec
from tensoracle.producer.targets import DEFAULT_TARGETS

__all__ = [
    "DEFAULT_TARGETS",
    "BuildResult",
    "CompileError",
    "KernelSpec",
    "OperatorSpec",
    "RegisterSpillWarning",
    "compile_bundle",
]
