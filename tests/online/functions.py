"""Reward functions for the tests, named as `functions.py:name`. Each misbehaves on the completion "bad"."""

import asyncio
import os
import signal
import threading
import time

import numpy as np


def size(completions, **_):
    return [len(text) for text in completions]


def given(value, **_):
    return value


def only_what_it_needs(completions, factor: float = 1):
    return np.array([factor * len(text) for text in completions])


def make(offset: int):
    return lambda completions, **_: [offset + len(text) for text in completions]


class Counting:
    def __init__(self, start: int = 0):
        self.calls = start

    def __call__(self, completions, **_):
        self.calls += 1
        return [self.calls] * len(completions)


def logging(completions, log_metric, log_extra, **_):
    log_metric("on_main_thread", threading.current_thread() is threading.main_thread())
    log_metric("process", os.getpid())
    log_extra("sizes", np.array([len(text) for text in completions]))
    return [0] * len(completions)


def raises(completions, **_):
    return [1 / (text != "bad") for text in completions]


def exits(completions, **_):
    return [os._exit(7) if text == "bad" else 1 for text in completions]


def drops(completions, **_):
    return [1 for text in completions if text != "bad"]


def sleeps(completions, **_):
    """As careless checkers do, it cancels alarms and swallows exceptions."""
    signal.alarm(0)
    for text in completions:
        try:  # noqa: SIM105
            time.sleep(1000 * (text == "bad"))
        except Exception:
            pass
    return [1] * len(completions)


def computes(completions, **_):
    """The power holds the interpreter's lock."""
    return [1 if text != "bad" else 5**5 ** (len(text) * 5) for text in completions]


async def awaits(completions, **_):
    await asyncio.sleep(1000 * ("bad" in completions))
    return [2] * len(completions)


async def raises_later(completions, **_):
    return raises(completions)


_TURNS = asyncio.Semaphore(2)


async def queues(completions, **_):
    """A judge that takes two requests at a time."""
    async with _TURNS:
        await asyncio.sleep(1000 if "bad" in completions else 0.1)
    return [1] * len(completions)


class Flaky:
    """Fails its first two calls. A sample's reward is the size of the call that scored it."""

    calls = 0

    def __call__(self, completions, **_):
        self.calls += 1
        if self.calls == 1:
            raise ConnectionError("503 Service Unavailable")
        return [len(completions) if self.calls > 2 else np.nan] * len(completions)


class Meeting:
    """Two of these finish only if they run at the same time, on one loop that lasts."""

    barrier = asyncio.Barrier(2)

    async def __call__(self, completions, **_):
        await self.barrier.wait()
        return [1] * len(completions)
