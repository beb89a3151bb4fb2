"""transformers' own `generate` over the steps, against the same call in PyTorch."""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from generating_models import batch_for, make, torch, transformers
from generation_fixtures import DIMS, stand_in_gpu, where  # noqa: F401

from tensoracle.runtime import Buckets
from tensoracle.runtime.generation.sampler import Sampler
from tensoracle.runtime.pytorch.generation.calling import cache_keyword
from tensoracle.runtime.pytorch.generation.compiled import CompiledGeneration

# ruff: noqa: F811
DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def assert_same(found, expected):
    """Tensors, caches and whatever holds them."""
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, atol=5e-3, rtol=1e-3)
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, transformers.Cache):
        assert found.get_seq_length() == expected.get_seq_length()
        # What a cache holds for a prompt's padding is never read.
        assert_same(
            *(
                [
                    (one.shape, one[:, :, -5:])
                    for layer in own
                    for one in layer
                    if one is not None and one.ndim
                ]
                for own in (found, expected)
            )
        )
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected


@pytest.fixture
def compile_model(where, monkeypatch):
    opened, own_loops, prepare = [], [], Sampler.prepare
    monkeypatch.setattr(Sampler, "prepare", lambda *arguments: (own_loops.append(1), prepare(*arguments)))

    def compile_model(kind, dims=DIMS, calls=(), **changes):
        model, notes = make(kind, **changes).to(where.device), []
        eager = copy.deepcopy(model)
        options = {"name": kind, "cache_dir": where.cache_dir}
        opened.append(CompiledGeneration(model, calls, dims=dims, options=options, note=notes.append))

        def both(loop, *, fresh=dict, **keywords):
            """`loop` is "own", "transformers'", or words of the reason why PyTorch must run it."""
            own_loops.clear()
            results = []
            for one in (model, eager):
                torch.manual_seed(5)
                results.append([one.generate(**keywords, **fresh()), torch.rand(1, device=where.device)])
            assert_same(*results)
            if loop in ("own", "transformers'"):
                assert (notes[-1], bool(own_loops)) == (None, loop == "own")
            else:
                assert re.search(loop, notes[-1])
            return results[0][0]

        return SimpleNamespace(model=model, eager=eager, both=both, notes=notes, compiled=opened[-1])

    yield compile_model
    for compiled in opened:
        compiled.undo()


class Collector:
    def __init__(self):
        self.parts = []

    def put(self, tokens):
        self.parts.append(tokens.tolist())

    def end(self):
        self.parts.append("end")


def test_greedy_and_sampled_calls_run_in_the_runtimes_loop(compile_model):
    pair = compile_model("llama")
    batch = batch_for(pair.model, 3, 21, 12) | {"max_new_tokens": 12}
    plain = pair.both("own", **batch)
    pair.both("own", **batch, eos_token_id=plain[:, 24].tolist(), pad_token_id=7, **DETAILS)
    pair.both(
        "own", **batch, repetition_penalty=1.5, no_repeat_ngram_size=2, bad_words_ids=[[plain[0, 22].item()]]
    )
    pair.both("own", **batch, do_sample=True, temperature=1.3, top_k=20, top_p=0.9, min_p=0.05, **DETAILS)
    sampled = pair.both(
        "own", input_ids=batch["input_ids"][1:2], max_new_tokens=9, do_sample=True, num_return_sequences=3
    )
    # The random generator is left as PyTorch leaves it, although a step was queued past the end.
    if pair.model.device.type == "cuda":
        ends = sampled[:, 23].tolist()
        pair.both("own", input_ids=sampled[:, :21], max_new_tokens=9, do_sample=True, eos_token_id=ends)
    with torch.inference_mode():
        pair.both("own", **batch, use_cache=False)


def test_streamers_and_stopping_criteria_see_what_they_would_in_pytorch(compile_model):
    pair, streamers = compile_model("llama"), []

    def fresh():
        streamers.append(Collector())
        return {"streamer": streamers[-1]}

    def by_row(ids, scores):
        return torch.tensor([25, 23, 27], device=ids.device) <= ids.shape[1]

    batch = batch_for(pair.model, 3, 21, 12) | {"max_new_tokens": 12, "stopping_criteria": [by_row]}
    assert pair.both("own", **batch, fresh=fresh).shape[1] == 27
    assert streamers[0].parts == streamers[1].parts
    assert len(streamers[0].parts) == 8
    pair.both("own", **batch, eos_token_id=None)
    pair.both("transformers'", **batch, **DETAILS)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_beams_and_own_processors_run_in_transformers_loop(compile_model, kind):
    pair = compile_model(kind)
    batch = batch_for(pair.model, 5, 18) | {"max_new_tokens": 8}
    pair.both("own", **batch, **DETAILS)
    pair.both("transformers'", **batch, num_beams=2, num_return_sequences=2, **DETAILS)
    pair.both(
        "transformers'",
        **batch,
        logits_processor=[lambda ids, scores: scores.roll(ids.shape[1], 1)],
        **DETAILS,
    )
    if kind == "t5":
        with torch.no_grad():
            hidden = pair.eager.get_encoder()(batch.pop("input_ids"), batch["attention_mask"])
        pair.both("own", **batch, fresh=lambda: {"encoder_outputs": copy.deepcopy(hidden)}, **DETAILS)


def test_a_second_turn_continues_the_cache_of_the_first_past_a_sliding_window(compile_model):
    pair = compile_model("gemma3_text")
    batch, keyword = batch_for(pair.model, 4, 11), cache_keyword(pair.model)
    first = pair.both("own", **batch, max_new_tokens=6, return_dict_in_generate=True)
    more = batch_for(pair.model, 5, 2, seed=1)
    ids = torch.cat([first.sequences, more["input_ids"]], 1)
    mask = torch.cat([batch["attention_mask"], torch.ones_like(ids[:, :6]), more["attention_mask"]], 1)
    second = {
        "attention_mask": mask,
        "max_new_tokens": 5,
        "fresh": lambda: {keyword: copy.deepcopy(first[keyword])},
    }
    pair.both("own", input_ids=ids, **second, **DETAILS)
    pair.both("transformers'", input_ids=ids[:, 16:], **second, **DETAILS)


def test_whisper_detects_languages_gives_timestamps_and_takes_long_audio(compile_model):
    pair = compile_model("whisper")
    batch = batch_for(pair.model, 1, 1)
    pair.both("own", **batch)
    pair.both("own", **batch, language="fr", **DETAILS)
    pair.both("transformers'", **batch, num_beams=2)
    features = torch.cat([batch_for(pair.model, 1, 1, seed=seed)["input_features"] for seed in range(3)], 2)
    mask = (torch.arange(300) < torch.tensor([[300], [170]])).to(features.device).long()
    long = {
        "input_features": features,
        "attention_mask": mask,
        "return_timestamps": True,
        "return_segments": True,
    }
    assert len(pair.both("own", **long, condition_on_prev_tokens=True, max_new_tokens=6)["segments"][0]) > 2


def test_what_the_steps_cannot_serve_goes_to_pytorch_with_the_reason(compile_model):
    pair = compile_model("llama")
    batch = batch_for(pair.model, 6) | {"max_new_tokens": 3}
    pair.both("past the capacity of 96", **batch_for(pair.model, 94), max_new_tokens=3)
    pair.both("past the largest bucket of 4", **batch, num_beams=5)
    pair.both("hidden.states", **batch, output_hidden_states=True, return_dict_in_generate=True)
    pair.both(
        "gives inputs_embeds", inputs_embeds=torch.ones(1, 3, 64, device=pair.model.device), max_new_tokens=2
    )
    pair.both("with an assistant", **batch, prompt_lookup_num_tokens=2)
    with pair.model.lm_head.register_forward_hook(lambda *arguments: None):
        pair.both("has a hook", **batch)
    pair.model.train()
    pair.both("training mode", **batch)
    pair.model.eval()
    pair.both("own", **batch)


def test_new_weights_are_never_answered_with_the_old(compile_model):
    pair = compile_model("llama")
    batch = batch_for(pair.model, 6) | {"max_new_tokens": 3} | DETAILS
    for model in (pair.model, pair.eager):
        with torch.no_grad():
            model.model.norm.weight.neg_()
    # On a GPU the steps read the model's own weights.
    pair.both("own" if pair.model.device.type == "cuda" else "'model.norm.weight' has other values", **batch)
    for model in (pair.model, pair.eager):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    pair.both("has changed|'lm_head.weight' has moved", **batch)
    pair.compiled.update()
    pair.both("own", **batch)


def test_sizes_follow_the_calls_and_update_makes_room(compile_model):
    example = {"input_ids": torch.ones(1, 5, dtype=torch.long), "max_new_tokens": 4, "num_beams": 3}
    pair = compile_model("llama", {"tokens": 96}, [((), example)])
    batch = batch_for(pair.model, *[3] * 5) | {"max_new_tokens": 2}
    pair.both("past the largest bucket of 4", **batch)
    pair.compiled.update()
    pair.both("own", **batch)


def test_pytorch_goes_on_where_a_logit_overflows(compile_model, monkeypatch):
    pair, streamers = compile_model("llama"), []
    opened = pair.compiled._opened
    run, counts = opened.steps.run, []

    def overflow_at_the_fourth(*arguments, **keywords):
        counts.append(1)
        if len(counts) == 4:
            opened.buffers._cache[0][1].fill_(float("nan"))
            monkeypatch.setattr(opened.buffers, "extend", extend_as_pytorch)
        run(*arguments, **keywords)

    def extend_as_pytorch(cache, rows, positions, like):
        with torch.no_grad():
            pair.eager(whole[:, : positions.stop], **{cache_keyword(pair.model): cache})

    def fresh():
        streamers.append(Collector())
        return {"streamer": streamers[-1]}

    batch = batch_for(pair.model, 6) | {"max_new_tokens": 8}
    whole = pair.eager.generate(**batch)
    monkeypatch.setattr(opened.steps, "run", overflow_at_the_fourth)
    for more in ({}, {"logits_processor": [lambda ids, scores: scores]}):
        counts.clear()
        pair.both("not finite", **batch, **more, fresh=fresh)
        assert streamers[-2].parts == streamers[-1].parts


def test_threads_an_interrupt_and_a_call_from_a_streamer_leave_it_right(compile_model):
    pair = compile_model("llama")
    batches = [batch_for(pair.model, 2 + index, seed=index) | {"max_new_tokens": 5} for index in range(4)]
    wanted = [pair.eager.generate(**batch) for batch in batches]

    def interrupt(ids, scores):
        assert_same(pair.model.generate(**batches[0]), wanted[0])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pair.model.generate(**batches[1], stopping_criteria=[interrupt])
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda batch: pair.model.generate(**batch), batches)), wanted)
    assert pair.notes == ["it is called from within its own call", *[None] * 4]


def test_the_model_stays_as_it_was(compile_model):
    pair = compile_model("llama", {"batch": Buckets(1, 4), "tokens": 96})
    batch = batch_for(pair.model, 6) | {"max_new_tokens": 3}
    wanted = pair.both("own", **batch)
    assert type(pair.model) is type(pair.eager)
    added = vars(pair.model).keys() - vars(pair.eager).keys()
    assert added == {"generate", "__getstate__", "_replicate_for_data_parallel"}
    for twin in (copy.copy(pair.model), copy.deepcopy(pair.model), pickle.loads(pickle.dumps(pair.model))):
        assert_same(twin.generate(**batch), wanted)
    pair.compiled.undo()
    assert added.isdisjoint(vars(pair.model))
    assert_same(pair.model.generate(**batch), wanted)
    assert pair.notes == [None]
