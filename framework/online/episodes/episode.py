"""An episode: its calls and limits while it runs, and the sequences to train on that it leaves.

A call whose prompt begins with all of a branch's tokens extends that branch; any other starts a new one. With sampled
tokens in capitals, the calls (ab, C), (abCd, E) and (abx, Y) give the branches abCdE and abxY. So each sampled token is
trained once, after exactly the tokens that it was sampled after. The pack's trie then computes `ab` once.

Tokens are compared with the input streams that a call gives, such as pictures. Those that the back end reports, such as
routing, differ between calls by rounding, so a token keeps what the first call that ran it reported. The first call
above runs ab, and the second Cd: each sampled token is trained under the routing that the token before it had then.

Calls that are made as different roles never share a branch, so each role's part is an episode of its own.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framework.data.example import Continuation, Example, Ids, Inputs, token_keys
from framework.data.picture import PICTURE, Picture
from framework.data.tokenize.pictures import Album
from framework.data.trie import common_length
from framework.errors import UserError
from framework.online.generation import Sample, StopStrings
from framework.online.rewards.function import RowId

Messages = list[dict[str, Any]]
Order = tuple[int, int, int]  # no two calls of an episode have the same

_TAIL = 8
_ENDING_TOKENS = 16
# Anthropic's words and then OpenAI's. Harnesses, and LiteLLM, know an overflow by them and compact their context.
TOO_LONG = "prompt is too long: this model's maximum context length is"
_REASONS = {
    "tokens": "the episode has sampled all of its env.max_tokens",
    "context": f"{TOO_LONG} set by data.max_length, and the prompt leaves no room in it for a reply",
    "time": "the episode has run for longer than env.timeout_seconds",
}


class Turn(NamedTuple):
    """What is kept of one call."""

    branch: int
    tokens: int  # that it sampled
    reward: float | None = None  # the sum of what `llm.reward` gave it


@dataclass(frozen=True, eq=False)
class Episode:
    """What is kept of an episode, or of one role's part in it, and sent to all ranks."""

    shared: int  # how many of the row's prompt tokens all branches begin with; the branches leave those out
    branches: tuple[Continuation, ...]  # `trained` marks what was sampled, whose log-probs are in `sampler_logp`
    last: Ids  # the last call's sample
    before_last: Ids  # the end of that call's prompt, where a template may have opened a block of reasoning
    calls: int
    # "done", "error", or the limit that ended it: "tokens", "context", "time", "length" (its last call's), or one that
    # the agent names, such as "turns".
    ending: str
    reward: float | None = None  # what the agent returned; the mean, if it gave each role its own
    error: str | None = None  # what it raised
    messages: Messages | None = None  # the transcript
    prompt_messages: int = 0  # how many of those came before the model's first
    tools: Sequence[Any] | None = None  # those of the last chat call
    counts: Mapping[str, float] = field(default_factory=dict)
    turns: tuple[Turn, ...] = ()  # the calls, in order
    returned: bool = True  # False if an exception or a limit cut the agent short
    reported: Inputs = field(default_factory=dict)  # the back end's input streams for the `shared` tokens
    pictures: Mapping[int, Picture] = field(default_factory=dict)  # those that it was given beyond its row's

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
        branch, sizes = np.array([turn[:2] for turn in self.turns], int).reshape(-1, 2).T
        order = branch.argsort(kind="stable")
        return order.repeat(sizes[order])

    @property
    def turn_reward(self) -> float | None:
        """The sum of the calls' own rewards, if any has one."""
        given = [turn.reward for turn in self.turns if turn.reward is not None]
        return math.fsum(given) if given else None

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
    inputs: Inputs
    keys: NDArray[Any]  # `token_keys` of those two
    samples: list[tuple[int, Sample]] = field(default_factory=list)
    stretches: list[tuple[Inputs, int]] = field(default_factory=list)  # what each call reported of the tokens new to it

    @cached_property
    def reported(self) -> Inputs:
        """The back end's input streams, once the branch is complete. Its last token was never run."""
        return joined_inputs(*self.stretches, ({}, 1))

    def continuation(self, skipped: int) -> Continuation:
        """The branch without its first `skipped` tokens, of which none was sampled."""
        trained = np.zeros(len(self.ids), bool)
        for start, sample in self.samples:
            trained[start : start + len(sample.ids)] = True
        logps = [sample.logps for _, sample in self.samples if sample.logps is not None]
        streams = {"sampler_logp": np.concatenate(logps)} if len(logps) == len(self.samples) else {}
        ends = ((sample.constrained, start + len(sample.ids)) for start, sample in self.samples)
        constrained = tuple(replace(own, after=len(self.ids) - end) for own, end in ends if own)
        inputs = {**self.reported, **self.inputs}
        return Continuation(self.ids, trained, streams=streams, inputs=inputs, constrained=constrained).cut(skipped)


def merge(branches: list[Branch], prompt: Ids, sample: Sample, inputs: Inputs, reported: Inputs) -> Branch:
    """Adds a call to the longest of the branches that it extends, or as a new one. Gives that branch.

    Both kinds of stream begin at the prompt's first token, and may run on beyond the call's last.
    """
    ids = np.concatenate([prompt, sample.ids], dtype=np.int32)
    inputs = joined_inputs((_cut(inputs, 0, len(prompt)), len(prompt)), ({}, len(sample.ids)))
    keys, ran = token_keys(ids, inputs), 0
    if extended := [branch for branch in branches if _begins_with(keys[: len(prompt)], branch.keys)]:
        branch = max(extended, key=lambda branch: len(branch.ids))
        ran, branch.ids, branch.inputs, branch.keys = len(branch.ids) - 1, ids, inputs, keys
    else:
        branches.append(branch := Branch(ids, inputs, keys))
    branch.samples.append((len(prompt), sample))
    branch.stretches.append((_cut(reported, ran, len(ids) - 1), len(ids) - 1 - ran))
    return branch


def _cut(inputs: Inputs, start: int, stop: int) -> Inputs:
    """Copies, so that the rest can be freed."""
    return {name: np.array(values[start:stop]) for name, values in inputs.items()}


def joined_inputs(*parts: tuple[Inputs, int]) -> Inputs:
    """The input streams of stretches of so many tokens, one after another. Where one lacks a stream, it has zeros."""
    like = {name: values for inputs, _ in parts for name, values in inputs.items()}
    return {
        name: np.concatenate([own.get(name, np.zeros((n, *values.shape[1:]), values.dtype)) for own, n in parts])
        for name, values in like.items()
    }


def pictures_shown(example: Example) -> list[Picture]:
    """The pictures of a row's prompt, in order."""
    if (stream := example.inputs.get(PICTURE)) is None:
        return []
    return [example.pictures[key] for key in stream[stream[:, 1] == 0, 0].tolist() if key]


def _begins_with(ids: NDArray[Any], prefix: NDArray[Any]) -> bool:
    # Branches of one episode begin alike, so their ends tell them apart soonest.
    end = len(prefix)
    return np.array_equal(ids[max(end - _TAIL, 0) : end], prefix[-_TAIL:]) and np.array_equal(ids[:end], prefix)


class EpisodeOver(Exception):
    """What a call to the model raises once a limit allows no more. `ending` names that limit."""

    def __init__(self, ending: str) -> None:
        super().__init__(ending)
        self.ending = ending

    def __str__(self) -> str:
        return _REASONS.get(self.ending, "the episode has ended")


@dataclass(frozen=True)
class Limits:
    """What bounds an episode, and how many run at once."""

    context: int  # tokens in one sequence
    tokens: float = math.inf  # sampled, in all
    seconds: float = math.inf  # not counting the wait for the model
    concurrency: float = math.inf


@dataclass(eq=False)
class AgentTask:
    """One of an episode's asyncio tasks: the agent's own, or one that it has started."""

    episode: "LiveEpisode"
    parent: "AgentTask | None" = None
    depth: int = 0  # calls, one after another, that lead to its next: its own, its parents' and its ended children's

    def is_within(self, other: "AgentTask") -> bool:
        """Whether it is that task, or descends from it."""
        return self is other or (self.parent is not None and self.parent.is_within(other))


@dataclass(frozen=True, eq=False)
class Caller:
    """Stands for one `LLM` of an episode: the agent's own, a role's or a fork."""

    role: str | None = None


_AGENT = Caller()


@dataclass(frozen=True, eq=False)
class Prompt:
    """All that the model is given in a call."""

    ids: Ids
    inputs: Inputs = field(default_factory=dict)
    pictures: Mapping[int, Picture] = field(default_factory=dict)
    grammar: str | None = None  # which its sample must match

    @cached_property
    def digest(self) -> bytes:
        """It differs between two prompts that have the same ids and other pictures."""
        return hashlib.sha256(token_keys(self.ids, self.inputs).tobytes()).digest()


@dataclass(eq=False)
class Call:
    """A call to the model, from when it is made until it is answered."""

    episode: "LiveEpisode"
    prompt: Prompt
    max_new_tokens: int
    stop: StopStrings | None
    task: AgentTask | None  # the one that waits for it; None if it came over HTTP, or from outside the episode's tasks
    offset: int  # of its seed from the episode's
    depth: int  # the length of the longest chain of calls that lead to it
    caller: Caller = _AGENT
    future: Future[Sample] = field(default_factory=Future)

    @property
    def order(self) -> Order:
        """Its place among the episode's calls, which does not depend on which of two came first by the clock."""
        return self.depth, len(self.prompt.ids), self.offset


@dataclass(eq=False)
class _Answered:
    """A call that has been answered. It keeps no copy of its prompt."""

    order: Order
    caller: Caller
    task: AgentTask | None
    branch: Branch  # which begins with the call's prompt
    prompt_tokens: int
    sample: Sample
    reward: float | None = None

    @property
    def depth(self) -> int:
        return self.order[0]

    @property
    def prompt(self) -> Ids:
        return self.branch.ids[: self.prompt_tokens]


@dataclass(eq=False)
class LiveEpisode:
    """The state of an episode that has not been recorded yet. The host's lock guards it."""

    example: Example
    seed: int
    limits: Limits
    album: Album = field(default_factory=lambda: Album(None))  # its row's pictures, and those that it has been given
    tasks: set[AgentTask] = field(default_factory=set)  # those that have not ended; touched only on the event loop
    unanswered: set[Call] = field(default_factory=set)
    seconds: float = 0.0  # so far, not counting its waits for the model
    limit: str | None = None  # the one that it has met
    closed: bool = False
    addresses: dict[Caller, tuple[str, str]] = field(default_factory=dict)  # each URL and key that has been asked for
    fault: UserError | None = None  # ends the run

    # What the agent says of it.
    reward: float | None = None
    role_rewards: Mapping[str | None, float | None] = field(default_factory=dict)
    returned: bool = False
    error: str | None = None
    environment: Any = None
    transcript: tuple[Any, Messages] | None = None  # the prompt, and the messages after it
    on_scored: list[Callable[[], object]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)

    # Calls are merged as they are answered, so that memory does not grow with the square of the turns.
    _branches: dict[str | None, list[Branch]] = field(default_factory=dict)  # by role
    _answered: list[_Answered] = field(default_factory=list)
    _last_chats: dict[str | None, tuple[Order, Messages, Any]] = field(default_factory=dict)  # by role
    _sent: Counter[bytes] = field(default_factory=Counter)

    @cached_property
    def row_prompt(self) -> Prompt:
        return Prompt(self.example.prompt, self.example.inputs, self.example.pictures)

    @property
    def waits(self) -> bool:
        """Whether a call of its waits for the model."""
        return any(not call.future.cancelled() for call in self.unanswered)

    @property
    def at_work(self) -> bool:
        """Whether it may make a further call before any is answered.

        A task counts as waiting if it has a call waiting, or has started tasks that still run. Which task waits for a
        call that came over HTTP is not known, so each such call stands for one.
        """
        callers = [call.task for call in self.unanswered if not call.future.cancelled()]
        others = self.tasks.difference(callers, (task.parent for task in self.tasks))
        return not callers or len(others) > callers.count(None)

    @property
    def roles(self) -> list[str | None]:
        """Those that have made a call, where None is the agent itself; or nothing, if it has made them all."""
        return sorted(self._branches, key=str) if self._branches.keys() - {None} else []

    def call(
        self,
        prompt: Prompt,
        max_new_tokens: int,
        stop: StopStrings | None,
        task: AgentTask | None,
        caller: Caller = _AGENT,
    ) -> Call:
        """A new call, or EpisodeOver if there is no room for one."""
        # A task has seen the answers that its own depth counts, and may have seen any that came to no task.
        depth = max((call.depth + 1 for call in self._answered if task is None or call.task is None), default=0)
        if task is not None:
            depth = max(task.depth, depth)
            task.depth = depth + 1
        call = Call(self, prompt, max_new_tokens, stop, task, self._seed_offset(prompt, caller.role), depth, caller)
        self.room(call)
        self.unanswered.add(call)
        return call

    def room(self, call: Call) -> int:
        """The most tokens that a call may get now. Raises EpisodeOver if that is none."""
        room, limit = self._tightest(call)
        if room <= 0 or self._is_over:
            raise self.refusal(limit)
        return min(room, call.max_new_tokens)

    def refusal(self, limit: str) -> EpisodeOver:
        """Notes that a call has met this limit, unless the episode is over already, and gives the exception for it."""
        if not self._is_over:
            self.limit = limit
        return EpisodeOver(self.limit or "done")

    @property
    def _is_over(self) -> bool:
        return self.closed or self.limit in ("tokens", "time")

    def answer(self, call: Call, sample: Sample) -> Sample:
        """Records a sample, cut to the call's limits and stop strings, and gives what is left of it."""
        prompt, reported, sample = call.prompt, sample.inputs, replace(sample, inputs={})
        sample = _first(sample, self.room(call), finished=False)
        if call.stop is not None and (end := call.stop.end(sample.ids.tolist())) is not None:
            sample = _first(replace(sample, finished=True), end, finished=True)
        room, limit = self._tightest(call)
        if not sample.finished and len(sample.ids) == room:
            self.limit = limit
        elif self.limit == "context":  # the agent has made room since
            self.limit = None
        # The agent gets arrays of its own, so nothing that it does to them changes what is trained.
        logps = None if sample.logps is None else np.array(sample.logps)
        kept = Sample(sample.ids.astype(np.int32), logps, sample.finished, constrained=sample.constrained)
        branch = merge(self._branches.setdefault(call.caller.role, []), prompt.ids, kept, prompt.inputs, reported)
        self._answered.append(_Answered(call.order, call.caller, call.task, branch, len(prompt.ids), kept))
        return sample

    def note_chat(self, call: Call, messages: Messages, tools: Sequence[Any] | None) -> None:
        """Keeps a call's messages and its reply as the transcript, unless a later call has been answered."""
        last = self._last_chats.get(call.caller.role)
        if last is None or last[0] < call.order:
            self._last_chats[call.caller.role] = call.order, messages, tools

    def reward_last_call(self, value: Any, caller: Caller, task: AgentTask | None) -> None:
        """Adds to the reward of the caller's last call that `task` can have seen the answer to.

        That is its own, an ancestor's, an ended descendant's, or one whose task is not known; never a sibling's.
        """
        if (reward := self._number(value, "gave llm.reward")) is None or self.closed:
            return

        def seen(call: _Answered) -> bool:
            if task is None or call.task is None:
                return True
            return call.depth < task.depth and (task.is_within(call.task) or call.task.is_within(task))

        if not (calls := [call for call in self._answered if call.caller is caller and seen(call)]):
            raise ValueError("llm.reward was called before that `llm` had been answered, so no call can get it")
        depth = max(call.depth for call in calls)
        latest = [call for call in calls if call.depth == depth]
        last, *rivals = [call for call in latest if call.task is task] or latest
        waiting = (call for call in self.unanswered if call.caller is caller and not call.future.cancelled())
        if rivals or (last.task is None and any(call.task is None for call in waiting)):
            raise UserError(
                "an agent called llm.reward after calls that ran at the same time, so none of them is the last; reward "
                "each in the task that awaits it, and over HTTP give each task its own `llm.fork()`"
            )
        last.reward = (last.reward or 0.0) + reward

    def take_reward(self, returned: Any) -> None:
        """Takes what the agent has returned: a number, None, or a mapping with one of those for each role."""
        if self.closed:
            return
        if isinstance(returned, Mapping):
            given: dict[str | None, Any] = {str(role): value for role, value in returned.items()}
            if lacking := sorted(self._branches.keys() - given.keys(), key=str):
                made = "without a role" if None in lacking else f"as {', '.join(map(str, lacking))}"
                raise UserError(
                    f"the agent returned the rewards {repr(returned)[:80]}, but made calls {made}; make each call "
                    "through `llm.role(name)`, and give each such name a reward, or None"
                )
            self.role_rewards = {role: self._number(given[role], "returned") for role in self.roles}
            returned = mean_of_given(self.role_rewards.values())
        self.reward, self.returned = self._number(returned, "returned"), True

    def _number(self, value: Any, did: str) -> float | None:
        """A reward that the agent gave. One that is not finite raises ValueError, and so fails only this episode."""
        number = value.item() if getattr(value, "shape", None) == () else value
        if number is None:
            return None
        if not isinstance(number, Real):
            row = RowId(self.example.row, self.example.source_name)
            raise UserError(
                f"the agent {did} {repr(value)[:80]} for {row}; return its reward as a finite number, or None"
            )
        if not math.isfinite(number):
            raise ValueError(f"it {did} {number} as its reward")
        return float(number)

    def record(self) -> Episode:
        """The finished episode. Its calls are merged again, in an order that does not depend on timing."""
        answered, of_role = sorted(self._answered, key=lambda call: call.order), defaultdict[Any, list[Branch]](list)
        merged = [
            merge(of_role[c.caller.role], c.prompt, c.sample, c.branch.inputs, c.branch.reported) for c in answered
        ]
        branches = list(dict.fromkeys(merged))
        keys = token_keys(self.example.prompt, self.example.inputs)
        shared = min((common_length(keys, own.keys[: own.samples[0][0]]) for own in branches), default=len(keys))
        return Episode(
            shared=shared,
            branches=tuple(branch.continuation(shared) for branch in branches),
            reward=self.reward,
            error=self.error,
            returned=self.returned,
            counts=dict(sorted(self.counts.items())),
            reported=_cut(branches[0].reported, 0, shared) if branches else {},
            pictures={key: own for key, own in self.album.pictures.items() if key not in self.example.pictures},
            **self._of_calls(answered, list(map(branches.index, merged))),
        )

    def role_record(self, whole: Episode, role: str | None) -> Episode:
        """One role's part of the record, with which it shares its arrays."""
        answered = zip(sorted(self._answered, key=lambda call: call.order), whole.turns, strict=True)
        own = {call: whole.branches[turn.branch] for call, turn in answered if call.caller.role == role}
        branches, reward = tuple(dict.fromkeys(own.values())), self.role_rewards.get(role, self.reward)
        fields = self._of_calls(list(own), list(map(branches.index, own.values())))
        return replace(whole, branches=branches, reward=reward, **fields)

    def _of_calls(self, calls: Sequence[_Answered], branches: Sequence[int]) -> dict[str, Any]:
        """The fields of a record that follow from its calls, which are in order, and from the branch of each."""
        last, prompt = Sample(np.zeros(0, np.int32), None, True), self.example.prompt
        if calls:
            last, prompt = calls[-1].sample, calls[-1].prompt
        chats = filter(None, map(self._last_chats.get, {call.caller.role for call in calls}))
        _, chat, tools = max(chats, key=lambda chat: chat[0], default=(None, None, None))
        messages, prompt_messages = self._messages(chat)
        return {
            "last": last.ids,
            "before_last": prompt[-_ENDING_TOKENS:].copy(),
            "calls": len(calls),
            "ending": "error" if self.error else self.limit or ("done" if last.finished else "length"),
            "messages": messages,
            "prompt_messages": prompt_messages,
            "tools": tools,
            "turns": tuple(Turn(at, len(c.sample.ids), c.reward) for at, c in zip(branches, calls, strict=True)),
        }

    def _messages(self, chat: Messages | None) -> tuple[Messages | None, int]:
        """The transcript, and how many of its messages come before the model's first."""
        if self.transcript is not None:
            prompt, later = self.transcript
            prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            return [*prompt, *later], len(prompt)
        if chat is None:
            return None, 0
        # The row's prompt may have turns of the assistant's, which the agent may or may not have kept.
        prompt = self.example.columns.get("prompt")
        given = [message for message in prompt if message["role"] == "assistant"] if isinstance(prompt, list) else []
        turns = [place for place, message in enumerate(chat) if message.get("role") == "assistant"]
        kept = len(turns) > len(given) and [chat[place] for place in turns[: len(given)]] == given
        return chat, turns[len(given) if kept else 0]

    def _tightest(self, call: Call) -> tuple[int, str]:
        """The tokens that the episode's limits leave to a call, and the limit that leaves fewest."""
        left = self.limits.tokens - sum(len(earlier.sample.ids) for earlier in self._answered)
        free = self.limits.context - len(call.prompt.ids)
        return (int(left), "tokens") if left <= free else (free, "context")

    def _seed_offset(self, prompt: Prompt, role: str | None) -> int:
        """A number from the prompt, the role and how often that has sent it. The row's own prompt gets 0 at first.

        The episodes of a group have consecutive seeds, so their calls with one prompt do too, and make one request.
        """
        key = b"" if prompt is self.row_prompt or prompt.digest == self.row_prompt.digest else prompt.digest
        key += b"" if role is None else repr(role).encode()
        count = self._sent[key]
        self._sent[key] += 1
        if not key and not count:
            return 0
        # Below 2^61, so that the sum with an episode's seed fits in 63 bits.
        return int.from_bytes(hashlib.sha256(key + count.to_bytes(8)).digest()[:8]) >> 3


def mean_of_given(values: Iterable[float | None]) -> float | None:
    given = [value for value in values if value is not None]
    return math.fsum(given) / len(given) if given else None


def _first(sample: Sample, count: int, finished: bool) -> Sample:
    """The first tokens of a sample. `finished` is what it becomes if that shortens it."""
    if len(sample.ids) <= count:
        return sample
    logps = None if sample.logps is None else sample.logps[:count]
    constrained = sample.constrained and sample.constrained.without_last(len(sample.ids) - count)
    return Sample(sample.ids[:count], logps, finished, constrained=constrained)
