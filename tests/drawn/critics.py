"""The reference's versions of PPO, of `owning.py` and of `top_entropy.py`, one sequence and one token at a time.

A loss's own modules hang on the stock model as `loss`, so that the reference trains, clips and copies them with it.
"""

import math
import statistics
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from tests import reference
from tests.reference import mean, score_sample, token_mean

PPO_OPTIONS = {
    "ppo": {"gamma": 0.9, "lam": 0.8, "kl_coef": 0.1},
    "ppo_by_turn": {"gamma": 0.7, "lam": 0.6, "gae_unit": "turn", "whiten_advantages": False, "critic_warmup": 1},
}


def with_own_modules(stock, objective, seed):
    size = stock.config.get_text_config().hidden_size
    torch.manual_seed(seed)
    if objective in PPO_OPTIONS:
        stock.loss = nn.ModuleDict({"head": nn.Linear(size, 1)})
        nn.utils.vector_to_parameters(torch.zeros(size + 1), stock.loss.parameters())
    elif objective == "owning":
        head = nn.Sequential(nn.Linear(size, 5), nn.Tanh(), nn.Linear(5, 2))
        own = nn.ParameterDict({"log_temperature": torch.tensor([0.3]), "offset": torch.randn(2)})
        stock.loss = nn.ModuleDict({"head": head, "own": own})
    return stock


def give_own_rate(optimizer, stock, lr):
    """`algo.critic_lr`: moves the loss's parameters into a group with that rate and no decay."""
    own = set(stock.loss.parameters())
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter not in own]
    optimizer.add_param_group({"params": list(stock.loss.parameters()), "lr": lr, "weight_decay": 0})


def losses(**sampling):
    """What makes each objective's loss, as the judge wants it."""
    critics = {name: partial(PPO, name, **sampling, **options) for name, options in PPO_OPTIONS.items()}
    return critics | {"owning": lambda: owning, "top_entropy": partial(TopEntropy, "grpo", **sampling)}


def hidden_states(model, row):
    """What the LM head reads to predict each trained token."""
    seen, states = [], []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: seen.append(given[0][0])):
        for ids, places in reference.branches(row):
            model(**reference.given(model, ids))
            states.append(seen[-1][torch.tensor(places) - 1])
    return torch.cat(states)


def values_of(model, row):
    states = hidden_states(model, row)
    return model.loss.head(states / states.norm(dim=1, keepdim=True))[:, 0]


def owning(policy, _, rows):
    own = policy.loss.own
    fit = mean((policy.loss.head(hidden_states(policy, row)) - own.offset).square().sum(1).mean() for row in rows)
    likelihood = mean(score_sample(policy, row, 1.0).logp.mean() for row in rows)
    return fit - likelihood / own.log_temperature[0].exp(), {"fit": fit, "log_temperature": own.log_temperature.item()}


def estimates(steps, values, rewards, gamma, lam):
    """GAE by its definition: each token's advantage, and the return of each step's first token.

    `steps` has the tokens of each step, in the order of time.
    """
    before = [values[tokens[0]] for tokens in steps] + [0.0]
    errors = [sum(rewards[i] for i in own) + gamma * before[t + 1] - before[t] for t, own in enumerate(steps)]
    advantages, returns = [None] * len(values), {}
    for t, tokens in enumerate(steps):
        advantage = sum((gamma * lam) ** later * error for later, error in enumerate(errors[t:]))
        returns[tokens[0]] = advantage + before[t]
        for token in tokens:
            advantages[token] = advantage
    return advantages, returns


@dataclass
class Clipping(reference.Online):
    def policy_losses(self, row, now, advantages):
        """The clipped loss of each token, weighed from the sampler to the old policy."""
        old = score_sample(self.old, row, self.temperature).logp
        ratio, weight = (now - old).exp(), self.correction(row, old)
        return -weight * torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


@dataclass
class PPO(Clipping):
    """With vf_coef=1 and cliprange_value=0.05.

    A row may have `calls_at`, the place of each call among the turns of its branches, and `given`, each call's reward.
    """

    gamma: float = 1.0
    lam: float = 1.0
    kl_coef: float = 0.0
    gae_unit: str = "token"
    whiten_advantages: bool = True
    critic_warmup: int = 0

    def still(self, model, step):
        """The parameters that this step leaves alone."""
        return set(model.parameters()) - set(model.loss.parameters()) if step <= self.critic_warmup else ()

    def __call__(self, policy, frozen, rows):
        olds = [values_of(self.old, row) for row in rows]
        found = [self._estimates(row, old.tolist(), frozen) for row, old in zip(rows, olds, strict=True)]
        known = [value for advantages, returns in found if returns for value in advantages]
        centre, scale = (statistics.mean(known), statistics.stdev(known) + 1e-4) if self.whiten_advantages else (0, 1)
        policy_losses, value_losses, values = [], [], []
        for row, old, (advantages, returns) in zip(rows, olds, found, strict=True):
            now, critic = score_sample(policy, row, self.temperature).logp, values_of(policy, row)
            policy_losses.append(
                self.policy_losses(row, now, (torch.tensor(advantages) - centre) / scale * bool(returns))
            )
            for token, target in returns.items():
                bounded = old[token] + (critic[token] - old[token]).clamp(-0.05, 0.05)
                value_losses.append(max((critic[token] - target) ** 2, (bounded - target) ** 2) / 2)
                values.append(critic[token])
        terms = {"policy_loss": token_mean(policy_losses), "value_loss": mean(value_losses)}
        return sum(terms.values()), terms | {"values": mean(values)}

    def _estimates(self, row, values, frozen):
        if row["reward"] is None:
            return [0.0] * len(values), {}
        spans = [span for own in row.get("sequences") or () for span in own["trained"]] or [(0, len(values))]
        tokens = iter(range(len(values)))
        sizes = row.get("choices") or [end - start for start, end in spans]  # a grammar's forced tokens are no steps
        turns = [[next(tokens) for _ in range(size)] for size in sizes]
        turns = [turns[place] for place in row.get("calls_at", range(len(turns)))]
        old, theirs = (score_sample(model, row, self.temperature).logp for model in (self.old, frozen))
        rewards, given = (-self.kl_coef * (old - theirs)).tolist(), row.get("given") or [0.0] * len(turns)
        for turn, reward in zip(turns, given, strict=True):
            rewards[turn[-1]] += reward
        rewards[turns[-1][-1]] += row["reward"] - sum(given)
        steps = turns if self.gae_unit == "turn" else [[token] for turn in turns for token in turn]
        return estimates(steps, values, rewards, self.gamma, self.lam)


@dataclass
class TopEntropy(Clipping):
    def __call__(self, policy, _, rows):
        now = [score_sample(policy, row, self.temperature) for row in rows]
        advantages = self.advantages(rows, [0.0] * len(rows))
        losses = torch.cat([self.policy_losses(r, s.logp, a) for r, s, a in zip(rows, now, advantages, strict=True)])
        entropies = torch.cat([s.entropy for s in now]).detach()
        least = sorted(entropies.tolist())[-math.ceil(len(entropies) / 5)]
        forks = entropies >= least - 1e-5 * (1 + least)
        return losses[forks].mean(), {"forks": forks.float().mean()}
