import os
import runpy
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from torch_models import library

from tensoracle.core import ArgumentError

SCRIPT, SOUND = Path(__file__).parents[1] / "transcribe.py", Path(__file__).with_name("lighthouse.wav")
SOURCE = os.environ.get("TEST_WHISPER_FOLDER", "openai/whisper-tiny")


def write(path, content, *, width=2, channels=1, rate=16000):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(content)
    return str(path)


def test_any_rate_width_and_number_of_channels_gives_the_same_sound(tmp_path):
    library("transformers")
    read_sound = runpy.run_path(str(SCRIPT))["read_sound"]
    for width, channels, rate in ((1, 1, 8000), (2, 1, 16000), (3, 2, 44100), (4, 2, 48000)):
        tone = (np.sin(2 * np.pi * 440 * np.arange(rate) / rate) * 2**30).astype("<i4").repeat(channels)
        content = tone.view(np.uint8).reshape(-1, 4)[:, 4 - width :] ^ (128 if width == 1 else 0)
        sound = read_sound(
            write(tmp_path / "tone.wav", content.tobytes(), width=width, channels=channels, rate=rate)
        )
        np.testing.assert_allclose(sound, np.sin(2 * np.pi * 440 * np.arange(16000) / 16000) / 2, atol=0.02)
    for path, words in ((write(tmp_path / "empty.wav", b""), "no sound"), (str(SCRIPT), "not a WAV file")):
        with pytest.raises(ArgumentError, match=words):
            read_sound(path)


@pytest.mark.gpu
@pytest.mark.network
def test_the_command_transcribes_a_short_sound_and_a_long_one(tmp_path):
    with wave.open(str(SOUND)) as file:
        sentence = file.readframes(file.getnframes())
    long = write(tmp_path / "long.wav", sentence + bytes(2 * 16000 * 28) + sentence)
    for path, count in ((SOUND, 1), (long, 2)):
        done = subprocess.run(
            [sys.executable, SCRIPT, path, "--model", SOURCE], capture_output=True, text=True
        )
        print(done.stdout, done.stderr)
        assert done.stdout.lower().count("keeper opened the window") == count
        assert "engine" in done.stderr
