"""Runs a rank's share of a batch of episodes, and gathers their calls for the generation back end.

Calls go in rounds. A round begins only when no episode is at work, and its calls are sorted, so what is generated
together never depends on timing. A back end that has `submit` gets each call at once instead, and only those that fail
there wait for a round.
"""

import asyncio
import copy
import math
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from numbers import Real
from time import monotonic, sleep
from typing import Any, NamedTuple

from framework.data.example import Example, Ids
from framework.errors import UserError
from framework.online.episodes.agents import Agent
from framework.online.episodes.episode import Call, EpisodeOver, Limits, LiveEpisode
from framework.online.episodes.host import AgentHost
from framework.online.episodes.llm import LLM, without_address
from framework.online.episodes.watch import Watch
from framework.online.failures import described, innermost
from framework.online.generation import Generator, Request, Sample, Sampling, StopStrings, check_samples
from framework.online.rewards.call import RowId
from framework.system import signals
from framework.system.process import in_background


class Asked(NamedTuple):
    """A request, and the call behind each of its seeds."""

    request: Request
    calls: list[Call]


def requests_for(rooms: Mapping[Call, int], sampling: Sampling, named: bool, together: bool) -> list[Asked]:
    """The requests for calls that may each get so many tokens. With `named`, they say which episodes ask.

    Without `together`, each call is a request of its own.
    """
    runs: list[list[Call]] = []
    open_runs: dict[tuple[int, int, int], list[Call]] = {}
    for call in rooms:
        # Within a row, the offset of a call's seed stands for its prompt.
        row, seed = id(call.episode.example), call.episode.seed
        run = open_runs.pop((row, call.offset, seed - 1), [])
        if not run:
            runs.append(run)
        run.append(call)
        if together:
            open_runs[row, call.offset, seed] = run

    def request(calls: list[Call]) -> Request:
        room = max(rooms[call] for call in calls)
        return Request(
            prompt=calls[0].prompt,
            seeds=tuple(call.episode.seed + call.offset for call in calls),
            max_new_tokens=room if room < sampling.max_new_tokens else None,
            episodes=tuple(call.episode.seed for call in calls) if named else (),
        )

    return [Asked(request(calls), calls) for calls in runs]


_TICK_SECONDS = 0.05
_REST_SECONDS = 0.005  # between two looks at the episodes, where the trainer may want the interpreter
_GRACE_SECONDS = 10  # for an agent that has been cancelled to return a reward


class Driver:
    """The episodes of one batch on one rank. Without an agent, each is one call on its row's prompt."""

    def __init__(
        self,
        host: AgentHost,
        agent: Agent | None,
        generator: Generator,
        starts: Sequence[tuple[Example, int]],
        sampling: Sampling,
        limits: Limits,
    ) -> None:
        self.host, self.sampling, self.lock = host, sampling, threading.RLock()
        self.episodes = [LiveEpisode(example, seed, limits) for example, seed in starts]
        self.fault: UserError | None = None  # ends the run
        self.abandoned = False
        self._agent, self._generator, self._limits = agent, generator, limits
        self._submit: Callable[..., Future[list[Sample]]] | None = getattr(generator, "submit", None)
        self._place = {episode: place for place, episode in enumerate(self.episodes)}
        self._unstarted, self._live = deque(self.episodes), dict[LiveEpisode, LLM]()
        self._ended: list[int] = []  # of which the generator has not been told
        self._fresh: list[Call] = []  # for `submit`
        self._in_flight: dict[Future[list[Sample]], Asked] = {}
        self._waiting: list[Call] = []  # for the next round
        self._changed = threading.Event()
        self._changes = 0
        self._watch = Watch(host, limits.seconds)

    def next_round(self, seconds: float = math.inf) -> list[Asked] | None:
        """Lets the episodes run until a round is due, and gives its requests: none once all episodes have ended.

        Gives None if `seconds` pass or a signal comes first.
        """
        end = monotonic() + seconds
        self._watch.resume()
        while True:
            self._changed.clear()
            with self.lock:
                changes = self._changes
                while self._unstarted and len(self._live) < self._limits.concurrency:
                    self._begin(self._unstarted.popleft())
            settled = self._watch.look(self._live, self.lock)
            with self.lock:
                if self.fault is not None:
                    raise self.fault
                self._end_overdue()
                self._dispatch()
                due = settled and changes == self._changes and self._waiting and not self._in_flight
                if not self._live and not self._unstarted:
                    return []
                if due and (asked := self._requests(self._waiting)):
                    return asked
            if signals.requested() or monotonic() >= end:
                return None
            if self._submit is not None:
                sleep(_REST_SECONDS)
            self._changed.wait(_TICK_SECONDS)

    def ask(
        self,
        episode: LiveEpisode,
        prompt: Ids,
        max_new_tokens: int,
        stop: StopStrings | None,
        task: asyncio.Task[Any] | None,
    ) -> Call:
        """Takes a call from an agent, on any thread."""
        with self.lock:
            call = episode.call(prompt, max_new_tokens, stop, task, self.host.tasks)
            (self._waiting if self._submit is None else self._fresh).append(call)
            self._watch.note_call(call, in_rounds=self._submit is None)
            self._note_change()
        return call

    def answer(self, asked: Sequence[Asked], groups: Sequence[Sequence[Sample]]) -> None:
        """Records the samples for these requests, and only then lets their agents go on."""
        check_samples([request for request, _ in asked], groups)
        samples = {
            call: sample
            for (_, calls), group in zip(asked, groups, strict=True)
            for call, sample in zip(calls, group, strict=True)
        }
        outcomes: dict[Call, Sample | EpisodeOver] = {}
        with self.lock:
            for call in self._sorted(samples):
                if self._take(call):
                    try:
                        outcomes[call] = call.episode.answer(call, samples[call])
                    except EpisodeOver as over:
                        outcomes[call] = over
            self._note_change()
        self._resolve(outcomes)

    def abandon(self) -> None:
        """Drops all episodes that have not ended."""
        with self.lock:
            self.abandoned = True
            self._unstarted.clear()
            for episode in list(self._live):
                self._cancel(episode)
                self._close(episode)
            self._dispatch()

    def _begin(self, episode: LiveEpisode) -> None:
        llm = self._live[episode] = LLM(episode, self)

        def create() -> None:
            if not episode.closed:
                episode.task = self.host.loop.create_task(self._run(episode, llm))
                episode.task.add_done_callback(lambda _: self._close(episode))
                self.host.tasks.adopt(episode.task, episode)

        self.host.loop.call_soon_threadsafe(create)

    async def _run(self, episode: LiveEpisode, llm: LLM) -> None:
        """Runs the agent, and notes how it ended."""
        example = episode.example
        try:
            if self._agent is None:
                await llm.generate(example.prompt)
            else:
                row = {"prompt_ids": example.prompt.tolist()} | copy.deepcopy(dict(example.columns))
                reward = _reward(await self._agent(row, llm), example)
                if reward is not None and not math.isfinite(reward):
                    raise ValueError(f"it returned {reward} as its reward")
                if not episode.closed:
                    episode.reward, episode.returned = reward, True
        except UserError as error:
            self.fault = error
        except BaseException as error:
            if isinstance(over := innermost(error), EpisodeOver):
                episode.limit = episode.limit or over.ending
            elif not episode.closed and episode.limit != "time" and not _tells_of_limit(error, episode.limit):
                episode.error = described(error, without_address)

    def _close(self, episode: LiveEpisode) -> None:
        with self.lock:
            if episode.closed:
                return
            episode.closed = True
            self.host.revoke(self._live.pop(episode))
            self._ended.append(episode.seed)
            self._refuse(episode.unanswered, EpisodeOver(episode.limit or "done"))
            self._note_change()

    def _cancel(self, episode: LiveEpisode) -> None:
        self.host.loop.call_soon_threadsafe(lambda: episode.task and episode.task.cancel())

    def _end_overdue(self) -> None:
        for episode in [episode for episode in self._live if episode.seconds > self._limits.seconds]:
            if episode.limit != "time":
                episode.limit, episode.seconds = "time", self._limits.seconds + 1e-3
                self._cancel(episode)
                self._refuse(episode.unanswered, EpisodeOver("time"))
            elif episode.seconds > self._limits.seconds + _GRACE_SECONDS:
                self._close(episode)

    def _dispatch(self) -> None:
        """Tells the back end which episodes have ended, and gives it the calls that it can serve singly."""
        if self._agent is not None and self._ended and hasattr(self._generator, "end_episodes"):
            self._generator.end_episodes(sorted(self._ended))
        self._ended = []
        for future, asked in list(self._in_flight.items()):
            if all(call.future.cancelled() or call not in call.episode.unanswered for call in asked.calls):
                future.cancel()
        # An agent's call goes alone, so that it does not wait for the longest sample of its group.
        for asked in self._requests(self._fresh, together=self._agent is None):
            assert self._submit is not None
            future = self._submit(asked.request, replace(self.sampling, stop=asked.calls[0].stop))
            self._in_flight[future] = asked
            future.add_done_callback(partial(self._served, asked))

    def _served(self, asked: Asked, future: Future[list[Sample]]) -> None:
        failed = future.cancelled() or future.exception() is not None
        try:
            if not failed:
                self.answer([asked], [future.result()])
        except UserError as error:
            self.fault = error
        with self.lock:
            self._waiting += asked.calls if failed else ()
            del self._in_flight[future]
            self._note_change()

    def _requests(self, queue: list[Call], together: bool = True) -> list[Asked]:
        """Empties a queue of calls into requests. A call that has been cancelled, or has no room left, is left out."""
        rooms = {}
        for call in self._sorted(queue):
            if call.future.cancelled():
                self._take(call)
            elif call in call.episode.unanswered:
                try:
                    rooms[call] = call.episode.room(call)
                except EpisodeOver as over:
                    self._refuse([call], over)
        queue.clear()
        return requests_for(rooms, self.sampling, named=self._agent is not None, together=together)

    def _sorted(self, calls: Iterable[Call]) -> list[Call]:
        return sorted(calls, key=lambda call: (self._place[call.episode], call.order))

    def _take(self, call: Call) -> bool:
        """Takes a call off its episode's list, and tells whether anything still waits for its answer."""
        if call not in call.episode.unanswered:
            return False
        call.episode.unanswered.remove(call)
        return call.future.set_running_or_notify_cancel()

    def _refuse(self, calls: Iterable[Call], over: EpisodeOver) -> None:
        refused = {call: over for call in list(calls) if self._take(call)}
        if refused:
            self._note_change()
            in_background(lambda: self._resolve(refused))  # a caller's callbacks must not run under the lock

    def _resolve(self, outcomes: "dict[Call, Any]") -> None:
        """Gives calls their outcomes. Those of the loop's tasks get them at one stroke, so none can run ahead."""

        def give(on_loop: bool) -> None:
            for call, outcome in outcomes.items():
                if (call.task is not None) == on_loop:
                    (call.future.set_exception if isinstance(outcome, EpisodeOver) else call.future.set_result)(outcome)

        self.host.loop.call_soon_threadsafe(give, True)
        give(False)

    def _note_change(self) -> None:
        self._changes += 1
        self._changed.set()


def _reward(value: Any, example: Example) -> float | None:
    if value is None:
        return None
    number = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(number, Real):
        return float(number)
    raise UserError(
        f"the agent returned {repr(value)[:80]} for {RowId(example.row, example.source_name)}; return its reward as a "
        "finite number, or None"
    )


def _tells_of_limit(error: BaseException | None, limit: str | None) -> bool:
    """Whether a harness only passes on, in an exception of its own, that a call was refused for this limit.

    An HTTP client quotes the endpoint's message, or at least its status.
    """
    if error is None or limit not in ("tokens", "context"):
        return False
    error = innermost(error)
    quoted = str(EpisodeOver(limit)) in str(error) or re.search(r"\b400\b.*Bad Request", str(error))
    return bool(quoted) or _tells_of_limit(error.__cause__, limit)
