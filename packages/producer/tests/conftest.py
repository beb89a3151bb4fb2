import json

import pytest

from tensoracle.producer import KernelSpec, compile_bundle

SCALE = (
    'extern "C" __global__ void scale(float* y, int n) { if (threadIdx.x < n) y[threadIdx.x] *= FACTOR; }\n'
)


class Workshop:
    """A folder of sources, and the bundle built from them."""

    def __init__(self, folder):
        self.folder, self.root = folder, folder / "bundle"

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def spec(self, prelude="#define FACTOR 2\n", **fields):
        """The kernel `scale`, which multiplies by the macro FACTOR."""
        source = self.write("src/scale.cu", prelude + SCALE)
        return KernelSpec(
            **{"name": "scale", "source": source, "signature": {"y": "*fp32", "n": "i32"}} | fields
        )

    def build(self, specs, targets="sm80", **options):
        return compile_bundle(specs, self.root, targets, **options)

    def cubins(self):
        return json.loads((self.root / "bundle.json").read_text())["cubins"]

    def files(self):
        return {path.name: path.read_bytes() for path in self.root.iterdir()}


@pytest.fixture
def shop(tmp_path):
    return Workshop(tmp_path)


@pytest.fixture
def other_shop(tmp_path):
    return Workshop(tmp_path / "elsewhere" / "a földer")
