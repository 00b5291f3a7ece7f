"""Turns calls into a back end's requests. Calls with one prompt and consecutive seeds become one."""

from collections.abc import Mapping
from typing import NamedTuple

from framework.online.episodes.live import Call
from framework.online.generation import Request, Sampling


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
