"""Transcribes a WAV file of any length with Whisper, and prints each passage with its times."""

import argparse
import functools
import sys
import wave
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

from tensoracle.core import ArgumentError
from tensoracle.core.errors import file_errors
from tensoracle.core.terminal import DONE, run_command
from tensoracle.runtime import compile_pipeline

RATE = 16000


def read_sound(path: str) -> NDArray[np.float32]:
    """One channel at RATE, from -1 to 1."""
    try:
        with file_errors("read", path), wave.open(path) as file:
            width, channels, rate = file.getsampwidth(), file.getnchannels(), file.getframerate()
            content = np.frombuffer(file.readframes(file.getnframes()), np.uint8)
    except (wave.Error, EOFError):
        raise ArgumentError(
            f"{path!r} is not a WAV file of integer samples; convert it, as with ffmpeg"
        ) from None
    frames = content[: len(content) - len(content) % (width * channels)].reshape(-1, channels, width)
    if not (count := len(frames) * RATE // rate):
        raise ArgumentError(f"{path!r} holds no sound")
    # The upper 16 bits are enough. Only samples of one byte have no sign.
    whole = frames[..., 0] / 128 - 1 if width == 1 else frames[..., -2:].copy().view("<i2")[..., 0] / 32768
    sound = whole.mean(1)
    if rate != RATE:
        sound = np.fft.irfft(np.fft.rfft(sound), count) * count / len(sound)
    return np.asarray(sound, np.float32)


def main(arguments: argparse.Namespace) -> int:
    sound, processor = read_sound(arguments.file), AutoProcessor.from_pretrained(arguments.model)
    model = AutoModelForSpeechSeq2Seq.from_pretrained(arguments.model, dtype=torch.float16).cuda()

    def transcribe(sound: NDArray[np.float32], **options: Any) -> Any:
        # Whisper takes 30 seconds at a time. A shorter sound is padded to that.
        whole = {"truncation": False, "padding": "longest"} if len(sound) > 30 * RATE else {}
        inputs = processor(
            sound, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole
        )
        options |= {"language": arguments.language, "return_timestamps": True, "return_segments": True}
        return model.generate(**inputs.to("cuda", torch.float16), **options)["segments"][0]

    compiled = compile_pipeline(
        model, lambda _: transcribe(np.zeros(RATE, np.float32), max_new_tokens=16), dims={"batch": 1}
    )
    for segment in transcribe(sound):
        text = processor.decode(segment["tokens"], skip_special_tokens=True).strip()
        print(f"[{segment['start']:6.2f} to {segment['end']:6.2f}] {text}")
    print(compiled, file=sys.stderr)
    return DONE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--language", help="such as en; by default it is detected")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a name on Hugging Face, or a folder")
    sys.exit(run_command("transcribe", functools.partial(main, parser.parse_args())))
