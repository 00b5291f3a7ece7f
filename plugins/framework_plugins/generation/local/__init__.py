"""`generation=local`: generation with the very model that is being trained.

- `LocalGenerator`, here, is the back end;
- `scheduler` runs the decoding loop, on a `draft` of each sample;
- `cache` holds keys, values and recurrent states: a shared prefix's once, and an episode's between its turns;
- `prefill` and `decoding` are the mixers through which the model's layers reach the cache, the second by `tiles`;
- `picker` draws each sample's next token from its own seed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from framework.model.runner import ModelRunner
from framework.online.generation import Request, Sample, Sampling
from framework.online.worker import allowed_gap
from framework.system.bounds import Positive, PositiveInt
from framework_plugins.generation import footprint
from framework_plugins.generation.local.cache import Cache
from framework_plugins.generation.local.draft import Draft
from framework_plugins.generation.local.scheduler import Scheduler


@dataclass(frozen=True)
class LocalGenerator:
    """The back end that decodes with the policy's own weights, and holds at most `max_batch_tokens` at once.

    Only a sample that is longer than that on its own, with its prompt, takes more.
    """

    policy: ModelRunner
    longest: int
    max_batch_tokens: PositiveInt = 65536
    gather_weights: bool = True
    max_logp_gap: Positive | None = None
    _cache: Cache = field(init=False, repr=False, compare=False)

    memory_options = ("max_batch_tokens",)
    sampling_options = ("top_k", "min_p")
    device_bytes = staticmethod(footprint.local_bytes)

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_logp_gap", self.max_logp_gap or allowed_gap(self.policy, exact_engines=True))
        object.__setattr__(self, "_cache", Cache(self.max_batch_tokens))

    def update(self) -> None:
        """Forgets what the old weights computed. The new ones are the policy's own tensors."""
        self._cache.clear()

    def release(self) -> None:
        self._cache.clear()

    def close(self) -> None:
        self._cache.clear()

    def end_episodes(self, episodes: Iterable[int]) -> None:
        self._cache.forget(episodes)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        groups = [_drafts(request, sampling) for request in requests]
        drafts = [draft for group in groups for draft in group]
        self._cache.expect(sum(len(request.prompt) for request in requests) + sum(draft.limit for draft in drafts))
        try:
            with self.policy.decoding(self.gather_weights) as decode:
                Scheduler(self._cache, sampling, decode, self.policy).complete(drafts)
        finally:
            if any(draft.remaining for draft in drafts):  # after a signal or an error; the caller throws these away
                self._cache.clear()
        self._cache.forget(draft for draft in drafts if draft.episode is None)
        return [[draft.sample() for draft in group] for group in groups]


def _drafts(request: Request, sampling: Sampling) -> list[Draft]:
    limit = sampling.max_new_tokens
    if request.max_new_tokens is not None:
        limit = min(limit, request.max_new_tokens)
    episodes = request.episodes or [None] * len(request.seeds)
    return [Draft(request.prompt, seed, limit, episode) for seed, episode in zip(request.seeds, episodes, strict=True)]
