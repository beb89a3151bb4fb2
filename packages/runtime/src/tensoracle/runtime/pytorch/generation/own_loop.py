"""transformers' `_sample`, carried out by the runtime's loop."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tensoracle.runtime.generation.decoding import Decoding, Prompt
from tensoracle.runtime.generation.sampler import Rules, Sampler
from tensoracle.runtime.generation.steps import Steps
from tensoracle.runtime.pytorch.generation.buffers import Buffers
from tensoracle.runtime.pytorch.generation.job import Job
from tensoracle.runtime.pytorch.generation.processors import sort_criteria, with_processors


def rules_for(job: Job, prompt: Prompt, vocabulary: int) -> Rules | None:
    """None if the job needs transformers' loop."""
    config, (_, ends, others) = job.config, sort_criteria(job.criteria)
    keeps = config.return_dict_in_generate and (config.output_scores or config.output_logits)
    # The GPU goes on with a row that the host has stopped, which its scores and its cache would show.
    if others and len(job.ids) > 1 and (keeps or job.returns_cache):
        return None
    pad = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
    rules = Rules(ends, pad if 0 <= pad < vocabulary else 0, bool(config.do_sample), seed=None)
    return with_processors(rules, job.processors, prompt)


class OwnLoop:
    """Its noise comes from torch's generator as that of `multinomial` does, so a seed gives PyTorch's text."""

    def __init__(self, job: Job, buffers: Buffers) -> None:
        self._job, self._buffers, self._rows = job, buffers, len(job.ids)
        self.tokens: list[list[int]] = []
        """Those of each step so far."""
        config, device = job.config, job.ids.device
        wanted = {"scores": config.output_scores, "logits": config.output_logits}
        self._kept: dict[str, list[torch.Tensor]] = {
            name: [] for name, is_so in wanted.items() if is_so and config.return_dict_in_generate
        }
        self._random = torch.cuda.default_generators[device.index] if device.type == "cuda" else None
        self._offsets: list[int] = []

    @contextlib.contextmanager
    def _around_choice(self) -> Iterator[None]:
        device, noise = self._job.ids.device, self._buffers.noise[: self._rows]
        if self._job.config.do_sample:
            drawn = (
                noise if noise.device == device else torch.empty_like(noise, device=device)
            ).exponential_()
            noise.copy_(drawn)
            self._offsets += [self._random.get_offset()] if self._random else []
        yield
        for name, kept in self._kept.items():
            kept.append(getattr(self._buffers, name)[: self._rows].to(device, copy=True))

    def kept(self, name: str) -> tuple[torch.Tensor, ...] | None:
        """The "scores" or the "logits" of each step so far, if the job asks for them."""
        return tuple(self._kept[name][: len(self.tokens)]) if name in self._kept else None

    def sequences(self) -> torch.Tensor:
        ids = self._job.ids
        return torch.cat([ids, torch.tensor(self.tokens, device=ids.device).T], 1)

    def run(self, steps: Steps, sampler: Sampler, prompt: Prompt, rules: Rules) -> None:
        """Raises ExecutionError for logits that are not finite."""
        job, (longest, _, criteria) = self._job, sort_criteria(self._job.criteria)
        most = max((longest or 0) - job.ids.shape[1], 1)
        decoding = Decoding(
            steps, sampler, prompt, rules, most, cached=job.cached, around=self._around_choice
        )
        pads = any(hasattr(own, "eos_token_id") for own in job.criteria)
        pad = int(job.config._pad_token_tensor) if pads else None
        stopped, so_far, streamer = [False] * self._rows, job.ids, job.arguments.get("streamer")
        while not all(stopped) and not decoding.is_over:
            pairs = zip(decoding.next(), stopped, strict=True)
            tokens: Any = [pad if is_stopped and pads else token for token, is_stopped in pairs]
            self.tokens.append(tokens)
            if streamer is not None:
                streamer.put(torch.tensor(tokens))
            stops = [stopped, decoding.ended]
            if criteria:
                so_far = torch.cat([so_far, torch.tensor(tokens, device=so_far.device)[:, None]], 1)
                answers = (torch.as_tensor(own(so_far, self.kept("scores"))) for own in criteria)
                stops += [answer.expand(self._rows).tolist() for answer in answers]
            stopped = list(map(any, zip(*stops, strict=True)))
        # The step that was queued ahead has drawn noise that PyTorch would not have.
        if self._random and self._offsets and self._random.get_offset() == self._offsets[-1]:
            self._random.set_offset(self._offsets[len(self.tokens) - 1])


class Replay:
    """A logits processor and a streamer, with which PyTorch goes on from the tokens that the caller already has."""

    def __init__(self, job: Job, tokens: list[list[int]]) -> None:
        self._length, self._tokens, self._streamer = job.ids.shape[1], tokens, job.arguments.get("streamer")
        self._streamed = 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if (step := input_ids.shape[1] - self._length) >= len(self._tokens):
            return scores
        forced = torch.tensor(self._tokens[step], device=scores.device).clamp(0, scores.shape[1] - 1)
        return torch.full_like(scores, -float("inf")).scatter(1, forced[:, None], 0)

    def put(self, tokens: torch.Tensor) -> None:
        self._streamed += 1
        if self._streamer is not None and self._streamed > len(self._tokens):
            self._streamer.put(tokens)

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()
