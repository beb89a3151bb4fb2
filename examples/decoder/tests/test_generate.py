import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "generate.py"
SOURCE = os.environ.get("TEST_SMOLLM2_FOLDER", "HuggingFaceTB/SmolLM2-135M")
WITHOUT_TORCH = f"""
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "onnx", "tensoracle.convert", "tensoracle.producer"]))
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""


@pytest.mark.gpu
@pytest.mark.network
def test_the_command_continues_its_prompt_and_then_needs_no_torch():
    arguments = ["January, February, March, April,", "--tokens", "12", "--model", SOURCE]
    for program in ([SCRIPT], ["-c", WITHOUT_TORCH]):
        text = subprocess.run(
            [sys.executable, *program, *arguments], stdout=subprocess.PIPE, text=True, check=True
        ).stdout
        # What transformers generates in fp32.
        assert text == "January, February, March, April, May, June, July, August, September, October,\n"
