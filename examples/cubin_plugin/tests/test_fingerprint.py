"""A plugin's fields in a network's fingerprint. The lean runtime can create a plugin, though not a network."""

import json
import os
import subprocess
import sys

SCRIPT = """
import json
from layer_norm_plugin import create_plugin
from tensoracle.runtime.backend.plugin_record import record_plugin

ones, zeros = [1.0] * 768, [0.0] * 768
cases = [(ones, zeros), (ones, zeros), (ones[1:] + [2.0], zeros), (ones, ones), (ones, zeros, 1e-6)]
print(json.dumps([record_plugin(create_plugin(*case)) for case in cases]))
"""


def test_each_field_of_a_compiled_plugin_is_seen_from_python(package, runtime_library):
    runtime_library("tensorrt_lean")
    environment = os.environ | {"TENSORACLE_BACKEND": "tensorrt_lean"}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=package.parent, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    first, again, *others = json.loads(done.stdout)
    assert first == again
    assert first.get("plugin") == "tensoracle_example::ResidualLayerNorm 1", first
    changed = [[name.rpartition(".")[2] for name in first if first[name] != other[name]] for other in others]
    assert changed == [["gamma"], ["beta"], ["epsilon"]]
