"""The rollouts that a report shows: the first prompt of a few steps, with samples from its best to its worst."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from framework.report.html.episode import Decode, ShownEpisode, is_episode
from framework.report.log_lines import lines_from, parsed, step_range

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
