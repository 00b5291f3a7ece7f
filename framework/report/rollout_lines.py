"""How much of a rollout's line `run.rollouts` has written."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from framework.job import Job

_BULKY = ("prompt_ids", "completion_ids", "sequences", "prompt_messages", "tools")
_PROMPT_TOKENS = 256


def as_logged(job: Job, lines: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """The lines as they are; or, if compact, with no token ids and with only the end of the prompt, as text."""
    for line in lines:
        if job.config.run.rollouts == "full":
            yield line
            continue
        short = {name: value for name, value in line.items() if name not in _BULKY}
        if "messages" in line:
            short["messages"] = line["messages"][line["prompt_messages"] :]
        yield short | {"prompt_end": job.vocabulary.tokenizer.decode(line["prompt_ids"][-_PROMPT_TOKENS:])}
