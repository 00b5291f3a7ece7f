"""Probe losses, which ask for all that the loop can supply, and divide by every total that it knows.

A loss never sees ranks, so a layout that is exact for these is exact for any loss. They mean nothing as objectives:
each input only has to show in the gradient. `tests/reference.py` has its own version of each.
"""

from dataclasses import replace

import torch
from torch.nn.functional import logsigmoid

from framework.data.example import Continuation
from framework.loss import Mean, Pairs, Rollouts, Statistic, Term, Terms, Weight, needs


def _borrowed(examples, _max_length):
    """Each prompt with the previous row's first continuation."""
    firsts = [example.continuations[0] for example in examples]
    return [
        replace(example, continuations=(Continuation(firsts[index - 1].ids, firsts[index - 1].trained),))
        for index, example in enumerate(examples)
    ]


def _level(probes):
    return probes.logp.mean() - 0.5 * probes.ref_logp.mean()


def _advantages(groups):
    rewards = groups.rewards - 0.1 * groups.kl
    return rewards - rewards.mean(-1, keepdim=True) + 0.2 * groups.rewards


def _terms(record, sides, prompt):
    """The terms that pairs and rollouts have in common."""
    weight = record.columns["weight"]

    def joined(values):
        return torch.cat([values(side) for side in sides])

    terms = {
        "by_sequence": Term(joined(lambda s: torch.sigmoid(s.mean_logp - 2 * record.statistic)), "sequences"),
        "by_token": Term(joined(lambda s: s.entropy * s.ref_logp), "tokens", 0.1),
        "by_weight": Term(weight * sides[0].mean(sides[0].entropy), Weight("weight"), 0.3),
        "by_token_weight": Term(joined(lambda s: -s.spread(weight) * s.logp), Weight("weight", tokens=True), 0.2),
        "by_number": Term(joined(lambda s: -s.sum_logp), 400.0),
    }
    if prompt:
        terms["by_prompt"] = Term(-record.prompt.logp, "prompt_tokens", 0.3)
        terms["by_both"] = Term(record.prompt.entropy, ("tokens", "prompt_tokens"), 0.4)
    metrics = {
        "statistic": record.statistic.expand(len(record)),
        "greedy": joined(lambda s: s.is_greedy),
        "heavy_logp": Mean(sides[0].sum_logp, where=weight > 1),
    }
    return terms, metrics


_EVERYTHING = {
    "reference": True,
    "entropy": True,
    "prompt": lambda prompt: prompt,
    "columns": ["weight"],
    "statistic": Statistic(_borrowed, _level),
}


@needs(**_EVERYTHING)
def pairs_probe(pairs: Pairs, prompt: bool = True) -> Terms:
    chosen, rejected = pairs.chosen, pairs.rejected
    terms, metrics = _terms(pairs, [chosen, rejected], prompt)
    margin = chosen.sum(chosen.logp - chosen.ref_logp) - rejected.sum(rejected.logp - rejected.ref_logp)
    terms["by_pair"] = Term(-logsigmoid(0.1 * margin), "pairs")
    terms["by_chosen"] = Term(-chosen.logp, "chosen_tokens", 0.2)
    terms["by_rejected"] = Term(rejected.logp, "rejected_tokens", 0.1)
    return Terms(terms, metrics)


@needs(**_EVERYTHING, advantages=_advantages, sample_kl=True)
def rollouts_probe(rollouts: Rollouts, prompt: bool = True) -> Terms:
    terms, metrics = _terms(rollouts, [rollouts], prompt)
    ratio = (rollouts.logp - rollouts.old_logp).exp()
    bounded = ratio.clamp(0.9, 1.1)
    terms["clipped"] = Term(-bounded * rollouts.correction * rollouts.spread(rollouts.advantages), "tokens")
    whole_ratio = rollouts.mean(rollouts.logp - rollouts.sampler_logp).exp()
    terms["whole"] = Term(-whole_ratio * rollouts.advantages * rollouts.lengths / rollouts.max_new_tokens, "sequences")
    return Terms(terms, metrics | {"clip_ratio/region_mean": (bounded != ratio).float()})
