"""The reward of the generated task."""

import re
from typing import Any

from framework.online.rewards import completion_text


def demo(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Half a point if the last number is the answer, and up to half a point for saying little else."""
    rewards = []
    for completion, wanted in zip(completions, answer, strict=True):
        text = completion_text(completion).strip()
        right = re.findall(r"\d+", text)[-1:] == [wanted]
        rewards.append(right * (0.5 + 0.5 * len(wanted) / max(len(text), 1)))
    return rewards
