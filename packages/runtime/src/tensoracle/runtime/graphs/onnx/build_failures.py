"""TensorRT's reasons for refusing a model, without the places in its own source, and with the node and a way out."""

import re
from collections.abc import Mapping

from tensoracle.runtime.graphs.onnx.gaps import AROUND

_INTERNALS = re.compile(
    r"(?:Invalid Node - \S+ )?\b\w+::\w+: Error Code \d+: [A-Z][\w ]* \(|\s*\bIn \S+ at /\S+:\d+\)?", re.ASCII
)
# Where there is no GPU, TensorRT-RTX adds a CUDA error that has nothing to do with the model.
NO_GPU = re.compile(r"cudaError (?:35|100)\b")
# By TensorRT's words, the cause in the model's terms.
_CAUSES = {
    "K exceeds the maximum value allowed": "TensorRT sorts, or takes the top of, at most 3,840 elements. Take fewer, "
    "or declare a smaller size for that axis.",
    "violate shape constraints": "At one end of the declared sizes, or at the opt ones, that node's operands do not "
    "fit each other. Declare only sizes that the model takes.",
}


def in_plain_words(message: str) -> str:
    sentences = (" ".join(part.split()) for part in _INTERNALS.split(message))
    return " ".join(dict.fromkeys(filter(None, sentences)))


def ways_around(origins: Mapping[str, str]) -> str:
    """`origins` has, for a model from PyTorch, each node's place in the module."""
    if origins:
        return f"You can {AROUND}; or write that part with other operators."
    return (
        "You can cut the model before that node with from_onnx's outputs= or --outputs, and do the rest outside; or "
        "export it with other operators."
    )


def explain_build_failure(text: str, origins: Mapping[str, str]) -> str:
    """`text` is a heading, and then the builder's errors, one to a line."""
    heading, *errors = text.split("\n  ")
    lines = list(dict.fromkeys(in_plain_words(error) for error in errors if not NO_GPU.search(error)))
    named = max((name for name in origins if name in text), key=len, default=None)
    lines += [f"That node is in {origins[named]}."] if named else []
    causes = [cause for words, cause in _CAUSES.items() if words in text]
    return "\n  ".join([heading, *lines, *(causes or [ways_around(origins)])])
