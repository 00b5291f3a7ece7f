"""A sample while it is being drawn: its own random numbers, the choice of each token, and its tokens so far."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from llguidance import LLMatcher
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from framework.data.example import token_keys
from framework.data.picture import PICTURE
from framework.model.routers import ROUTING
from framework.model.tower import Tower
from framework.online.generation import Request, Sample, Sampling
from framework.online.local.cache import Keys, Slots, States


def gumbel_noise(seed: int, first: int, count: int, vocabulary: int) -> NDArray[np.float32]:
    """[count, 2, about sqrt(vocabulary)], for a sample's tokens from the `first` on. They depend on nothing else."""
    stream, side = np.random.PCG64(seed), math.isqrt(vocabulary - 1) + 1
    return np.random.Generator(stream.advance(first * 2 * side)).gumbel(size=(count, 2, side)).astype(np.float32)


def pick(
    logits: Tensor, noise: Tensor | None, sampling: Sampling, banned: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-prob before any truncation. With no `noise`, the likeliest not `banned`."""
    logp = (logits / (sampling.temperature or 1.0)).log_softmax(1)
    allowed = logp if banned is None else logp.index_fill(1, banned, -torch.inf).log_softmax(1)
    tokens = allowed.argmax(1) if noise is None else _draw(_truncated(allowed, sampling), noise)
    return tokens, logp.gather(1, tokens[:, None])[:, 0]


def _truncated(logp: Tensor, sampling: Sampling) -> Tensor:
    """The log-probs [rows, vocabulary], with -inf outside `min_p`, then `top_k`, then `top_p` of what is left."""
    if sampling.min_p:
        logp = _at_least(logp, logp.amax(1, keepdim=True) + math.log(sampling.min_p))
    if 0 < sampling.top_k < logp.shape[1]:
        logp = _at_least(logp, logp.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        falling = logp.sort(1, descending=True).values
        shares = falling.softmax(1) if sampling.min_p or sampling.top_k else falling.exp()
        needed = (shares.cumsum(1) < sampling.top_p).sum(1, keepdim=True).clamp(max=logp.shape[1] - 1)
        logp = _at_least(logp, falling.gather(1, needed))
    return logp


def _at_least(logp: Tensor, least: Tensor) -> Tensor:
    return logp.masked_fill(logp < least, -torch.inf)


def _draw(logp: Tensor, noise: Tensor) -> Tensor:
    """Draws by the Gumbel-max trick, first among blocks of the vocabulary and then inside the block that won.

    That is exact, and takes 2 sqrt(vocabulary) random numbers a token. Inverting the cumulative distribution takes
    one, but there rounding in any logit moves every later boundary, so that batches of other shapes would disagree.
    """
    side = noise.shape[2]
    blocks = pad(logp, (0, side * side - logp.shape[1]), value=-torch.inf).unflatten(1, (side, side))
    block = (blocks.logsumexp(2) + noise[:, 0]).argmax(1)
    within = (blocks[torch.arange(len(logp), device=logp.device), block] + noise[:, 1]).argmax(1)
    return block * side + within


class Prompt:
    """A request's prompt, with what its samples share of it."""

    def __init__(self, request: Request, tower: Tower | None) -> None:
        self.ids, self.pictures = np.asarray(request.prompt, np.int64), request.pictures
        self.stream = request.inputs.get(PICTURE)
        self.keys = self.ids if self.stream is None else token_keys(request.prompt, {PICTURE: self.stream})
        offsets = None if tower is None or self.stream is None else tower.rotary_offsets(self.stream, self.pictures)
        self.rotary = np.zeros(3, np.int64) if offsets is None else offsets[-1]  # M-RoPE's offset of all that follows


class Draft:
    """A prompt, and the tokens drawn after it so far.

    While it runs, the cache has all of these but the very last, which is the next step's input.
    """

    def __init__(self, prompt: Prompt, seed: int, limit: int, episode: int | None) -> None:
        self.prompt, self.limit, self.episode, self.seed = prompt, limit, episode, seed
        self.routing: NDArray[np.integer] | None = None  # if it is recorded: that of its first tokens
        self.matcher: LLMatcher | None = None  # if it has a grammar: the parser, which has read all tokens drawn
        self.tokens: list[int] = []
        self.logps: list[float] = []
        self.finished = False
        self.slots: Slots = np.zeros(0, np.int64)
        self.states: States = {}

    @property
    def owner(self) -> Hashable:
        """Whom the cache keeps its sequence for."""
        return self if self.episode is None else self.episode

    @property
    def last_token(self) -> int:
        return self.tokens[-1] if self.tokens else int(self.prompt.ids[-1])

    @property
    def remaining(self) -> int:
        """How many more tokens it may draw."""
        return 0 if self.finished else self.limit - len(self.tokens)

    def context(self, ids: bool = False) -> Keys:
        """The keys of all tokens but the last, or their `ids`."""
        return np.concatenate([self.prompt.ids if ids else self.prompt.keys, np.array(self.tokens, np.int64)])[:-1]

    def extend(self, tokens: Sequence[int], logps: Sequence[float], sampling: Sampling) -> int:
        """Adds tokens up to the first stop token or stop string, and says how many that was."""
        before = len(self.tokens)
        for token, logp in zip(tokens, logps, strict=True):
            self.tokens.append(token)
            self.logps.append(logp)
            if token in sampling.stop_ids:
                self.finished = True
                break
        if sampling.stop and (end := sampling.stop.end(self.tokens, before)) is not None:
            if end < len(self.tokens):
                self.states = {}  # they have seen tokens after the end
            self.tokens, self.logps, self.finished = self.tokens[:end], self.logps[:end], True
        return len(self.tokens) - before

    def sample(self) -> Sample:
        inputs = {}
        if self.routing is not None:
            never_run = len(self.prompt.ids) + len(self.tokens) - len(self.routing)
            inputs[ROUTING] = np.pad(self.routing, ((0, never_run), (0, 0), (0, 0)))
        return Sample(np.array(self.tokens, np.int32), np.array(self.logps, np.float32), self.finished, inputs=inputs)
