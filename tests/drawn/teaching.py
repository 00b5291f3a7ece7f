"""Models that follow the policy, and teachers with prompts of their own: what a run is given, and the plain way."""

import copy
import string

import torch

_LETTERS = dict(enumerate(string.ascii_lowercase + string.digits + " \n.?", 4))  # the tiny tokenizer's
_IDS = {letter: token for token, letter in _LETTERS.items()}
_HINTS = ["try 7", None, "a hint that is far longer than any of the prompts. it fills a pack", "try 7", "b", "so? "]
SYNCS = {"itself": (1, 1.0), "periodic": (2, 1.0), "average": (1, 0.3)}  # sync_every and mix


def hinted(row, sample):
    """A run's `teacher.prompt`. A row's samples share their hint, and then part."""
    return row["hint"] and row["hint"] + sample.text[:2] + row["prompt"]


def columns(case, place, prompt_ids):
    """What the row at that place gets beside its ids."""
    if case["teacher_prompt"] == "function":
        return {"hint": _HINTS[place]}
    if case["teacher_prompt"] == "column" and (_HINTS[place] or case["following"] == "itself"):
        return {"teacher_prompt": (_HINTS[place] or "c") + _text(prompt_ids)}
    return {}


def as_taught(row):
    """A row or a rollout as its teacher reads it, or None if it is left out."""
    if "hint" in row:
        if row["hint"] is None:
            return None
        answer = row["completion_ids"]
        if len(row.get("sequences") or ()) > 1:  # the last call of `toys.agent`
            answer = row["sequences"][-1]["ids"][len(row["prompt_ids"]) // 2 + 2 :]
        hint = row["hint"] + _text(answer)[:2]
    else:
        hint = row.get("teacher_prompt", "").removesuffix(_text(row["prompt_ids"]))
    if "teacher_prompt" in row and row.get("role") == "answerer":  # that prompt replaces all before its first answer
        (own,), start = row["sequences"], len(row["prompt_ids"])
        gap = own["trained"][0][0] - start
        trained = [[edge - gap for edge in span] for span in own["trained"]]
        row = row | {"sequences": [{"ids": own["ids"][:start] + own["ids"][start + gap :], "trained": trained}]}
    ids = [_IDS[letter] for letter in hint]
    sequences = [
        {"ids": ids + own["ids"], "trained": [[edge + len(ids) for edge in span] for span in own["trained"]]}
        for own in row.get("sequences") or ()
    ]
    return row | {"prompt_ids": ids + row["prompt_ids"], "sequences": sequences}


class Following:
    """A whole second model, which takes `mix` of the policy's weights after each `every` steps.

    With `held`, `model` stays as it began, as it does for log-probs that were scored in the first step of a round.
    """

    def __init__(self, policy, every, mix, held=False):
        self.model, self._every, self._mix = copy.deepcopy(policy).requires_grad_(False), every, 0 if held else mix

    @torch.no_grad()
    def after_step(self, policy, step):
        for ours, theirs in zip(self.model.parameters(), policy.parameters(), strict=True):
            if step % self._every == 0:
                ours.copy_((1 - self._mix) * ours + self._mix * theirs)


def _text(ids):
    return "".join(_LETTERS.get(token, "") for token in ids)
