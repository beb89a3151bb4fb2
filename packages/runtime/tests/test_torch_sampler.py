"""The kernel that chooses tokens, against transformers' logits processors."""

from types import SimpleNamespace

import numpy as np
import pytest
import stand_in_steps
from generating_models import torch, transformers
from generation_fixtures import host_kernel

from tensoracle.runtime.generation.decoding import Prompt, positions_of
from tensoracle.runtime.generation.driver import Queue
from tensoracle.runtime.generation.sampler import NOT_FINITE, Rules, Sampler, compile_sampler, open_sampler
from tensoracle.runtime.pytorch.generation.processors import with_processors

ROWS, CAPACITY = 3, 4100


class Bench:
    """A sampler over logits that the test gives."""

    def __init__(self, queue, kernel, count):
        self.queue, self.count = queue, count
        layout = SimpleNamespace(logits=count, sizes=SimpleNamespace(batches=(ROWS,), capacity=CAPACITY))
        self.addresses = {
            name: queue.allocate(4 * ROWS * count) for name in ("logits", "ids", "positions", "start", "last")
        }
        steps = SimpleNamespace(
            layout=layout, queue=queue, allocate=queue.allocate, addresses=self.addresses, batch=ROWS
        )
        self.sampler = Sampler(steps, kernel)

    def start(self, rules, prompt):
        self.sampler.prepare(rules, prompt.ids, prompt.mask, prompt.positions)

    def choose(self, logits):
        self.queue.upload(self.addresses["logits"], logits)
        self.sampler.choose()
        return self.queue.download(self.sampler.addresses["scores"], logits.shape, np.float32)


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def bench(request, tmp_path_factory):
    if request.param == "stand-in":
        yield Bench(stand_in_steps.HostQueue(0), host_kernel(tmp_path_factory.getbasetemp()), 301)
        return
    queue = Queue(0)
    with queue.scope():
        yield Bench(queue, open_sampler(compile_sampler()), 51_867)
    queue.close()


def prompt_of(ids):
    mask = np.ones_like(ids)
    return Prompt(ids, mask, positions_of(mask))


def stamps(count):
    config = SimpleNamespace(
        no_timestamps_token_id=count - 41, eos_token_id=count - 50, max_initial_timestamp_index=5
    )
    return transformers.WhisperTimeStampLogitsProcessor(config, 4)


T = transformers
CASES = {
    "penalty": lambda count: [T.RepetitionPenaltyLogitsProcessor(1.7)],
    "ngrams": lambda count: [T.NoRepeatNGramLogitsProcessor(2), T.ForcedEOSTokenLogitsProcessor(12, 9)],
    "suppressed": lambda count: [
        T.MinNewTokensLengthLogitsProcessor(4, 30, count - 50),
        T.SuppressTokensAtBeginLogitsProcessor([1, 2], 4),
        T.SuppressTokensLogitsProcessor([0, count - 1]),
    ],
    "timestamps": lambda count: [T.SuppressTokensLogitsProcessor([count - 50]), stamps(count)],
    "top_k": lambda count: [T.TemperatureLogitsWarper(0.7), T.TopKLogitsWarper(50)],
    "top_p": lambda count: [T.TopPLogitsWarper(0.9)],
    "top_p=0": lambda count: [T.TopPLogitsWarper(0)],
    "top_k, top_p, min_p": lambda count: [
        T.TopKLogitsWarper(99),
        T.TopPLogitsWarper(0.8),
        T.MinPLogitsWarper(0.02),
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_the_scores_are_those_of_transformers_processors(bench, case):
    random, processors, samples = np.random.default_rng(0), CASES[case](bench.count), case.startswith("top")
    prompt = prompt_of(random.integers(0, 6, (ROWS, 4)))
    bench.start(with_processors(Rules((bench.count - 50,), samples=samples), processors, prompt), prompt)
    ids = torch.tensor(prompt.ids)
    for length in range(4, 24):
        logits = 3 * random.standard_normal((ROWS, bench.count), np.float32)
        # A few likely tokens, so that some repeat; and now and then likely timestamps.
        logits[:, :6] += 12
        logits[:, -40:] += 8 * random.integers(0, 2, (ROWS, 1))
        logits[:, bench.count - 50] = -20
        found, expected = (
            bench.choose(logits),
            T.LogitsProcessorList(processors)(ids, torch.tensor(logits)).numpy(),
        )
        # A token at the very edge of top-p may fall on either side.
        differs = np.isinf(found) != np.isinf(expected)
        assert differs.sum() <= ("top_p" in case)
        np.testing.assert_allclose(found[~differs], expected[~differs], rtol=1e-6)
        tokens = bench.sampler.chosen[:, length]
        assert (
            np.isfinite(found[range(ROWS), tokens]).all() if samples else (tokens == expected.argmax(1)).all()
        )
        ids = torch.cat([ids, torch.tensor(tokens)[:, None]], 1)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.6, "top_k": 12, "top_p": 0.9}])
def test_sampled_tokens_follow_their_distribution(bench, options):
    logits = np.full((ROWS, bench.count), -np.log(bench.count), np.float32)
    logits[:, :20] = np.random.default_rng(1).standard_normal(20)
    bench.start(Rules(samples=True, seed=7, **options), prompt_of(np.zeros((ROWS, 1), int)))
    scores = bench.choose(logits)[0]
    for _ in range(3999):
        bench.sampler.choose()
    bench.queue.wait()
    drawn, shares = bench.sampler.chosen[:, 1:4001], torch.tensor(scores).double().softmax(0).numpy()
    # The many unlikely tokens count as one.
    counts, expected = (
        np.bincount(drawn.ravel().clip(max=20), minlength=21),
        np.append(shares[:20], shares[20:].sum()) * drawn.size,
    )
    possible = expected > 0
    assert not counts[~possible].any()
    # For 20 degrees of freedom or fewer, chi-squared exceeds this once in 10,000 seeds.
    assert ((counts - expected)[possible] ** 2 / expected[possible]).sum() < 53
    for one, other in ((drawn[0, 1:], drawn[0, :-1]), (drawn[0], drawn[1])):
        assert abs((one == other).mean() - (shares**2).sum()) < 0.025


def test_a_logit_that_is_not_finite_marks_its_row_alone(bench):
    logits = np.zeros((ROWS, bench.count), np.float32)
    logits[:, -1] = np.nan, np.inf, 50
    for rules in (Rules(), Rules(samples=True, top_p=0.5)):
        bench.start(rules, prompt_of(np.zeros((ROWS, 1), int)))
        bench.choose(logits)
        assert bench.sampler.chosen[:, 1].tolist() == [NOT_FINITE, NOT_FINITE, bench.count - 1]


def test_processors_that_the_kernel_would_get_wrong_are_left_to_transformers():
    class Mine(T.TopKLogitsWarper):
        pass

    prompt = prompt_of(np.zeros((1, 4), int))
    for processors in (
        [Mine(3)],
        [T.TopPLogitsWarper(0.5), T.TemperatureLogitsWarper(2.0)],
        [T.TemperatureLogitsWarper(2.0), T.TemperatureLogitsWarper(2.0)],
        [T.TopPLogitsWarper(0.5, min_tokens_to_keep=2)],
        [T.NoBadWordsLogitsProcessor([[3, 4]])],
        [T.RepetitionPenaltyLogitsProcessor(1.2, prompt_ignore_length=2)],
    ):
        assert with_processors(Rules(samples=True), processors, prompt) is None
