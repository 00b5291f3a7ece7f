"""The `local` back end, and its decoding loop, which decides which samples run within the cache's budget."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from framework.errors import UserError
from framework.model.routers import ROUTING
from framework.model.runner import Decode, ModelRunner
from framework.model.tower import ROTARY
from framework.online.generation import Request, Sample, Sampling, allowed_gap
from framework.online.local.cache import Cache
from framework.online.local.draft import Draft, Prompt, gumbel_noise, pick
from framework.online.local.mixers import Decoding, Prefill
from framework.parallel.mesh import on_all, to_device
from framework.parallel.shard import Allowed
from framework.system import signals
from framework.system.bounds import Positive, PositiveInt

if TYPE_CHECKING:
    from framework.planning.memory import GenerationSizes

_STEPS = 8  # between two waits for the device
# A sample starts only if it, and each that runs, has room for so many more tokens, or for all of its own.
_HEADROOM = 512
_LOGIT_BYTES = 20  # for each sample and word: the logits, and the float32 copies that drawing a token makes


@dataclass
class LocalGenerator:
    """The back end that decodes with the policy's own weights, and holds at most `max_batch_tokens` at once.

    Only a sample that is longer than that on its own, with its prompt, takes more.
    """

    policy: ModelRunner
    longest: int
    max_batch_tokens: PositiveInt = 65536
    gather_weights: bool = True
    max_logp_gap: Positive | None = None

    memory_options = ("max_batch_tokens",)
    sampling_options = ("top_k", "min_p")
    reports_routing = takes_pictures = takes_grammars = True

    def __post_init__(self) -> None:
        self.max_logp_gap = self.max_logp_gap or allowed_gap(self.policy, exact_engines=True)
        self._cache = Cache(self.max_batch_tokens)

    @staticmethod
    def device_bytes(options: Mapping[str, Any], sizes: "GenerationSizes") -> tuple[float, float]:
        """The gathered weights, and the cache with a pass over its prompts, or with a step of decoding."""
        sequence = sizes.prompt_tokens + sizes.new_tokens
        budget = max(options["max_batch_tokens"], sequence)
        held = min(sizes.prompts * (sizes.prompt_tokens + sizes.samples * sizes.new_tokens), budget)
        running = min(sizes.prompts * sizes.samples, budget // min(sizes.new_tokens, _HEADROOM))
        prefill = min(sizes.prompts * sizes.prompt_tokens, budget) * sizes.layer_bytes
        # A step copies one layer's keys and values, which are smaller than what a token needs to pass through a layer.
        decoding = held * min(sizes.kv_bytes, sizes.layer_bytes) + running * sizes.vocabulary * _LOGIT_BYTES
        return sizes.gathered_bytes * options["gather_weights"] + held * sizes.kv_bytes + max(prefill, decoding), 0.0

    def update(self) -> None:
        """Forgets what the old weights computed. The new ones are the policy's own tensors."""
        self._cache.clear()

    release = close = update

    def end_episodes(self, episodes: Iterable[int]) -> None:
        self._cache.forget(episodes)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        groups = [self._drafts(request, sampling) for request in requests]
        drafts = [draft for group in groups for draft in group]
        if self.policy.tower is not None:  # on all ranks, since gathering the weights is collective
            on_all(self.policy.mesh.world, lambda: self._check_pictures(drafts))
        self._cache.expect(sum(len(request.prompt) for request in requests) + sum(draft.limit for draft in drafts))
        try:
            with self.policy.decoding(self.gather_weights) as decode:
                _Scheduler(self._cache, sampling, decode, self.policy).complete(drafts)
        finally:
            if any(draft.remaining for draft in drafts):  # after a signal or an error; the caller throws these away
                self._cache.clear()
        self._cache.forget(draft for draft in drafts if draft.episode is None)
        return [[draft.sample() for draft in group] for group in groups]

    def _drafts(self, request: Request, sampling: Sampling) -> list[Draft]:
        prompt, limit, routers = Prompt(request, self.policy.tower), sampling.max_new_tokens, self.policy.routers
        if request.max_new_tokens is not None:
            limit = min(limit, request.max_new_tokens)
        episodes = request.episodes or [None] * len(request.seeds)
        drafts = [Draft(prompt, seed, limit, episode) for seed, episode in zip(request.seeds, episodes, strict=True)]
        for draft in drafts if sampling.routing else ():
            draft.routing = np.zeros((0, len(routers.layers), routers.k), routers.dtype)
        for draft in drafts:
            draft.matcher = self.policy.grammars.matcher(request.grammar) if request.grammar else None
        return drafts

    def _check_pictures(self, drafts: Sequence[Draft]) -> None:
        streams = [draft.prompt.stream for draft in drafts if draft.prompt.pictures and draft.prompt.stream is not None]
        if streams and self.policy.sharded and not self.gather_weights:
            raise UserError(
                "a prompt has a picture, and under ZeRO-3 generation=local needs the whole vision tower on each rank; "
                "set generation.gather_weights=true, or use vLLM"
            )
        if any(stream[-1, 0] for stream in streams):
            raise UserError("a prompt to sample from ends with a picture; put some text after it")


class _Scheduler:
    """One call's decoding loop: it starts the samples that fit, draws a few tokens each, and frees those that ended.

    A sample gets its slots as it grows. If they run out, the samples that started last step back, and go on later from
    the tokens that they have. Nothing here depends on a clock, so the same calls give the same bits.
    """

    def __init__(self, cache: Cache, sampling: Sampling, decode: Decode, policy: ModelRunner) -> None:
        self._cache, self._sampling, self._decode = cache, sampling, decode
        self._device, self._kernel, self._policy = policy.mesh.device, policy.kernel, policy
        banned = [token for token in sampling.banned_ids if token < policy.model.config.get_text_config().vocab_size]
        self._banned = to_device(torch.tensor(banned), self._device) if banned else None
        self._stop_ids = to_device(torch.tensor(sampling.stop_ids, dtype=torch.int64), self._device)
        self._waiting: deque[Draft] = deque()
        self._running: list[Draft] = []

    def complete(self, drafts: Sequence[Draft]) -> None:
        """Draws the drafts to their ends, unless a signal comes."""
        # Episodes that asked last go first: they are the ones still here when the cache cannot hold them all.
        recency = {owner: place for place, owner in enumerate(self._cache.owners())}
        self._waiting += sorted((d for d in drafts if d.remaining), key=lambda draft: -recency.get(draft.owner, -1))
        while (self._waiting or self._running) and not signals.requested():
            self._start_those_that_fit()
            self._draw(*self._next_batch())
            for draft in [draft for draft in self._running if not draft.remaining]:
                self._leave(draft)

    def _start_those_that_fit(self) -> None:
        cache, started = self._cache, []
        promised = sum(min(draft.remaining, _HEADROOM) for draft in self._running)
        while self._waiting:
            draft = self._waiting[0]
            context = draft.context()
            known = cache.longest_prefix(draft.owner, context)
            promised += min(draft.remaining, _HEADROOM)
            if self._running and len(context) - len(known) + promised > cache.spare(known):
                break
            cache.pin(known)
            draft.slots = np.concatenate([known, cache.allocate(len(context) - len(known))])
            cache.keep(draft.owner, context, draft.slots)
            self._running.append(self._waiting.popleft())
            started.append(draft)

        if new := [draft for draft in started if not cache.computed[draft.slots].all()]:
            prefill = Prefill(cache, new, self._policy.tower, self._device, self._kernel)
            with self._recording(prefill.new_slots):
                prefill.run(self._decode)
        for draft in started:
            draft.states = cache.states_after(draft.slots)
        cache.trim()

    def _recording(self, slots: Tensor) -> AbstractContextManager[None]:
        """Surrounds a pass. Its routing, if wanted, goes into the cache beside the keys, and is shared as they are."""
        store = partial(self._cache.write, ROUTING, slots)
        return self._policy.routers.recording(store) if self._sampling.routing else nullcontext()

    def _next_batch(self) -> tuple[list[Draft], int]:
        """The samples for the next steps, and the number of steps, for which there is then room."""
        # A prompt of one token has no recurrent state yet, and a batch has either all states or none.
        if bare := [draft for draft in self._running if not len(draft.slots)]:
            return bare, 1
        steps = min(_STEPS, *(draft.remaining for draft in self._running))
        while len(self._running) > 1 and len(self._running) * steps > self._cache.spare():
            self._waiting.appendleft(self._running[-1])
            self._leave(self._running[-1])
        return list(self._running), steps

    def _draw(self, batch: list[Draft], steps: int) -> None:
        cache = self._cache
        batch.sort(key=lambda draft: draft.slots.tobytes())
        fresh = cache.allocate(len(batch) * steps).reshape(len(batch), steps)
        paths = [np.concatenate([draft.slots, slots]) for draft, slots in zip(batch, fresh, strict=True)]
        mixer = Decoding(cache, paths, [draft.states for draft in batch], steps, self._device, self._kernel)
        drawn = self._steps(batch, mixer, steps).cpu().numpy()  # without a grammar, the one wait for the device
        mixer.finish()
        cache.computed[fresh] = True
        unused = []
        for draft, path, (tokens, logps) in zip(batch, paths, drawn, strict=True):
            length = len(draft.slots) + draft.extend(tokens.astype(int).tolist(), logps.tolist(), self._sampling)
            draft.slots = path[:length]
            unused.append(path[length:])
        cache.unpin(np.concatenate(unused))

    def _steps(self, batch: Sequence[Draft], mixer: Decoding, steps: int) -> Tensor:
        """Tokens and their log-probs, as [samples, 2, steps or fewer]. Those after a stop token mean nothing."""
        tokens = to_device(torch.tensor([draft.last_token for draft in batch]), self._device)
        everyone, noise = torch.arange(len(batch), device=self._device), None
        going: Tensor | None = None
        drawn, rotary = [], np.array([draft.prompt.rotary for draft in batch])
        seen = {"inputs": {ROTARY: to_device(torch.from_numpy(rotary), self._device)[None]}} if rotary.any() else {}
        matchers = {row: draft.matcher for row, draft in enumerate(batch) if draft.matcher is not None}
        for step in range(steps):
            positions = mixer.advance(going)
            with self._recording(mixer.new_slots):
                logits = self._decode(tokens[None], positions[None], mixer, everyone, **seen)
            masks = {row: matcher.compute_bitmask() for row, matcher in matchers.items()}  # while the device works
            if allowed := Allowed.of(masks, len(batch), self._device):
                logits = allowed.restrict(logits)
            if noise is None and self._sampling.temperature:
                own = [gumbel_noise(draft.seed, len(draft.tokens), steps, logits.shape[1]) for draft in batch]
                noise = to_device(torch.from_numpy(np.stack(own, axis=1)), self._device)
            tokens, logps = pick(logits, None if noise is None else noise[step], self._sampling, self._banned)
            drawn.append(torch.stack([tokens.double(), logps.double()], dim=1))
            if matchers:  # the next masks need these tokens, so under a grammar each step waits for the device
                known = tokens.tolist()
                for row, matcher in matchers.items():
                    matcher.consume_token(known[row])
            goes_on = (tokens[:, None] != self._stop_ids).all(1)
            if self._device.type != "cpu":
                going = goes_on if going is None else going & goes_on
            elif not goes_on.all():  # here it costs nothing to look, and a row that has ended would cost time
                break
            if signals.requested():
                break
        return torch.stack(drawn, dim=2)

    def _leave(self, draft: Draft) -> None:
        """Takes a sample out of the batch. Its tokens stay in the cache if it, or its episode, may come back."""
        if draft.routing is not None:  # tokens that were run again after stepping back keep what they were drawn under
            later = self._cache.read(ROUTING, draft.slots[len(draft.routing) :]).numpy()
            draft.routing = np.concatenate([draft.routing, later.astype(draft.routing.dtype)])
        if draft.remaining or draft.episode is not None:
            self._cache.keep(draft.owner, draft.context(), draft.slots)
            if draft.states:  # copied, since they are views of the whole batch's
                own = {layer: tuple(part.clone() for part in state) for layer, state in draft.states.items()}
                self._cache.states[int(draft.slots[-1])] = own
                self._cache.trim()
        self._cache.unpin(draft.slots)
        draft.slots, draft.states = draft.slots[:0].copy(), {}
        self._running.remove(draft)
