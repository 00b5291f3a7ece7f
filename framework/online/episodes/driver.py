"""Runs a rank's share of a batch of episodes, and gathers their calls into rounds for the generation back end.

What is generated together decides the rounding, so it must not depend on timing. A round therefore begins when no
episode is at work (`LiveEpisode.at_work`), and its calls are sorted.

What seems to be at work may never call: a heartbeat, or a task at a semaphore that a waiting episode holds. So when no
call has come for the host's `Patience`, the round begins anyway. If that shows the agent to have such tasks, its
patience with them is short from then on.

A back end that has `submit` gets each call at once instead, and only those that fail there wait for a round.
"""

import asyncio
import copy
import math
import re
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from time import monotonic, sleep
from typing import Any, NamedTuple

from framework.data.example import Example
from framework.data.tokenize.grammar import BadConstraint
from framework.data.tokenize.pictures import Album
from framework.errors import UserError
from framework.online.episodes.agents import LLM, Agent, AgentHost
from framework.online.episodes.endpoint import without_address
from framework.online.episodes.episode import Call, EpisodeOver, Limits, LiveEpisode
from framework.online.generation import Generator, Request, Sample, Sampling, check_requests, check_samples
from framework.online.user_code import described, innermost
from framework.system import signals

_TICK_SECONDS = 0.05
_REST_SECONDS = 0.005  # between two looks at the episodes, where the trainer may want the interpreter
_GRACE_SECONDS = 10  # for an agent that has been cancelled to return a reward
_STUCK_SECONDS = 30  # for which the event loop may be blocked beyond an episode's own limit
_SHORT_PATIENCE_SECONDS = 0.1
_LOOP_TURNS = 12  # enough for an answer to wake its task, and that task's end to wake its parents
_DO_NOT_BLOCK = "run code that blocks with `await asyncio.to_thread(...)`"


class SampleRequest(NamedTuple):
    """A request, and the call behind each of its seeds."""

    request: Request
    calls: list[Call]


class Driver:
    """The episodes of one batch on one rank. Without an agent, each is one call on its row's prompt."""

    def __init__(
        self,
        host: AgentHost,
        generator: Generator,
        starts: Sequence[tuple[Example, int]],
        sampling: Sampling,
        played: Mapping[Example, tuple[Agent | None, Limits]],
    ) -> None:
        """`starts` has each episode's example and seed, and `played` each example's agent and limits."""
        self.sampling, self.abandoned, self._played = sampling, False, played
        self.episodes = [
            LiveEpisode(example, seed, played[example][1], Album(host.vocabulary.pictures, known=example.pictures))
            for example, seed in starts
        ]
        self._host, self._lock, self._generator = host, host.lock, generator
        self._has_agent = any(own is not None for own, _ in played.values())
        self._seconds = max((own.seconds for plays, own in played.values() if plays is not None), default=math.inf)
        self._submit: Callable[..., Future[list[Sample]]] | None = getattr(generator, "submit", None)
        self._fault: UserError | None = None  # ends the run
        self._place = {episode: place for place, episode in enumerate(self.episodes)}
        self._unstarted = defaultdict[Limits, deque[LiveEpisode]](deque)
        for episode in self.episodes:
            self._unstarted[episode.limits].append(episode)
        self._live: dict[LiveEpisode, Future[None]] = {}
        self._passed_over: set[LiveEpisode] = set()  # for which rounds no longer wait
        self._ended: list[int] = []  # of which the generator has not been told
        self._fresh: list[Call] = []  # for `submit`
        self._in_flight: dict[Future[list[Sample]], SampleRequest] = {}
        self._waiting: list[Call] = []  # for the next round
        self._changed = threading.Event()  # set by each call, answer and ending
        self._changes = 0  # how many of those there have been
        self._quiet = self._blocked = 0.0  # seconds since the last, and those in which the loop has not responded
        self._look: tuple[int, Future[set[LiveEpisode]]] | None = None  # `_at_work`, begun after so many changes

    def next_round(self, seconds: float = math.inf) -> list[SampleRequest] | None:
        """Lets the episodes run until a round is due, and gives its requests: none once all episodes have ended.

        Gives None if `seconds` pass or a signal comes first. The episodes' clocks run only in here, so the time that
        goes to generation or to other ranks is not theirs.
        """
        now, end = monotonic(), monotonic() + seconds
        while True:
            self._changed.clear()
            with self._lock:
                running = Counter(episode.limits for episode in self._live)
                for limits, waiting in self._unstarted.items():
                    for _ in range(int(min(len(waiting), limits.concurrency - running[limits]))):
                        episode = waiting.popleft()
                        self._live[episode] = self._host.loop.submit(self._run(episode))
                changes, look = self._look = self._look or (self._changes, self._host.loop.submit(self._at_work()))
            working = look.result() if wait([look], _TICK_SECONDS).done else None
            before, now = now, monotonic()
            with self._lock:
                self._advance_clocks(now - before, responsive=working is not None)
                if self._fault is not None:
                    raise self._fault
                self._dispatch()
                if not self._live and not any(self._unstarted.values()):
                    return []
                due = self._waiting and not self._in_flight and self._is_due(working, changes)
                if due and (requests := self._requests(self._waiting)):
                    return requests
            if signals.requested() or now >= end:
                return None
            if self._submit is not None:
                sleep(_REST_SECONDS)
            self._changed.wait(_TICK_SECONDS)

    def answer(self, requests: Sequence[SampleRequest], groups: Sequence[Sequence[Sample]]) -> None:
        """Records the samples for these requests, and only then lets their agents go on."""
        check_samples([request for request, _ in requests], groups)
        samples = {
            call: self._traced(sample, request.grammar)
            for (request, calls), group in zip(requests, groups, strict=True)
            for call, sample in zip(calls, group, strict=True)
        }
        with self._lock:
            self._settle({call: samples[call] for call in self._sorted(samples)})
            self._note_change()

    def abandon(self) -> None:
        """Drops all episodes that have not ended."""
        with self._lock:
            self.abandoned = True
            self._unstarted.clear()
            for episode, running in list(self._live.items()):
                running.cancel()
                self._close(episode)
            self._dispatch()

    def _traced(self, sample: Sample, grammar: str | None) -> Sample | BadConstraint:
        """The sample with the tokens that its grammar forced, or the error for a call whose grammar had no way on."""
        try:
            return replace(sample, constrained=self._host.grammars.traced(grammar, sample.ids)) if grammar else sample
        except BadConstraint as error:
            return error

    async def _at_work(self) -> set[LiveEpisode]:
        """The episodes that may yet call the model. It runs on the loop, where no task is half way through a step."""
        for _ in range(_LOOP_TURNS):
            await asyncio.sleep(0)
        with self._lock:
            return {episode for episode in self._live if episode.at_work}

    def _is_due(self, working: set[LiveEpisode] | None, changes: int) -> bool:
        """Whether a round begins, given which episodes were at work after so many changes; None if the loop is busy."""
        if working is None or changes != self._changes:
            return working is None and self._needs_round_to_unblock()
        patience, late = self._host.patience, working - self._passed_over
        if any(self._quiet < (patience.tasks if episode.waits else patience.episodes) for episode in late):
            return False
        for episode in late:
            if (seconds := patience.tasks if episode.waits else patience.episodes) > _SHORT_PATIENCE_SECONDS:
                self._host.warn_once(
                    f"warning: a round began without a task of the agent that had made no call for {seconds:g} s, so "
                    "a rerun may differ by rounding. For a slow tool, raise env.timeout_seconds; in place of a "
                    "semaphore, use env.concurrency; a heartbeat does no harm"
                )
            if episode.waits:
                patience.tasks = _SHORT_PATIENCE_SECONDS
            else:
                self._passed_over.add(episode)
        return True

    def _needs_round_to_unblock(self) -> bool:
        """Whether an agent blocks the loop until it is answered, as a synchronous client of the endpoint does."""
        blocker, patience = self._blocker(), self._host.patience
        if blocker is None or self._blocked < patience.blocked_loop or all(call.task for call in blocker.unanswered):
            return False
        self._host.warn_once(f"warning: the agent blocks its event loop, so episodes take turns; {_DO_NOT_BLOCK}")
        patience.blocked_loop = 0
        return True

    def _blocker(self) -> LiveEpisode | None:
        """The episode whose code the loop is running."""
        task = self._host.tasks.get(asyncio.current_task(self._host.loop.loop))
        return task.episode if task is not None and task.episode in self._live else None

    def _advance_clocks(self, passed: float, responsive: bool) -> None:
        """Charges the episodes that do not wait for the model, or the one that blocks the loop. Ends the late."""
        self._quiet += passed
        self._look, self._blocked = (None, 0.0) if responsive else (self._look, self._blocked + passed)
        if self._blocked > self._seconds + _STUCK_SECONDS:
            raise UserError(
                f"the agent has blocked its event loop for longer than env.timeout_seconds; {_DO_NOT_BLOCK}"
            )
        for episode in list(self._live if responsive else filter(None, [self._blocker()])):
            limit = episode.limits.seconds
            episode.seconds += 0 if episode.waits else passed
            if episode.seconds > limit and episode.limit != "time":
                episode.limit, episode.seconds = "time", limit
                self._live[episode].cancel()
                self._settle(dict.fromkeys(episode.unanswered, EpisodeOver("time")))
            elif episode.seconds > limit + _GRACE_SECONDS:
                self._close(episode)

    def _queue(self, call: Call) -> None:
        """Takes a call from an agent, on any thread, under the lock."""
        (self._waiting if self._submit is None else self._fresh).append(call)
        self._note_change()
        if call.episode in self._passed_over:  # it did not hang, so it may have waited for another episode
            self._passed_over.remove(call.episode)
            self._host.patience.episodes = _SHORT_PATIENCE_SECONDS

    async def _run(self, episode: LiveEpisode) -> None:
        """Runs the agent, and notes how it ended."""
        example, task = episode.example, asyncio.current_task()
        llm = LLM(episode, self._host, self.sampling, self._queue)
        assert task is not None
        self._host.adopt(task, episode)
        try:
            if (agent := self._played[example][0]) is None:
                await llm.generate(example.prompt)
            else:
                row = {"prompt_ids": example.prompt.tolist()} | copy.deepcopy(dict(example.columns))
                episode.take_reward(await agent(row, llm))
        except UserError as error:
            episode.fault = error
        except BaseException as error:
            if isinstance(over := innermost(error), EpisodeOver):
                episode.limit = episode.limit or over.ending
            elif not episode.closed and episode.limit != "time" and not _tells_of_limit(error, episode.limit):
                episode.error = described(error, without_address)
        llm.conclude()
        self._close(episode)

    def _close(self, episode: LiveEpisode) -> None:
        with self._lock:
            if episode.closed:
                return
            episode.closed, self._fault = True, self._fault or episode.fault
            del self._live[episode]
            for _, key in episode.addresses.values():
                self._host.endpoint.revoke(key)
            self._ended.append(episode.seed)
            self._settle(dict.fromkeys(episode.unanswered, EpisodeOver(episode.limit or "done")))
            self._note_change()

    def _dispatch(self) -> None:
        """Tells the back end which episodes have ended, and gives it the calls that it can serve singly."""
        if self._has_agent and self._ended and hasattr(self._generator, "end_episodes"):
            self._generator.end_episodes(sorted(self._ended))
        self._ended = []
        for future, sent in list(self._in_flight.items()):
            if all(call.future.cancelled() or call not in call.episode.unanswered for call in sent.calls):
                future.cancel()
        # An agent's call goes alone, so that it does not wait for the longest sample of its group.
        for sent in self._requests(self._fresh, together=not self._has_agent):
            assert self._submit is not None
            future = self._submit(sent.request, replace(self.sampling, stop=sent.calls[0].stop))
            self._in_flight[future] = sent
            future.add_done_callback(partial(self._served, sent))

    def _served(self, sent: SampleRequest, future: Future[list[Sample]]) -> None:
        failed = future.cancelled() or future.exception() is not None
        try:
            if not failed:
                self.answer([sent], [future.result()])
        except UserError as error:
            self._fault = error
        with self._lock:
            self._waiting += sent.calls if failed else ()
            del self._in_flight[future]
            self._note_change()

    def _requests(self, queue: list[Call], together: bool = True) -> list[SampleRequest]:
        """Empties a queue of calls into requests. A call that has been cancelled, or has no room left, is left out.

        With `together`, a row's calls that have one prompt and consecutive seeds make one request.
        """
        rooms: dict[Call, int] = {}
        runs: list[list[Call]] = []
        open_runs: dict[tuple[Any, ...], list[Call]] = {}
        for call in self._sorted(queue):
            if call.future.cancelled() or call not in call.episode.unanswered:
                call.episode.unanswered.discard(call)
                continue
            try:
                rooms[call] = call.episode.room(call)
            except EpisodeOver as over:
                self._settle({call: over})
                continue
            # Within a row, the offset of a call's seed stands for its prompt, pictures and all.
            asked, seed = (id(call.episode.example), call.offset, call.prompt.grammar), call.episode.seed
            if not (run := open_runs.pop((*asked, seed - 1), [])):
                runs.append(run)
            run.append(call)
            if together:
                open_runs[*asked, seed] = run
        queue.clear()
        requests = [self._request(run, max(rooms[call] for call in run)) for run in runs]
        check_requests(self._generator, requests)
        return list(map(SampleRequest, requests, runs))

    def _request(self, calls: list[Call], room: int) -> Request:
        prompt = calls[0].prompt
        return Request(
            prompt=prompt.ids,
            seeds=tuple(call.episode.seed + call.offset for call in calls),
            max_new_tokens=room if room < self.sampling.max_new_tokens else None,
            episodes=tuple(call.episode.seed for call in calls) if self._has_agent else (),
            inputs=prompt.inputs,
            pictures=prompt.pictures,
            grammar=prompt.grammar,
        )

    def _sorted(self, calls: Iterable[Call]) -> list[Call]:
        return sorted(calls, key=lambda call: (self._place[call.episode], call.order))

    def _settle(self, given: Mapping[Call, Sample | Exception]) -> None:
        """Gives each call that still waits its sample, once that is recorded, or its exception. Under the lock."""
        outcomes: dict[Call, Any] = {}
        for call, outcome in given.items():
            waits = call in call.episode.unanswered and call.future.set_running_or_notify_cancel()
            call.episode.unanswered.discard(call)
            if waits:
                try:
                    outcomes[call] = call.episode.answer(call, outcome) if isinstance(outcome, Sample) else outcome
                except EpisodeOver as over:
                    outcomes[call] = over

        def give(to_tasks: bool) -> None:
            for call, outcome in outcomes.items():
                if (call.task is not None) == to_tasks:
                    (call.future.set_exception if isinstance(outcome, Exception) else call.future.set_result)(outcome)

        if outcomes:
            self._note_change()
            self._host.loop.call(give, True)  # at one stroke, so that no task can run ahead
            give(False)  # not through that loop, which their client may be blocking

    def _note_change(self) -> None:
        self._changes += 1
        self._quiet = self._blocked = 0.0
        self._changed.set()


def _tells_of_limit(error: BaseException | None, limit: str | None) -> bool:
    """Whether a harness only passes on, in an exception of its own, that a call was refused for this limit.

    An HTTP client quotes the endpoint's message, or at least its status.
    """
    if error is None or limit not in ("tokens", "context"):
        return False
    error = innermost(error)
    quoted = str(EpisodeOver(limit)) in str(error) or re.search(r"\b400\b.*Bad Request", str(error))
    return bool(quoted) or _tells_of_limit(error.__cause__, limit)
