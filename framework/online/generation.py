"""The interface of a generation back end. Token ids go in and come out; text is never involved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from framework.data.example import Ids, Logps
from framework.online.stop_strings import StopStrings

__all__ = ["Generator", "Request", "Sample", "Sampling"]


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn, and when a sample ends."""

    max_new_tokens: int
    temperature: float  # 0 is greedy
    top_p: float
    stop_ids: tuple[int, ...]
    top_k: int = 0  # 0 for all tokens
    min_p: float = 0.0
    stop: StopStrings | None = None  # a back end may pass over these, since its samples are cut there afterwards


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt to draw samples for."""

    prompt: Ids
    seeds: tuple[int, ...]  # one for each sample; consecutive numbers
    # A lower limit than Sampling's. A back end may pass over it, since its samples are cut there afterwards.
    max_new_tokens: int | None = None
    # For each seed, the number of the episode that asks, and may ask again; empty for single turns.
    episodes: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Sample:
    """The tokens that were drawn after a prompt."""

    ids: Ids  # with the stop token, if one came
    logps: Logps | None  # over the whole vocabulary, at the sampling temperature; None if the back end has none
    finished: bool  # False if it was cut off at max_new_tokens


class Generator(Protocol):
    """A generation back end: it draws samples from the policy's current weights.

    It is built on every rank as `Generator(policy, longest, **options)`, where `longest` is the most tokens that a
    prompt and its sample can have. All ranks call each method together. A back end may also have:

    - `configure(config, options)`, a static method that checks the options before any weights load and gives them back;
    - `release()`, to free its memory before training goes on. `generate` may follow it without an `update`;
    - `submit(request, sampling)`, which gives a `concurrent.futures.Future` of one request's samples at once. Any
      thread of any rank may call it alone, also while the policy trains. A request that fails there goes to `generate`;
    - `end_episodes(episodes)`, which tells it that these of `Request.episodes` will not ask again;
    - `sampling_options`, those of `top_k` and `min_p` that it applies. A run that sets another is refused;
    - `whole_groups = True`, so that a group is not split even where there are more ranks than prompts;
    - `max_logp_gap`, to stop the run if its first log-probs are further than that from the trainer's, on average;
    - `device_bytes(options, sizes)`, a static method that tells `task=plan` what it holds on a rank's GPU;
    - `model_options` and `memory_options`, the names of its options that name a model, and that bound its memory.
    """

    def update(self) -> None:
        """Takes over the policy's weights. Called before the first rollout, and whenever they have changed since."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        """Samples for this rank's share of the work, which may be empty. No other rank is asked for the same."""

    def close(self) -> None: ...
