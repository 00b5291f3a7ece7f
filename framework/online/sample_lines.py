"""A group's lines for a log, each with all that it takes to be trained on again. `data.rows.traces` reads them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.data.example import Example, Inputs, trained_spans
from framework.data.picture import PICTURE
from framework.data.rows.fields import as_structure
from framework.data.rows.shapes import TEMPLATE_COLUMNS
from framework.data.rows.traces import IDS_FOR
from framework.data.tokenize.vocabulary import Vocabulary
from framework.online.episodes.episode import Episode
from framework.online.rollouts import ABSENT, RolloutGroup, pictures_of


def sample_lines(
    group: RolloutGroup, examples: Sequence[Example] | None, vocabulary: Vocabulary, variables: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """A line for each rollout, or for each role's part of it. `examples`, built from the group, give the advantages.

    Its ids have one placeholder for each picture, and `pictures` lists those for whatever writes the line. For another
    tokenizer it has the prompt as text or messages, with the template's `variables`.
    """
    example = group.example
    asked = _prompt_columns(example, variables) if "prompt" in example.columns else {}
    if group.by_agent:  # which gives the template its own messages and tools
        asked = {name: asked[name] for name in ("prompt", "chat_template_kwargs") if name in asked}
    prompt_ids = example.prompt[_logged(example.inputs, len(example.prompt))].tolist()
    trained = (entry[0].advantage for built in examples or () for entry in built.entries)
    return [
        {
            **asked,
            "row": example.row,
            **({} if example.source is None else {"source": example.source}),
            **({} if part.role is None else {"role": part.role, "sample": number}),
            "prompt_ids": prompt_ids,
            "completion_ids": rollout.episode.ids.tolist(),
            "completion": rollout.text,
            "reward": rollout.score.reward,
            **({} if examples is None else {"advantage": 0.0 if rollout.score.failure else next(trained)}),
            "finished": rollout.episode.ending == "done",
            "rewards": rollout.score.parts,
            **({"extra": rollout.score.extras} if rollout.score.extras else {}),
            **({"pictures": own} if (own := pictures_of(example, rollout.episode)) else {}),
            **(_of_episode(rollout.episode, example, prompt_ids) if group.by_agent else {}),
            **({"error": rollout.episode.error or rollout.score.failure} if rollout.score.failure else {}),
            IDS_FOR: vocabulary.ids_for,
        }
        for part in group.by_role()
        for number, rollout in enumerate(part.rollouts)
        if rollout.score.failure != ABSENT
    ]


def _prompt_columns(example: Example, variables: Mapping[str, Any]) -> dict[str, Any]:
    """A row's prompt: as messages, with what else its template read, if it went through one; and otherwise as text."""
    if isinstance(prompt := example.prompt_as_read, str):
        return {"prompt": prompt}
    columns = {name: example.columns[name] for name in TEMPLATE_COLUMNS if example.columns.get(name) not in (None, "")}
    if variables:
        own = as_structure(columns.get("chat_template_kwargs"), "chat_template_kwargs")
        columns["chat_template_kwargs"] = {**variables, **(own if isinstance(own, dict) else {})}
    return {"prompt": prompt} | columns


def _logged(inputs: Inputs, tokens: int) -> NDArray[np.bool_]:
    """Which tokens a log keeps: all but a picture's later placeholders."""
    return inputs[PICTURE][:, 1] == 0 if PICTURE in inputs else np.ones(tokens, bool)


def _of_episode(episode: Episode, example: Example, prompt_ids: list[int]) -> dict[str, Any]:
    shared = int(_logged(example.inputs, len(example.prompt))[: episode.shared].sum())
    kept = [(branch, _logged(branch.inputs, len(branch.ids))) for branch in episode.branches]
    return {
        "ending": episode.ending,
        "calls": episode.calls,
        **({} if episode.turn_reward is None else {"turn_rewards": [turn.reward for turn in episode.turns]}),
        "error": episode.error,
        "messages": episode.messages or [],
        "prompt_messages": episode.prompt_messages,
        **({"tools": episode.tools} if episode.tools else {}),
        "sequences": [
            {
                "ids": prompt_ids[:shared] + branch.ids[own].tolist(),
                "trained": (trained_spans(branch.trained[own]) + shared).tolist(),
            }
            for branch, own in kept
        ],
    }
