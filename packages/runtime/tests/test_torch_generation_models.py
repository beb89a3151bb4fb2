"""Generators in fp16 on a GPU, against transformers in fp32 and in fp16; and their entries, which need no GPU."""

import copy
import json
import os
import shutil
import wave
from pathlib import Path

import numpy as np
import pytest
from generating_models import batch_for, make, torch, transformers

from tensoracle.cache import Cache
from tensoracle.core import ArgumentError, CacheMissError, NoGpuError, describe_gpu
from tensoracle.runtime import Buckets, build_generator, compile_pipeline, load_generator
from tensoracle.runtime.generation.decoding import positions_of
from tensoracle.runtime.pytorch.generation import calling

STEPS = 64
SOUND = Path(__file__).parents[3] / "examples/speech/tests/lighthouse.wav"
TEXTS = [
    "translate English to German: " + "The old lighthouse stands on a rock by the sea. " * 14,
    "summarize: Alan Turing was",
]
REAL = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M", "CausalLM"),
    "t5": ("google-t5/t5-small", "Seq2SeqLM"),
    "whisper": ("openai/whisper-tiny", "SpeechSeq2Seq"),
}


def real(name):
    """The model in fp32, the keywords of a batch of two, and its tokenizer or processor."""
    source = os.environ.get(f"TEST_{name.upper()}_FOLDER", REAL[name][0])
    model = (
        getattr(transformers, f"AutoModelFor{REAL[name][1]}")
        .from_pretrained(source, dtype=torch.float32)
        .cuda()
    )
    processor = transformers.AutoProcessor.from_pretrained(source)
    if name == "whisper":
        with wave.open(str(SOUND)) as file:
            sound = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
        return (
            model,
            processor([np.tile(sound, 6), sound], sampling_rate=16000, return_tensors="pt").to("cuda"),
            processor,
        )
    processor.padding_side, processor.pad_token = (
        "right" if name == "t5" else "left",
        processor.pad_token or processor.eos_token,
    )
    return model, processor(TEXTS, padding=True, return_tensors="pt").to("cuda"), processor


def logits_of(model, batch, ids, mask):
    """transformers' own for the last STEPS tokens of `ids`, in one call."""
    source, hidden = batch.get(model.main_input_name), None
    with torch.no_grad():
        if model.config.is_encoder_decoder:
            source = source.to(model.dtype) if source.is_floating_point() else source
            hidden = calling.run_encoder(model, source, batch.get("attention_mask"))
        places = torch.tensor(positions_of(mask.cpu().numpy()), device="cuda")
        logits = calling.run_decoder(model, None, ids, mask, places, hidden, batch.get("attention_mask"))
    return logits[:, -STEPS - 1 : -1].float().log_softmax(-1)


def forced_logits(generator, batch, ids, mask):
    steps, found = generator._steps, []
    ids, mask, arrays = (
        ids.cpu().numpy(),
        mask.cpu().numpy(),
        {name: one.cpu().numpy() for name, one in batch.items()},
    )
    length, places = ids.shape[1] - STEPS, positions_of(mask)
    with steps.queue.scope():
        steps.begin(len(ids))
        if steps.layout.source:
            steps.encode(arrays.get("input_features", arrays.get("input_ids")), arrays.get("attention_mask"))
        steps.set_mask(mask)
        for start, end in [(0, length), *((place, place + 1) for place in range(length, length + STEPS - 1))]:
            steps.feed(ids[:, start:end], places[:, start:end], start)
            found.append(steps.logits()[: len(ids)])
    return torch.tensor(np.stack(found, 1), device="cuda").log_softmax(-1)


def compare_with_transformers(model, batch, dtype="float16"):
    """Returns the generator, which is open."""
    entry = build_generator(
        model,
        dtype=dtype,
        dims={"batch": Buckets(1, 2), "tokens": 256 if model.config.model_type != "whisper" else 160},
    )
    return compare_generator(load_generator(entry.path), model, batch, dtype)


def compare_generator(generator, model, batch, dtype):
    entry, lengths = generator.entry, {"min_new_tokens": STEPS, "max_new_tokens": STEPS}
    once = {"force_unique_generate_call": True} if "input_features" in batch else {}
    result = model.generate(**batch, **lengths, **once, return_dict_in_generate=True, output_scores=True)
    ids, mask = result.sequences, torch.ones_like(result.sequences)
    if not model.config.is_encoder_decoder:
        mask[:, :-STEPS] = batch["attention_mask"]
    exact = logits_of(model, batch, ids, mask)
    halved = logits_of(copy.deepcopy(model).to(getattr(torch, dtype)), batch, ids, mask)
    ours, theirs = (
        (one - exact).abs().amax(-1) for one in (forced_logits(generator, batch, ids, mask), halved)
    )
    print(
        f"MEASURED {entry.name}: largest error of a log-probability {ours.max():.4f}; transformers has {theirs.max():.4f}"
    )
    assert ours.max() <= 2 * theirs.max()
    for row, tokens in enumerate(generator.generate(batch, **lengths)):
        wanted = ids[row, -STEPS:].tolist()
        same = next((step for step in range(STEPS) if tokens[step] != wanted[step]), STEPS)
        print(f"MEASURED {entry.name}: row {row} has transformers' first {same} tokens")
        if same < STEPS:
            scores = result.scores[same][row]
            assert scores.max() - scores[tokens[same]] <= 2 * ours.max()
    return generator


@pytest.mark.gpu
@pytest.mark.network
@pytest.mark.parametrize("name", REAL)
def test_real_weights_give_the_logits_and_the_text_of_transformers(name):
    model, batch, processor = real(name)
    with compare_with_transformers(model, dict(batch)) as generator:
        if name == "whisper":
            rows = generator.generate(batch, return_timestamps=True)
            print(*(processor.decode(row, decode_with_timestamps=True) for row in rows), sep="\n")
            assert "keeper opened the window" in processor.decode(rows[1])
            assert rows[1][0] == model.generation_config.no_timestamps_token_id + 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind",
    ["qwen3", "gemma3_text", "mistral", "gpt2", "bart", "m2m_100", "bloom", "mixtral", "gemma2:bfloat16"],
)
def test_seeded_weights_do_too(kind):
    kind, *dtype = kind.split(":")
    model = make(kind).cuda()
    compare_with_transformers(model, batch_for(model, 150, 9), *dtype).close()


@pytest.mark.gpu
def test_layers_whose_sums_are_split_and_an_odd_vocabulary_do_too():
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "vocab_size": 8201}
    model = make("llama", num_hidden_layers=1, initializer_range=0.03, **sizes)
    compare_with_transformers(model.cuda(), batch_for(model, 150, 9)).close()


@pytest.mark.gpu
def test_scores_in_the_thousands_keep_their_digits():
    """As in Qwen2.5, a large bias adds the same to every score of a query."""
    model = make("gpt2")
    for block in model.transformer.h:
        # The first element of each head's query and key.
        block.attn.c_attn.weight.data[:, :128:16] = 0
        block.attn.c_attn.bias.data[:128:16] = 128
    compare_with_transformers(model.cuda(), batch_for(model, 150, 9)).close()


@pytest.mark.gpu
@pytest.mark.network
@pytest.mark.parametrize("name", ["smollm2", "whisper"])
def test_transformers_pipeline_works_unchanged(name):
    model, _, processor = real(name)
    if name == "whisper":
        parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
        pipe = transformers.pipeline(
            "automatic-speech-recognition", model=model.half(), **parts, device="cuda"
        )
        with wave.open(str(SOUND)) as file:
            given, options = (
                np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768),
                {"return_timestamps": True},
            )
    else:
        pipe = transformers.pipeline(
            "text-generation", model=model.half(), tokenizer=processor, device="cuda"
        )
        given, options = (
            ["January, February, March,", "1, 2, 3,"],
            {"max_new_tokens": 8, "do_sample": False, "batch_size": 2},
        )
    wanted = pipe(given, **options)
    with compile_pipeline(pipe, lambda pipe: pipe(given, **options), strict=True) as compiled:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert pipe(given, **options) == wanted
        called = {event.name for event in profile.events()}
        print(compiled)
    assert "aten::linear" not in called


def test_the_entry_holds_the_weights_once_and_is_cached_and_shipped_like_any_other(tmp_path, private_cache):
    model = make("llama", num_hidden_layers=1, vocab_size=4001, intermediate_size=2048)
    options = {"name": "chat", "dtype": "float16", "dims": {"batch": Buckets(1, 2), "tokens": 64}}
    entry, again = (
        build_generator(model, **options, remote=tmp_path / "remote", push=True) for _ in range(2)
    )
    assert (entry.built, again.reason) == (True, "hit")
    assert Cache().show("chat").weight_bytes < 1.1 * 2 * sum(weight.numel() for weight in model.parameters())
    assert (
        build_generator(model, **options, remote=tmp_path / "remote", cache_dir=tmp_path / "other").reason
        == "fetched"
    )
    for change, field in (
        (lambda: setattr(model.generation_config, "top_k", 3), "generation_config"),
        (lambda: model.model.norm.weight.data.mul_(2), "norm.weight"),
    ):
        change()
        with pytest.raises(CacheMissError, match=field):
            build_generator(model, **options, no_build=True)
    with pytest.raises(CacheMissError, match="there is no generator named 'other'"):
        load_generator("other")
    with pytest.raises(ArgumentError, match="give a transformers model that has generate"):
        build_generator(model.model, name="chat")
    try:
        describe_gpu()
    except NoGpuError:
        with pytest.raises(NoGpuError):
            load_generator("chat")


@pytest.mark.gpu
def test_an_exported_encoder_decoder_runs_with_the_runtime_alone(tmp_path, run_python, private_cache):
    model = make("t5")
    build_generator(model, name="translate", dims={"tokens": 32, "source": 16}, verify=True)
    assert not Cache().prune(keep=1).removed
    Cache().export_archive(tmp_path / "translate.toa", "translate")
    shutil.rmtree(private_cache)
    Cache().import_archive(tmp_path / "translate.toa")
    blocked = 'import sys; sys.modules.update(dict.fromkeys(["torch", "onnx", "tensoracle.convert", "tensoracle.producer"]))'
    out, _ = run_python(
        'print(load_generator("translate").generate([5, 6, 7], max_new_tokens=9))', first=blocked
    )
    assert json.loads(out) == model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=9)[0, 1:].tolist()
