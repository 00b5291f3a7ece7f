"""A finished episode, and how its calls merge into the sequences that are trained on.

A call whose prompt begins with all of a branch's tokens extends that branch; any other starts a new one. With sampled
tokens in capitals, the calls (ab, C), (abcd, E) and (abx, Y) give the branches abCdE and abxY. So each sampled token is
trained once, after exactly the tokens that it was sampled after. The pack's trie then computes `ab` once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from framework.data.example import Continuation, Ids
from framework.online.generation import Sample

Messages = list[dict[str, Any]]

_TAIL = 8


@dataclass(frozen=True, eq=False)
class Episode:
    """What is kept of an episode, and sent to all ranks."""

    shared: int  # how many of the row's prompt tokens all branches begin with; the branches leave those out
    branches: tuple[Continuation, ...]  # `trained` marks what was sampled, and `sampler_logp` holds its log-probs
    last: Ids  # the last call's sample
    before_last: Ids  # the end of that call's prompt, where a template may have opened a block of reasoning
    calls: int
    # "done", "error", or the limit that ended it: "tokens", "context", "time", "length" (its last call's), or one that
    # the agent names, such as "turns".
    ending: str
    reward: float | None = None  # what the agent returned
    error: str | None = None  # what it raised
    messages: Messages | None = None  # the transcript
    prompt_messages: int = 0  # how many of those came before the model's first
    tools: Sequence[Any] | None = None  # those of the last chat call
    counts: Mapping[str, float] = field(default_factory=dict)
    turns: tuple[tuple[int, int], ...] = ()  # for each call in order: its branch, and how many tokens it sampled
    returned: bool = True  # False if an exception or a limit cut the agent short

    @property
    def failure(self) -> str | None:
        """What went wrong that was not the policy's doing. An agent may catch a time-out, and score it itself."""
        if self.error is not None:
            return f"the agent failed with {self.error}"
        if self.ending == "time" and self.reward is None:
            return "the episode ran for longer than env.timeout_seconds"
        return None

    @property
    def turn_of_token(self) -> np.ndarray:
        """For each of `ids`, the number of the call that sampled it."""
        branch, sizes = np.array(self.turns, int).reshape(-1, 2).T
        order = branch.argsort(kind="stable")
        return order.repeat(sizes[order])

    @property
    def ids(self) -> Ids:
        """All sampled tokens."""
        return np.concatenate([self.last[:0], *(branch.ids[branch.trained] for branch in self.branches)])

    @property
    def length(self) -> int:
        return sum(int(branch.trained.sum()) for branch in self.branches)

    @property
    def truncated(self) -> bool:
        return self.ending not in ("done", "error")


@dataclass(eq=False)
class Branch:
    """A sequence of tokens, with each sample in it and the place where that starts."""

    ids: Ids
    samples: list[tuple[int, Sample]]

    def continuation(self, skipped: int) -> Continuation:
        """The branch without its first `skipped` tokens, of which none was sampled."""
        trained = np.zeros(len(self.ids), bool)
        for start, sample in self.samples:
            trained[start : start + len(sample.ids)] = True
        logps = [sample.logps for _, sample in self.samples if sample.logps is not None]
        joined = np.concatenate(logps) if len(logps) == len(self.samples) else None
        return Continuation(self.ids[skipped:].copy(), trained[skipped:].copy(), sampler_logp=joined)


def merge(branches: list[Branch], prompt: Ids, sample: Sample) -> Branch:
    """Adds a call to the longest of the branches that it extends, or as a new one. Gives that branch."""
    extended = [branch for branch in branches if _begins_with(prompt, branch.ids)]
    if extended:
        branch = max(extended, key=lambda branch: len(branch.ids))
    else:
        branches.append(branch := Branch(prompt, []))
    branch.ids = np.concatenate([prompt, sample.ids], dtype=np.int32)
    branch.samples.append((len(prompt), sample))
    return branch


def shared_with(prompt: Ids, branches: Sequence[Branch]) -> int:
    """How many of a prompt's tokens all branches begin with, before any that was sampled."""
    count = len(prompt)
    for branch in branches:
        count = min(count, branch.samples[0][0])
        if len(differing := np.flatnonzero(branch.ids[:count] != prompt[:count])):
            count = int(differing[0])
    return count


def _begins_with(ids: Ids, prefix: Ids) -> bool:
    # Branches of one episode begin alike, so their ends tell them apart soonest.
    end = len(prefix)
    return np.array_equal(ids[max(end - _TAIL, 0) : end], prefix[-_TAIL:]) and np.array_equal(ids[:end], prefix)
