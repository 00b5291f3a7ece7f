"""Agents for the tests, named as `env.function=wandering.py:name`, and back ends that note what they are asked."""

import asyncio
import json
import os
import random
import signal
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from framework.online.episodes import EpisodeOver
from framework.online.generation import Sample
from framework.online.local.generator import LocalGenerator


async def _tool(pause):
    """Takes a time that no seed decides, on the loop or in a thread."""
    seconds = random.SystemRandom().random() * pause
    await (asyncio.sleep(seconds) if seconds < pause / 2 else asyncio.to_thread(time.sleep, seconds))


async def wander(row, llm, log: str | None = None, pause: float = 0.0):
    """Extends, branches, compacts, restarts and calls sub-agents, as its seed has it. It keeps its own record."""
    draw, calls, cut_off = random.Random(llm.seed), [], False

    async def extended(ids):
        sample = await llm.generate(ids)
        calls.append((list(ids), sample.ids.tolist(), sample.finished))
        return [*ids, *sample.ids.tolist()]

    async def helper(ids):
        await _tool(pause)
        ids = await extended(ids)
        await _tool(pause)
        return await extended([*ids, 9, 9])

    try:
        history = await extended(row["prompt_ids"])
        for _ in range(draw.randrange(4)):
            await _tool(pause)
            result = [draw.randrange(4, 40) for _ in range(draw.randrange(4))]
            match draw.choice(["extend", "branch", "compact", "restart", "helpers", "twice"]):
                case "branch":
                    history = history[: draw.randrange(1, len(history))]
                case "compact":
                    history = [*row["prompt_ids"], *history[-3:]]
                case "restart":
                    history = [draw.randrange(4, 40)]
                case "helpers":
                    answers = await asyncio.gather(helper([*history, 5]), helper([*history, 6]), helper([7, 8]))
                    result = [answer[-1] for answer in answers]
                case "twice":
                    result = [answer[-1] for answer in await asyncio.gather(extended(history), extended(history))]
            history = await extended([*history, *result])
        cut_off = not calls[-1][2]
    except EpisodeOver:
        cut_off = True
    reward = sum(sum(ids) for _, ids, _ in calls) % 17 / 16
    if log is not None:
        record = {"n": row["n"], "seed": llm.seed, "calls": calls, "reward": reward, "cut_off": cut_off}
        (Path(log) / f"{llm.seed}.json").write_text(json.dumps(record))
    return reward


async def one_turn(row, llm):
    await llm.generate(row["prompt_ids"])


async def talk(row, llm):
    messages = [{"role": "system", "content": "be brief"}, *row["prompt"]]
    messages += [await llm.chat(messages), {"role": "user", "content": "sure?"}]
    llm.environment = {"asked": row["prompt"][-1]["content"]}
    llm.count("doubts", 2)
    await llm.chat(messages)
    messages.clear()
    return llm.seed % 2


async def by_row(row, llm):
    """Does what its row's `act` says, after one call."""
    if row["act"] != "silent":
        await llm.generate(row["prompt_ids"])
    match row["act"]:
        case "raise":
            raise KeyError("no such drawer")
        case "exit":
            raise SystemExit(3)
        case "sleep":
            await asyncio.sleep(3600)
        case "hang":
            await asyncio.to_thread(threading.Event().wait, 3600)
        case "sleep and score":
            try:
                await asyncio.sleep(3600)
            except asyncio.CancelledError:
                return 7.0
        case "loop":
            while True:
                await llm.generate([5])
        case "overflow":
            await llm.generate([5] * 600)
        case "recover":
            try:
                await llm.generate([5] * 600)
            except EpisodeOver:
                await llm.generate([5])
        case "turns":
            llm.truncate("turns")
        case "raise after a limit":
            with suppress(EpisodeOver):
                await llm.generate([5] * 600)
            raise KeyError("no such drawer")
        case "pass a limit on":
            try:
                await llm.generate([5] * 600)
            except EpisodeOver as over:
                raise RuntimeError(f"Error code: 400 - {over}") from None
        case "nan":
            return float("nan")
        case "overflow or pay":
            await llm.generate([5] * (600 if llm.seed % 2 else 1))
            return -1.0
        case "text":
            return "well done"
        case "words":
            await llm.generate("hello")
        case "tools":
            try:
                await llm.chat([{"role": "user", "content": "a"}], [{"type": "function", "function": {"name": "f"}}])
            except Exception:
                return 0.0
        case "signal":
            if torch.distributed.get_rank() == 0:
                os.kill(os.getpid(), signal.SIGUSR2)
            await asyncio.sleep(3600)
    return llm.seed % 3


async def with_heartbeat(row, llm):
    """Has a task beside it that never ends, and never calls the model."""

    async def beat():
        while True:
            await asyncio.sleep(0.01)

    beating = asyncio.create_task(beat())
    for _ in range(3):
        await llm.generate(row["prompt_ids"])
    beating.cancel()
    return llm.seed % 3


class Pooled:
    """Only two episodes of a rank may hold a sandbox at once."""

    def __init__(self, most: int = 2):
        self.free = asyncio.Semaphore(most)

    async def __call__(self, row, llm):
        async with self.free:
            sample = await llm.generate(row["prompt_ids"])
            await llm.generate([*row["prompt_ids"], *sample.ids.tolist(), 5])
        return llm.seed % 3


class Together:
    """Each episode's tool returns only once `count` of them are in theirs, and no more are ever alive."""

    def __init__(self, count: int):
        self.barrier, self.alive = threading.Barrier(count, timeout=60), 0

    async def __call__(self, row, llm):
        self.alive += 1
        assert self.alive <= self.barrier.parties
        await llm.generate(row["prompt_ids"], max_new_tokens=1)
        await asyncio.to_thread(self.barrier.wait)
        self.alive -= 1
        return llm.seed % 3


_OTHERS_DONE = []


async def straggler(row, llm):
    """Row 0's tool returns only once an episode of another row has had two more turns."""
    await llm.generate(row["prompt_ids"])
    while row["n"] == 0 and not _OTHERS_DONE:
        await asyncio.sleep(0.01)
    await llm.generate([5, 6])
    await llm.generate([7, 8])
    _OTHERS_DONE.append(True)
    return llm.seed % 3


class Noting:
    """Generates locally, and notes each round's requests in the folder `notes`."""

    def __init__(self, policy, longest, max_batch_tokens, gather_weights, max_logp_gap, notes: str):
        self.local, self.notes = LocalGenerator(policy, longest), notes
        self.update, self.close = self.local.update, self.local.close

    def generate(self, requests, sampling):
        asked = [(r.prompt.tolist(), r.seeds, r.max_new_tokens, r.episodes) for r in requests]
        with Path(self.notes, f"rounds.{torch.distributed.get_rank()}").open("a") as file:
            file.write(json.dumps(asked) + "\n")
        return self.local.generate(requests, sampling)


class InRounds:
    """Makes samples up from their seeds."""

    def __init__(self, policy, longest, max_batch_tokens, gather_weights, max_logp_gap, failing: int = 0):
        self.failing = failing

    def update(self):
        pass

    def close(self):
        pass

    def generate(self, requests, sampling):
        def drawn(seed):
            draw = random.Random(seed)
            return Sample(np.array([*(draw.randrange(4, 40) for _ in range(draw.randrange(5))), 1]), None, True)

        return [[drawn(seed) for seed in request.seeds] for request in requests]


class Served(InRounds):
    """Gives the same samples singly, after a random time, but fails on seeds that `failing` divides."""

    def submit(self, request, sampling):
        future = Future()

        def answer():
            if not future.set_running_or_notify_cancel():
                return
            if self.failing and request.seeds[0] % self.failing == 0:
                future.set_exception(ConnectionError())
            else:
                future.set_result(self.generate([request], sampling)[0])

        threading.Timer(random.SystemRandom().random() / 100, answer).start()
        return future


def seen(prompts, completions, messages, environments, log_extra, **_):
    log_extra("given", list(zip(prompts, completions, messages, environments, strict=True)))
    return [0.25] * len(prompts)


async def leave_a_future(row, llm):
    await llm.generate(row["prompt_ids"])
    llm.environment = asyncio.get_running_loop().create_future()
    return llm.seed % 3


async def collect(environments):
    """Waits for futures of the agent's, which only their own loop can."""
    for future in environments:
        asyncio.get_running_loop().call_soon(future.set_result, 0.5)
    return [await future for future in environments]


def drew(token, place):
    """The routing under which `Routed` draws this token: for two layers, two of the first four experts."""
    return [[1 + (token + layer) % 2, 3 + place % 2] for layer in range(2)]


class Routed(InRounds):
    """Reports `drew` before each sampled token, and for a prompt's others some of four more experts, by the seed."""

    reports_routing = True

    def generate(self, requests, sampling):
        def routed(prompt, seed, ids):
            read = np.random.default_rng(seed).integers(2, size=(len(prompt) - 1, 2, 2)) + np.array([5, 7])
            drawn = [drew(token, place) for place, token in enumerate(ids, len(prompt) - 1)]
            routing = np.concatenate([read, drawn, np.zeros((1, 2, 2))]).astype(np.uint8)
            return Sample(ids, np.full(len(ids), -3, np.float32), bool(seed % 5), inputs={"routing": routing})

        return [
            [routed(request.prompt, seed, sample.ids) for seed, sample in zip(request.seeds, group, strict=True)]
            for request, group in zip(requests, super().generate(requests, sampling), strict=True)
        ]
