import ast
import os
import runpy
import sys
from pathlib import Path

import pytest
from torch_models import library

from tensoracle.core import NoGpuError, describe_gpu

pytestmark = pytest.mark.network


@pytest.fixture
def embed(monkeypatch):
    library("transformers")
    monkeypatch.setattr(sys, "argv", ["embed.py", *filter(None, [os.environ.get("TEST_MINILM_FOLDER")])])
    return lambda script="embed.py": runpy.run_path(str(Path(__file__).parents[1] / script))


@pytest.mark.gpu
def test_the_example_finds_the_similar_sentence_and_then_hits(embed, capsys):
    embed()
    embed()
    reason, similarities = capsys.readouterr().out.splitlines()[-1].split(" ", 1)
    same, similar, other = map(float, ast.literal_eval(similarities))
    print(f"MEASURED {similarities}")
    assert (reason, same) == ("hit", 1)
    assert similar > 0.5 > 0.2 > other


@pytest.mark.gpu
def test_the_pipeline_finds_the_similar_sentence_on_its_engine(embed, capsys):
    library("sentence_transformers")
    (report,) = embed("encode.py")["compiled"].modules
    printed = capsys.readouterr().out
    print(f"MEASURED {printed}")
    assert ast.literal_eval(printed.splitlines()[0]) == ["1.00", "0.56", "0.01"]
    assert (report.engine_calls, report.pytorch_calls) == (1, 0)


def test_with_no_gpu_the_example_builds_its_engine(embed, private_cache):
    try:
        pytest.skip(f"it runs whole on {describe_gpu()}")
    except NoGpuError:
        with pytest.raises(NoGpuError, match="The engine is at"):
            embed()
    (engine,) = private_cache.glob("engines/*.engine")
    assert 44e6 < engine.stat().st_size < 60e6
