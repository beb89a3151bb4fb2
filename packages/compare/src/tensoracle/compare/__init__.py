"""Compare a model's outputs with a reference."""

from tensoracle.compare.assertion import assert_outputs_close
from tensoracle.compare.files import compare_files
from tensoracle.compare.measure import Element, OutputComparison, compare_outputs
from tensoracle.compare.named import NamedComparison, Verdict, compare_named_outputs
from tensoracle.compare.tolerance import Tolerance
from tensoracle.compare.unread import UnreadFile

__all__ = [
    "Element",
    "NamedComparison",
    "OutputComparison",
    "Tolerance",
    "UnreadFile",
    "Verdict",
    "assert_outputs_close",
    "compare_files",
    "compare_named_outputs",
    "compare_outputs",
]
