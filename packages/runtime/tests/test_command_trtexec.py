"""Command lines that were written for trtexec."""

import pytest
from onnx_models import scaling, tensoracle

from tensoracle.runtime import Range, build_engine, from_onnx
from tensoracle.runtime.commands.shapes import merge_bounds
from tensoracle.runtime.commands.trtexec import ADVICE, workspace_pool


def test_a_whole_line_builds_the_engine_that_the_api_builds(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = scaling(tmp_path / "scale.onnx", rows="rows")
    line = "--onnx=~/scale.onnx --minShapes=x:1x64 --maxShapes=x:8x64 --memPoolSize=workspace:512"
    line += " --stronglyTyped --noTF32 --skipInference --saveEngine=~/scale.engine"
    result = tensoracle("build", *line.split())
    assert "tuned for its largest shape, (8, 64)" in result.err
    inputs = {"x": Range((1, 64), (8, 64), (8, 64))}
    entry = build_engine(
        from_onnx(model), name="scale", inputs=inputs, workspace_limit=512 << 20, no_build=True
    )
    assert (tmp_path / "scale.engine").read_bytes() == entry.path.read_bytes()


@pytest.mark.parametrize(
    ("given", "expected"), [((1, None, 8), (1, 8, 8)), ((1, 4, None), (1, 4, 4)), ((None, 4, 8), (4, 4, 8))]
)
def test_two_bounds_supply_the_third(given, expected, caplog):
    bounds = ({"x": (size,)} if size else {} for size in given)
    assert merge_bounds({}, *bounds) == {"x": Range(*((size,) for size in expected))}
    assert "as in trtexec" in caplog.text


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("1024", 1 << 30),
        ("0.25M", 1 << 18),
        ("2g", 2 << 30),
        ("64K", 1 << 16),
        ("100B", 100),
        ("8MiB", 8 << 20),
    ],
)
def test_a_pool_is_in_mebibytes_unless_it_has_a_unit(size, expected):
    assert workspace_pool(f"workspace:{size}") == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("build --onnx=m.onnx --workspace=1024 --useDLACore=0", ["--workspace-limit", "DLA is not"]),
        ("build --best m.onnx --timingCacheFile t.cache", ["strongly typed", "--cache-dir"]),
        ("build m.onnx --memPoolSize=workspace:1,dlaSRAM:1", ["only the pool 'workspace'"]),
        ("build m.onnx --memPoolSize=1024", ["workspace:SIZE"]),
        ("build m.onnx --onnx=n.onnx", ["one GRAPH"]),
        ("build --skipInference", ["one GRAPH"]),
        ("build m.onnx --tf32 --noTF32", ["not both"]),
        ("bench --loadEngine=m.engine --warmUp=200", ["first argument", "--warmup SECONDS"]),
        ("run m.engine --exportOutput=o.json", ["-o outputs.npz"]),
    ],
)
def test_other_flags_get_the_equivalent_or_the_reason(line, words):
    result = tensoracle(*line.split())
    assert (result.status, result.out) == (2, "")
    assert all(word in result.err for word in words), result.err


def test_advice_names_only_flags_that_exist():
    helps = "".join(tensoracle(command, "--help").out for command in ("build", "run", "bench"))
    named = {word.strip("`,;") for text in ADVICE.values() for word in text.split() if word.startswith("--")}
    assert {flag for flag in named if flag not in helps} == set()
