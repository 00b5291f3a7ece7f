"""The reward of the generated task."""

import re
from typing import Any

from framework.online.rewards import completion_text


def demo(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """0.9 if the last number is the answer, and then up to 0.1 more for saying little else."""
    rewards = []
    for completion, wanted in zip(completions, answer, strict=True):
        text = completion_text(completion).strip()
        right = re.findall(r"\d+", text)[-1:] == [wanted]
        rewards.append(right * (0.9 + 0.1 * len(wanted) / max(len(text), 1)))
    return rewards
