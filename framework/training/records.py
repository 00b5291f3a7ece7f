"""Builds a loss's record from a pack's examples and the head's values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.config.training import AlgoConfig
from framework.data.example import Continuation, Example
from framework.loss import Columns, Pairs, Record, ScoredPairs, Sequences, Streams
from framework.model.head import IS_GREEDY, LOGP, SCORE
from framework.parallel.mesh import to_device
from framework.training.objective import Objective


def build_record(
    objective: Objective,
    examples: Sequence[Example],
    values: Tensor,
    statistic: Tensor | None,
    module: nn.Module | None = None,
) -> Record:
    """The record of one pack. `values` has the head's columns, in the order that `collate` gives the targets."""
    device = values.device
    continuations = [c for example in examples for c in example.continuations]
    entries = [entry for example in examples for entry in example.entries]
    counts = [sum(int(c.trained.sum()) for c in entry) for entry in entries]
    runs = np.array([*counts, *(example.prompt_targets for example in examples)], dtype=int)  # of rows of `values`
    # A row's own values come once for each pair, or else for each sequence.
    owners = [i for i, e in enumerate(examples) for _ in range(1 if objective.paired else len(e.entries))]

    def targets(chosen: Sequence[int]) -> dict[str, Any]:
        """The `Sequences` of these runs. Their rows are worked out on the host, so the device is never waited for."""
        lengths, ends = runs[list(chosen)], runs.cumsum()[list(chosen)]
        rows = np.arange(lengths.sum()) + np.repeat(ends - lengths.cumsum(), lengths)
        own = values.index_select(0, to_device(torch.from_numpy(rows), device))
        return {
            "logp": own[:, LOGP],
            "is_greedy": own[:, IS_GREEDY].detach(),
            "lengths": to_device(torch.from_numpy(lengths), device),
            "streams": Streams({name: own[:, column] for name, column in objective.read_outs.items()}),
        }

    context: dict[str, Any] = {"module": module}
    context["statistic"] = None if statistic is None else to_device(statistic, device)
    if objective.prompt:
        context["prompt"] = Sequences(**targets([len(entries) + owner for owner in owners]))
    columns = {name: _tensor([examples[i].columns[name] for i in owners], device) for name in objective.columns}
    fields: dict[str, Any] = {"columns": Columns(columns), "context": context}
    if objective.scores:
        return ScoredPairs(chosen=values[::2, SCORE], rejected=values[1::2, SCORE], **fields)

    def side(first: int, stride: int) -> dict[str, Any]:
        taken = targets(range(first, len(entries), stride))
        for name in (*objective.streams, *["ref_logp"] * objective.reference):
            taken["streams"][name] = _joined([objective.stream(c, name) for c in continuations[first::stride]], device)
        return taken

    if objective.paired:
        return Pairs(chosen=Sequences(**side(0, 2)), rejected=Sequences(**side(1, 2)), **fields)
    whole = side(0, 1)
    if objective.kind == "labelled":
        fields["labels"] = _tensor([c.label for c in continuations], device).bool()
    elif objective.online:
        fields |= _rollout_fields(objective, entries, Sequences(**whole))
        if any("token_advantages" in c.streams for c in continuations):
            own = [c.streams.get("token_advantages", np.full(c.trained.sum(), c.advantage)) for c in continuations]
            whole["streams"]["token_advantages"] = _joined(own, device)
        if objective.groups:
            context |= _group_context(entries, owners, device)
    return objective.record(**fields, **whole)


def _rollout_fields(
    objective: Objective, entries: Sequence[Sequence[Continuation]], sequences: Sequences
) -> dict[str, Any]:
    device, continuations = sequences.logp.device, [c for entry in entries for c in entry]
    # Old log-probs are not scored ahead when the weights have not changed since the rollout.
    old = sampler = sequences.logp.detach()
    if "old_logp" in continuations[0].streams:
        old = sampler = _joined([c.streams["old_logp"] for c in continuations], device)
    if any("sampler_logp" in c.streams for c in continuations):  # an added sample may have none
        own = [c.streams.get("sampler_logp", np.full(c.trained.sum(), np.nan)) for c in continuations]
        sampler = torch.where((given := _joined(own, device)).isnan(), old, given)
    return {
        "advantages": _tensor([entry[0].advantage for entry in entries], device),
        "old_logp": old,
        "sampler_logp": sampler,
        "correction": _correction(objective.algo, old - sampler, sequences),
        "max_new_tokens": objective.max_new_tokens,
    }


def _correction(algo: AlgoConfig, log_ratio: Tensor, sequences: Sequences) -> Tensor:
    """Each token's importance weight from the generator to the old policy, truncated or masked."""
    if not algo.vllm_importance_sampling_correction:
        return torch.ones_like(log_ratio)
    level, action = algo.vllm_importance_sampling_mode.split("_")
    ratio = (sequences.spread(sequences.sum(log_ratio)) if level == "sequence" else log_ratio).exp()
    bounded = ratio.clamp(algo.vllm_importance_sampling_clip_min or 0.0, algo.vllm_importance_sampling_clip_max)
    return bounded if action == "truncate" else torch.where(bounded == ratio, ratio, 0.0)


def _group_context(
    entries: Sequence[Sequence[Continuation]], owners: Sequence[int], device: torch.device
) -> dict[str, Tensor]:
    """Each sample's reward, and its place in a table of groups. An empty cell points past the last sample."""
    numbers = [entry[0].sample or 0 for entry in entries]
    places = torch.full((max(owners) + 1, max(numbers) + 1), len(entries))
    places[owners, numbers] = torch.arange(len(entries))
    rewards = [math.nan if entry[0].reward is None else entry[0].reward for entry in entries]
    return {"group_places": to_device(places, device), "rewards": _tensor(rewards, device)}


def _tensor(values: Sequence[Any], device: torch.device) -> Tensor:
    return to_device(torch.tensor(values, dtype=torch.float32), device)


def _joined(arrays: Sequence[Any], device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(np.concatenate(arrays or [np.zeros(0)], dtype=np.float32)), device)
