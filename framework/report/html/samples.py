"""The rollouts that a report shows: the first prompt of a few steps, with samples from its best to its worst."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.report.run_folder import lines_from, parsed, step_range

Decode = Callable[[Sequence[int]], str]


@dataclass(frozen=True)
class ShownSequence:
    """One token sequence of an episode, as text."""

    tokens: int
    repeated: int  # how many of its first tokens are left out, because the sequence before it shows them
    passages: list[tuple[str, bool]]  # each one's text, and whether it is trained


@dataclass(frozen=True)
class ShownEpisode:
    """All that a page shows of an episode."""

    ending: str
    error: str | None
    messages: list[tuple[str, str]]  # role and text
    sequences: list[ShownSequence]  # none if the run stores no ids

    @classmethod
    def of(cls, line: Mapping[str, Any], decode: Decode) -> "ShownEpisode":
        stored = line.get("sequences", ())
        earlier: list[list[int]] = [[], *(sequence["ids"] for sequence in stored)]
        # An agent that calls only `llm.generate` has no messages.
        messages = line["messages"] or ([] if stored else [{"role": "assistant", "content": line["completion"]}])
        return cls(
            line["ending"],
            line.get("error"),
            [_shown_message(message) for message in messages],
            [_shown_sequence(sequence, before, decode) for sequence, before in zip(stored, earlier, strict=False)],
        )


def is_episode(line: Mapping[str, Any]) -> bool:
    return "ending" in line


def _shown_message(message: Any) -> tuple[str, str]:
    """A message's role and text. An agent may set its own transcript, so any value must do."""
    if not isinstance(message, Mapping):
        return "", _as_text(message)
    return str(message.get("role", "")), "\n".join(filter(None, _parts(message)))


def _parts(message: Mapping[str, Any]) -> Iterator[str]:
    if reasoning := message.get("reasoning_content"):
        yield f"[reasoning] {_as_text(reasoning)}"
    if message.get("content") is not None:
        yield _as_text(message["content"])
    for call in message.get("tool_calls") or ():
        yield f"[call] {_as_text(call.get('function', call) if isinstance(call, Mapping) else call)}"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shown_sequence(sequence: Mapping[str, Any], before: Sequence[int], decode: Decode) -> ShownSequence:
    """A sequence from where it leaves the one `before`, or from its first trained token if that is sooner."""
    ids = sequence["ids"]
    edges = [*itertools.chain.from_iterable(sequence["trained"]), len(ids)]
    shared = next((n for n, (a, b) in enumerate(zip(ids, before, strict=False)) if a != b), len(before))
    repeated = min(shared, edges[0])
    spans = enumerate(itertools.pairwise([repeated, *edges]))  # every second one is trained
    return ShownSequence(len(ids), repeated, [(decode(ids[a:b]), n % 2 == 1) for n, (a, b) in spans if a < b])


_STEPS, _SAMPLES = 4, 6

Line = Mapping[str, Any]


def sample_groups(log: Path, decode: Decode) -> list[dict[str, Any]]:
    """Groups from the start of `log` to its end. It may be gigabytes, and only those lines are read."""
    groups = {
        lines[0]["step"]: lines for step in _spread(step_range(log), _STEPS) if (lines := _first_group(log, step))
    }
    return [_shown(lines, decode) for lines in groups.values()]


def _first_group(log: Path, step: int) -> list[Line]:
    """The samples of the first prompt from `step` on."""
    lines = filter(None, map(parsed, lines_from(log, step)))
    groups = itertools.groupby(lines, lambda line: [line.get(key) for key in ("step", "row", "source")])
    return next((list(group) for _, group in groups), [])


def _shown(lines: Sequence[Line], decode: Decode) -> dict[str, Any]:
    """A row's samples under its prompt. A compact line has only the prompt's end; an episode's tokens hold it."""
    first = lines[0]
    prompt = decode(first["prompt_ids"]) if "prompt_ids" in first and not is_episode(first) else first.get("prompt_end")
    ranked = sorted(lines, key=lambda line: math.inf if line["reward"] is None else -line["reward"])
    picked = [ranked[place] for place in _spread(range(len(ranked)), _SAMPLES)]
    samples = [(line, ShownEpisode.of(line, decode) if is_episode(line) else None) for line in picked]
    return {"first": first, "prompt": prompt, "samples": samples}


def _spread(numbers: range, count: int) -> list[int]:
    """At most `count` evenly spaced numbers, with the first and the last."""
    return sorted({numbers[round(index * (len(numbers) - 1) / (count - 1))] for index in range(count) if numbers})
