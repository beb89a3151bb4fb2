"""A pass that makes another network needs a new version in the key, or engines that the old pass built stay hits.

versions.json has a digest of each sample's network under each version. Run this file to record them anew.
"""

import json
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3] / "runtime/tests"))

import pytest
from sample_networks import digest, samples

from tensoracle.convert.onnx import reform, rewrite
from tensoracle.runtime.graphs.onnx.forms import FORMS, identify_form
from tensoracle.runtime.graphs.onnx.rewrites import Rewrites

RECORD = Path(__file__).with_name("versions.json")
REWRITES = "tensoracle/runtime/graphs/onnx/rewrites.py"
# For each version: where it stands, and the others that are in the key of every engine that has it in its key.
# Each comes after those whose passes run before its own.
VERSIONS = {
    "repairs": (f"_REPAIRS_VERSION in {REWRITES}", []),
    "outputs": (f"_VERSIONS['outputs'] in {REWRITES}", ["repairs"]),
    "dtype": (f"_VERSIONS['dtype'] in {REWRITES}", ["repairs"]),
    "keep_fp32": (f"_VERSIONS['keep_fp32'] in {REWRITES}", ["repairs", "dtype"]),
    "form": ("_VERSION in tensoracle/runtime/graphs/onnx/forms.py", ["repairs", "dtype"]),
    "accumulate": (f"_VERSIONS['accumulate'] in {REWRITES}", ["repairs", "dtype", "form"]),
}


def versions():
    facts = Rewrites("float16", ("Add",), "float32", ("y",)).identify()
    others = {"repairs": facts["repairs_version"], "form": identify_form(False)["form_version"]}
    return facts["rewrite_versions"] | others


def networks(source):
    """By version, the digests of what its passes make of the model."""

    def rewritten(form="as_written", accumulate=None, **options):
        model = source.clone()
        rewrite(model, **options)
        reform(model, form, accumulate=accumulate)
        return digest(model)

    return {
        "repairs": rewritten(),
        "outputs": rewritten(outputs=[source.graph[0].outputs[0].name]),
        "dtype": " ".join(rewritten(dtype=dtype) for dtype in ("float16", "bfloat16")),
        "keep_fp32": rewritten(dtype="float16", keep_fp32=[source.graph.outputs[0].name]),
        "form": " ".join(rewritten(form, dtype="float16") for form in FORMS if form != "as_written"),
        "accumulate": rewritten("default", "float32", dtype="float16"),
    }


def present_record(folder):
    # With its own digest in its name, a sample that is edited counts as a new one.
    found = {f"{name} ({digest(model)})": networks(model) for name, model in samples(folder).items()}
    return {"versions": versions(), "networks": found}


def forgotten_version(recorded, present):
    """A message, if a network has changed and no version in its key has."""
    raised = {name for name in VERSIONS if recorded["versions"][name] != present["versions"][name]}
    before, now = recorded["networks"], present["networks"]
    for name, (place, others) in VERSIONS.items():
        changed = [sample for sample in now if sample in before and before[sample][name] != now[sample][name]]
        if changed and raised.isdisjoint([name, *others]):
            return f"Raise {place}: the passes now make another network of {', '.join(changed[:5])}."
    return None


def test_no_network_has_changed_under_an_unchanged_version(tmp_path):
    recorded, present = json.loads(RECORD.read_text()), present_record(tmp_path)
    assert not (message := forgotten_version(recorded, present)), message
    assert present == recorded, f"The versions or the samples have changed. Run `python {__file__}`."


@pytest.mark.parametrize(
    ("changed", "raised", "words"),
    [
        (["form", "accumulate"], None, "Raise _VERSION in tensoracle/runtime/graphs/onnx/forms.py"),
        (list(VERSIONS), "form", "Raise _REPAIRS_VERSION"),
        (["dtype", "keep_fp32", "form"], "dtype", None),
    ],
)
def test_the_version_to_raise_is_that_of_the_first_passes_that_changed(changed, raised, words):
    recorded = {"versions": dict.fromkeys(VERSIONS, 1), "networks": {"m": dict.fromkeys(VERSIONS, "old")}}
    present = {
        "versions": {name: 2 if name == raised else 1 for name in VERSIONS},
        "networks": {"m": {name: "new" if name in changed else "old" for name in VERSIONS}},
    }
    message = forgotten_version(recorded, present)
    assert message.startswith(words) if words else message is None


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record = present_record(Path(folder))
    if RECORD.exists() and (refusal := forgotten_version(json.loads(RECORD.read_text()), record)):
        sys.exit(refusal)
    RECORD.write_text(json.dumps(record, indent=1) + "\n")
