"""`Generator`, against transformers' own `generate`."""

import gc
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from generating_models import VOCABULARY, batch_for, make, torch
from generation_fixtures import stand_in_gpu, where  # noqa: F401

from tensoracle.core import ArgumentError, BuildError, ExecutionError, SampleCheckError, StateError
from tensoracle.runtime import Buckets
from tensoracle.runtime.generation.layout import Heads, Layout, Sizes, generator_notes
from tensoracle.runtime.generation.steps import Steps
from tensoracle.runtime.pytorch.generation.conditioning import steady_reference

# ruff: noqa: F811
PROMPT = [9, 17, 33, 5, 101]


def new_tokens(model, batch, **options):
    """transformers' own, with each row cut after its end."""
    plain = (
        {"force_unique_generate_call": True, "return_dict_in_generate": True}
        if "input_features" in batch
        else {}
    )
    result = model.generate(**batch, **options | plain)
    rows = getattr(result, "sequences", result).tolist()
    start = (
        4 - options.get("return_timestamps", 0)
        if plain
        else 1
        if model.config.is_encoder_decoder
        else len(batch["input_ids"][0])
    )
    end = options.get("eos_token_id", model.generation_config.eos_token_id)
    return [row[start : row.index(end, start) + 1 if end in row[start:] else None] for row in rows]


@pytest.fixture
def llama(where):
    model = make("llama")
    with where.generator(model) as generator:
        yield model, generator


@pytest.mark.parametrize(
    "kind",
    [
        "llama",
        "qwen3",
        "gemma3_text",
        "gemma2",
        "mistral",
        "gpt2",
        "bloom",
        "t5",
        "bart",
        "m2m_100",
        "whisper",
    ],
)
def test_a_padded_batch_has_the_greedy_text_of_transformers(where, kind):
    model = make(kind)
    batch = batch_for(model, 3, 21, 12)
    with where.generator(model) as generator:
        assert generator.generate(batch, max_new_tokens=14) == new_tokens(model, batch, max_new_tokens=14)


def test_a_row_goes_on_from_one_span_of_the_cache_to_the_next(where):
    model = make("llama")
    with where.generator(model, {"batch": 2, "tokens": 600}) as generator:
        assert generator._layout.spans == (256, 768)
        for batch in (batch_for(model, 252, 3), batch_for(model, 100, 592)):
            assert generator.generate(batch, max_new_tokens=8) == new_tokens(model, batch, max_new_tokens=8)


@pytest.mark.parametrize(("kind", "layers"), [("t5", "num_layers"), ("bloom", "num_hidden_layers")])
def test_the_exported_graphs_give_the_same_text(stand_in_gpu, kind, layers):
    model, sizes = (
        make(kind, **{layers: 1}),
        {"tokens": 600, "source": 30} if kind == "t5" else {"tokens": 32},
    )
    batch = batch_for(model, 3, 21)
    with stand_in_gpu(exported=True).generator(model, {"batch": 2, **sizes}) as generator:
        assert generator.generate(batch, max_new_tokens=6) == new_tokens(model, batch, max_new_tokens=6)


@pytest.mark.parametrize("length", [1, 16, 17, 88, 95])
def test_a_prompt_may_have_any_length_up_to_the_capacity(llama, length):
    model, generator = llama
    batch, most = batch_for(model, length), min(8, 96 - length)
    assert (
        generator.generate(batch["input_ids"][0], max_new_tokens=most)
        == new_tokens(model, batch, max_new_tokens=most)[0]
    )


def test_rows_end_at_their_own_times_and_a_stream_shows_it(llama):
    model, generator = llama
    batch = batch_for(model, 4, 9, 6)
    options = {"max_new_tokens": 12, "eos_token_id": new_tokens(model, batch, max_new_tokens=3)[1][2]}
    rows = generator.generate(batch, **options)
    assert rows == new_tokens(model, batch, **options)
    assert len(rows[1]) <= 3 < len(rows[0])
    streamed = list(generator.stream(batch, **options))
    assert [list(row) for row in zip(*streamed, strict=True)] == [
        row + [None] * (12 - len(row)) for row in rows
    ]


def test_penalties_and_suppressed_tokens_are_those_of_transformers(llama):
    model, generator = llama
    batch = batch_for(model, 7)
    plain = generator.generate(batch, max_new_tokens=30)
    for options in (
        {"repetition_penalty": 1.8},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": plain[0][1:4]},
        {"begin_suppress_tokens": plain[0][:1]},
        {"eos_token_id": plain[0][1], "min_new_tokens": 5},
    ):
        found = generator.generate(batch, max_new_tokens=30, **options)
        assert found == new_tokens(model, batch, max_new_tokens=30, **options), options
        assert found != plain, options


def test_a_seed_repeats_its_text_and_no_seed_does_not(llama):
    _, generator = llama
    texts = [
        generator.generate(PROMPT, min_new_tokens=20, max_new_tokens=20, temperature=2, seed=seed)
        for seed in (1, 1, 2, None, None)
    ]
    assert texts[0] == texts[1]
    assert len(set(map(tuple, texts))) == 4
    assert generator.generate(PROMPT, max_new_tokens=5, temperature=0) == generator.generate(
        PROMPT, max_new_tokens=5
    )


def test_a_second_turn_feeds_only_what_is_new(llama, monkeypatch):
    model, generator = llama
    second = [*PROMPT, *generator.generate(PROMPT, max_new_tokens=9), 44, 45]
    fed, feed = [], Steps.feed
    monkeypatch.setattr(
        Steps, "feed", lambda self, ids, *rest: (fed.append(ids.shape[1]), feed(self, ids, *rest))
    )
    for prompt in (second, [*second, 7, 8, 9], [*second[:-1], 3, 3, 3, 3, 3, 3]):
        assert [generator.generate(prompt, max_new_tokens=6)] == new_tokens(
            model, {"input_ids": torch.tensor([prompt])}, max_new_tokens=6
        )
    assert fed == [3, 3, 21]


def test_whisper_detects_the_language_and_gives_timestamps(where):
    model = make("whisper")
    batch = batch_for(model, 1, 1, 1)
    with where.generator(model) as generator:
        for options in ({"language": "French", "task": "translate"}, {"return_timestamps": True}):
            assert generator.generate(batch, max_new_tokens=16, **options) == new_tokens(
                model, batch, max_new_tokens=16, **options
            )
        for source, options, words in (
            (batch, {"language": "xx"}, "this model has de, en, fr"),
            (np.zeros((8, 99)), {}, r"shape \(8, 99\); give \(8, 100\)"),
            (np.full((8, 100), np.nan), {}, "NaN"),
        ):
            with pytest.raises(ArgumentError, match=words):
                generator.generate(source, **options)


def test_a_wrong_request_is_refused_before_anything_runs(llama):
    _, generator = llama
    launches = generator._steps.launches
    for prompt, options, words in (
        ([], {}, "the prompt is empty"),
        ([[1], []], {}, "row 1 of the prompt is empty"),
        ([[1, 2]], {"attention_mask": [[0, 0]]}, "is empty"),
        ([[1, 2]], {"attention_mask": [1, 1]}, "does not have the shape"),
        ([1, VOCABULARY], {}, "has 200; the vocabulary's ids are 0 to 199"),
        ([-1], {}, "has -1"),
        (np.array([1.5]), {}, "has 1.5"),
        (np.ones((1, 2, 2), int), {}, r"has \[1, 1\]"),
        ("hello", {}, "tokenize it"),
        ([[1]] * 5, {}, "5 rows, and this generator takes 4"),
        ([1] * 90, {"max_new_tokens": 7}, "past the capacity of 96"),
        ([1] * 96, {}, "past the capacity of 96"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens is -1"),
        ([1], {"temperature": float("nan")}, "temperature is nan"),
        ([1], {"top_p": 1.5}, "from 0 to 1"),
        ([1], {"top_k": 0.5}, "give an integer"),
        ([1], {"repetition_penalty": 0}, "above 0"),
        ([1], {"suppress_tokens": [VOCABULARY]}, "ids from 0 to 199"),
        ([1], {"language": "en"}, "is for Whisper"),
    ):
        for method in (generator.generate, generator.stream):
            with pytest.raises(ArgumentError, match=words):
                method(prompt, **options)
    with pytest.raises(TypeError, match="'num_beams'"):
        generator.generate([1], num_beams=2)
    assert generator.generate([1], max_new_tokens=0) == []
    assert generator._steps.launches == launches


def test_a_dropped_stream_stops_and_a_kept_one_loses_nothing(llama):
    _, generator = llama
    options = {"max_new_tokens": 20, "min_new_tokens": 20}
    first, second = (generator.generate(prompt, **options) for prompt in (PROMPT, [7]))
    launches, dropped = generator._steps.launches, generator.stream(PROMPT, **options)
    assert next(dropped) == first[0]
    del dropped
    gc.collect()
    assert generator.generate([7], max_new_tokens=1) == second[:1]
    assert generator._steps.launches - launches == 3
    streams = (generator.stream(prompt, **options) for prompt in (PROMPT, [7]))
    assert list(zip(*streams, strict=True)) == list(zip(first, second, strict=True))


def test_ctrl_c_at_any_moment_leaves_it_usable(llama):
    _, generator = llama
    wanted, interrupted = generator.generate(PROMPT, max_new_tokens=4), 0
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.geomspace(2e-5, 1e-2, 25):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(200):
                    generator.generate(PROMPT, max_new_tokens=80, min_new_tokens=80)
            except KeyboardInterrupt:
                interrupted += 1
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(generator.generate, PROMPT, max_new_tokens=4).result(30) == wanted
    finally:
        signal.signal(signal.SIGALRM, before)
    assert interrupted == 25


def test_threads_take_turns(llama):
    _, generator = llama
    prompts = [[5 + index] * (1 + index) for index in range(6)]
    wanted = [generator.generate(prompt, max_new_tokens=8) for prompt in prompts]
    barrier = threading.Barrier(6)

    def ask(index):
        barrier.wait()
        return list((generator.stream if index % 2 else generator.generate)(prompts[index], max_new_tokens=8))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == wanted


def test_logits_that_are_not_finite_are_an_error_and_spoil_no_later_request(where):
    model = make("llama", tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[199] = float("nan")
    with where.generator(model) as generator:
        wanted = generator.generate([5], max_new_tokens=4)
        with pytest.raises(ExecutionError, match="row 0 are not finite at new token 1"):
            generator.generate([5] * 9 + [199], max_new_tokens=4)
        assert generator.generate([5], max_new_tokens=4) == wanted
        stream = generator.stream([5], max_new_tokens=4)
        next(stream)
    for use in (lambda: next(stream), lambda: generator.generate([5])):
        with pytest.raises(StateError, match="closed"):
            use()


@pytest.mark.parametrize("fault", ["no mask", "a wrong start near the end", "swapped rows"])
def test_the_check_finds_a_wrong_step(stand_in_gpu, monkeypatch, fault):
    where, feed, set_mask = stand_in_gpu(), Steps.feed, Steps.set_mask
    if fault == "no mask":
        monkeypatch.setattr(Steps, "set_mask", lambda self, mask: set_mask(self, mask | (np.arange(96) < 4)))
    elif fault == "swapped rows":
        monkeypatch.setattr(
            Steps, "feed", lambda self, ids, *rest: feed(self, ids[[0, 1, 3, 2][: len(ids)]], *rest)
        )
    else:
        monkeypatch.setattr(
            Steps, "feed", lambda self, ids, places, start: feed(self, ids, places, min(start, 93))
        )
    with pytest.raises(SampleCheckError, match="gives wrong answers on the stand-in: at a batch of"):
        where.generator(make("llama"))


def test_what_can_have_no_generator_is_refused_with_the_cause(stand_in_gpu):
    where = stand_in_gpu()
    with pytest.raises(BuildError, match="keeps a recurrent or other state"):
        where.generator(make("mamba"))
    for dims, words in (
        ({"length": 5}, "takes 'batch', 'tokens', 'prompt'"),
        ({"tokens": 0}, "give a positive size"),
        ({"tokens": 2000}, "at most 1024"),
        ({"tokens": 64, "prompt": Buckets(128)}, "at most 64"),
    ):
        with pytest.raises(ArgumentError, match=words):
            where.generator(make("gpt2"), dims)


def test_the_check_refuses_a_generator_that_is_off_at_one_step_alone(stand_in_gpu, monkeypatch):
    where, logits, calls = stand_in_gpu(), Steps.logits, []
    monkeypatch.setattr(
        Steps, "logits", lambda self: (calls.append(1), logits(self) * (1 + (len(calls) == 2)))[1]
    )
    with pytest.raises(SampleCheckError, match="at a batch of 1"):
        where.generator(make("llama"))


def test_the_check_is_given_no_tokens_on_which_rounding_tips_the_model():
    class Touchy(torch.nn.Embedding):
        """For one token it adds a large multiple of a difference that only rounding makes."""

        def forward(self, ids):
            rows = super().forward(ids)
            return rows + 1e4 * (self.same(rows) - rows) * (ids == self.token)[..., None]

    model, heads = (
        make("llama"),
        tuple(Heads(layer, kind, 2, 16) for layer in (0, 1) for kind in ("keys", "values")),
    )
    layout = Layout(Sizes((1,), (1, 16), 32), "float16", (32,), VOCABULARY, VOCABULARY, heads, None)
    first = steady_reference(model, layout, 0, 0.03)
    assert first.draw == 0
    table = model.get_input_embeddings()
    table.__class__, table.same, table.token = Touchy, torch.nn.Identity(), first.script.prompt.ids[1, -1]
    chosen = steady_reference(model, layout, 0, 0.03)
    assert table.token not in chosen.script.prompt.ids[chosen.script.prompt.mask == 1]


def test_an_entry_with_three_draws_of_each_script_is_checked_on_the_first():
    facts = {"build": {"notes": {"generator": {"format": 1, "answers": list("abcdef")}}}}
    notes = generator_notes(SimpleNamespace(describe=lambda: json.dumps(facts)))
    assert notes["answers"] == [(0, "a"), (0, "d")]
