"""The slow, obvious implementation that everything must equal: stock transformers, one sequence at a time, one process.

It shares no code with the framework. Each loss is written from its paper, for the whole step at once.
"""

import copy
import json
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.core_model_loading import revert_weight_conversion

from framework.testing import Update


@dataclass
class Scored:
    logp: torch.Tensor
    entropy: torch.Tensor
    greedy: torch.Tensor
    prompt_logp: torch.Tensor
    prompt_entropy: torch.Tensor


class Placeholder(int):
    """A token that stands for a part of a picture."""

    @classmethod
    def of(cls, token, image, processor):
        made = cls(token)
        made.image, made.processor = image, processor
        return made


class Chosen(int):
    """A token that was drawn under a grammar, which allowed only those in its `among`."""


def given(model, ids):
    """A stock model's arguments for one sequence, as its processor would make them."""
    arguments = {"input_ids": torch.tensor([ids]), "use_cache": False}
    if not (shown := [token for token in ids if isinstance(token, Placeholder)]):
        return arguments
    images = list({id(token.image): token.image for token in shown}.values())
    processor = shown[0].processor
    made = processor(text=[processor.image_token * len(images)], images=[images], return_tensors="pt")
    kinds = (arguments["input_ids"] == shown[0]).long()
    made = {name: kinds if name.endswith("token_type_ids") else value for name, value in made.items()}
    return {name: value for name, value in made.items() if name != "attention_mask"} | arguments


def score(model, prompt, completion, temperature=1.0):
    ids = torch.tensor(prompt + completion)
    logp = (model(**given(model, prompt + completion)).logits[0, :-1].float() / temperature).log_softmax(-1)
    picked, cut = logp.gather(1, ids[1:, None])[:, 0], len(prompt) - 1
    entropy = -(logp.exp() * logp).sum(-1)
    greedy = (logp.argmax(-1) == ids[1:]).float()
    text = [place for place, token in enumerate(prompt[1:]) if not isinstance(token, Placeholder)]
    return Scored(picked[cut:], entropy[cut:], greedy[cut:], picked[text], entropy[text])


def branches(row):
    """The sequences of a completion, a sample or an episode, each with the places of its trained tokens."""
    if row.get("sequences"):
        return [(own["ids"], [at for span in own["trained"] for at in range(*span)]) for own in row["sequences"]]
    ids = row["prompt_ids"] + row["completion_ids"]
    return [(ids, range(len(row["prompt_ids"]), len(ids)))]


def distributions(model, row, temperature, vocabulary=None):
    """The log-probs of the first `vocabulary` tokens at each trained token of a row, and the trained tokens."""
    logps, labels = [], []
    for ids, places in ((ids, torch.tensor(places)) for ids, places in branches(row)):
        logits = model(**given(model, ids)).logits[0, places - 1, :vocabulary]
        for at, place in enumerate(places.tolist()):
            if isinstance(ids[place], Chosen):
                others = ~torch.isin(torch.arange(logits.shape[1]), torch.tensor(ids[place].among))
                logits = logits.index_put((torch.tensor(at), others), torch.tensor(-1e9))
        logps.append((logits / temperature).log_softmax(1))
        labels.append(torch.tensor(ids)[places])
    return torch.cat(logps), torch.cat(labels)


def score_sample(model, row, temperature):
    if not row.get("sequences"):
        return score(model, row["prompt_ids"], row["completion_ids"], temperature)
    logp, labels = distributions(model, row, temperature)
    return Scored(logp.gather(1, labels[:, None])[:, 0], -(logp.exp() * logp).sum(1), None, None, None)


def mean(values):
    return torch.stack(list(values)).float().mean()


def token_mean(values):
    return torch.cat(list(values)).float().mean()


def sft(policy, reference, rows, completion_only_loss=True):
    scored = [score(policy, row["prompt_ids"], row["completion_ids"]) for row in rows]
    if not completion_only_loss:
        return -token_mean(part for s in scored for part in (s.prompt_logp, s.logp)), {}
    metrics = {
        "entropy": token_mean(s.entropy for s in scored),
        "mean_token_accuracy": token_mean(s.greedy for s in scored),
        "trained_tokens": sum(len(s.logp) for s in scored),
    }
    return -token_mean(s.logp for s in scored), metrics


def emphasised(policy, reference, rows):
    logps = torch.cat([score(policy, row["prompt_ids"], row["completion_ids"]).logp for row in rows])
    weights = torch.tensor([x for row in rows for x in row.get("emphasis", [1.0] * len(row["completion_ids"]))])
    return -(weights * logps).sum() / weights.sum(), {}


def sides(model, rows):
    return ([score(model, row["prompt_ids"], row[side]) for row in rows] for side in ("chosen_ids", "rejected_ids"))


def sums(scored):
    return torch.stack([s.logp.sum() for s in scored])


def means(scored):
    return torch.stack([s.logp.mean() for s in scored])


def smoothed(margin, label_smoothing):
    return (-(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin)).mean()


def rewards(chosen, rejected):
    return {
        "rewards/chosen": chosen.mean(),
        "rewards/rejected": rejected.mean(),
        "rewards/margins": (chosen - rejected).mean(),
    }


def dpo(policy, reference, rows, beta=0.1, label_smoothing=0.0, rpo_alpha=0.0):
    (won, lost), (ref_won, ref_lost) = sides(policy, rows), sides(reference, rows)
    chosen, rejected = beta * (sums(won) - sums(ref_won)), beta * (sums(lost) - sums(ref_lost))
    loss = smoothed(chosen - rejected, label_smoothing) - rpo_alpha * token_mean(s.logp for s in won)
    return loss, rewards(chosen, rejected) | {"logps/chosen": sums(won).mean(), "logps/rejected": sums(lost).mean()}


def ipo(policy, reference, rows, beta=0.1):
    (won, lost), (ref_won, ref_lost) = sides(policy, rows), sides(reference, rows)
    margin = means(won) - means(ref_won) - means(lost) + means(ref_lost)
    return ((margin - 1 / (2 * beta)) ** 2).mean(), {"logps/chosen": sums(won).mean()}


def cpo(policy, reference, rows, beta=0.1, label_smoothing=0.0, cpo_alpha=1.0):
    won, lost = sides(policy, rows)
    chosen, rejected, nll = beta * sums(won), beta * sums(lost), -token_mean(s.logp for s in won)
    return smoothed(chosen - rejected, label_smoothing) + cpo_alpha * nll, rewards(chosen, rejected) | {"nll_loss": nll}


def simpo(policy, reference, rows, beta=2.0, simpo_gamma=0.5, label_smoothing=0.0, cpo_alpha=0.0):
    won, lost = sides(policy, rows)
    chosen, rejected, nll = beta * means(won), beta * means(lost), -token_mean(s.logp for s in won)
    metrics = rewards(chosen, rejected) | {"rewards/accuracies": (chosen > rejected).float().mean()}
    return smoothed(chosen - rejected - simpo_gamma, label_smoothing) + cpo_alpha * nll, metrics


def orpo(policy, reference, rows, beta=0.1):
    won, lost = sides(policy, rows)
    p, q = means(won).exp(), means(lost).exp()
    log_odds = torch.log(p / (1 - p)) - torch.log(q / (1 - q))
    nll = -token_mean(part for s in won for part in (s.prompt_logp, s.logp))
    metrics = {"nll_loss": nll, "log_odds_chosen": log_odds.mean(), "log_odds_ratio": logsigmoid(log_odds).mean()}
    return nll - beta * logsigmoid(log_odds).mean(), metrics


def kto(policy, reference, rows, beta=0.1, desirable_weight=1.0, undesirable_weight=1.0):
    def log_ratio(prompt, completion):
        return (score(policy, prompt, completion).logp - score(reference, prompt, completion).logp).sum()

    def completions(row):
        if "label" in row:
            return [(row["completion_ids"], row["label"])]
        return [(row["chosen_ids"], True), (row["rejected_ids"], False)]

    mismatched = [(row["prompt_ids"], ids) for i, row in enumerate(rows) for ids, _ in completions(rows[i - 1])]
    z = mean(log_ratio(*pair) for pair in mismatched).detach().clamp(min=0) if len(rows) > 1 else 0.0
    ratios = [(log_ratio(row["prompt_ids"], ids), good) for row in rows for ids, good in completions(row)]
    losses = [
        desirable_weight * (1 - torch.sigmoid(beta * (ratio - z)))
        if good
        else undesirable_weight * (1 - torch.sigmoid(beta * (z - ratio)))
        for ratio, good in ratios
    ]
    metrics = {"kl": z}
    for name, label in (("rewards/chosen", True), ("rewards/rejected", False)):
        if theirs := [beta * ratio for ratio, good in ratios if good == label]:
            metrics[name] = mean(theirs)
    return mean(losses), metrics


def bradley_terry(policy, reference, rows, center_rewards_coefficient=0.1):
    chosen, rejected = (
        torch.cat([policy(**given(policy, row["prompt_ids"] + row[side])).logits[0] for row in rows])
        for side in ("chosen_ids", "rejected_ids")
    )
    margins = torch.tensor([row.get("margin") or 0.0 for row in rows])
    centring = center_rewards_coefficient * (chosen + rejected).square().mean()
    metrics = {"accuracy": (chosen > rejected).float().mean(), "margin": (chosen - rejected).mean()}
    return centring - logsigmoid(chosen - rejected - margins).mean(), metrics


def jsd(teacher_of, beta, temperature=1.0, sampled_token=False, as_taught=lambda row: row):
    """The loss of distillation. `teacher_of` gives each row's teacher, and `as_taught` what that reads, if anything."""

    def kl(p, q):
        return (p.exp() * (p - q)).sum(1)

    def loss(policy, _, rows):
        values = []
        for row in filter(as_taught, rows):
            ours, labels = distributions(policy, row, temperature)
            theirs = distributions(teacher_of(row), as_taught(row), temperature, ours.shape[1])[0].detach()
            mix = (beta * theirs.exp() + (1 - beta) * ours.exp()).log()
            mixed = beta * kl(theirs, mix) + (1 - beta) * kl(ours, mix)
            values.append({0: kl(theirs, ours), 1: kl(ours, theirs)}.get(beta, mixed))
            if sampled_token:
                own, taught = (logp.gather(1, labels[:, None])[:, 0] for logp in (ours, theirs))
                values[-1] = (own - own.detach()).exp() * (own.detach() - taught)
        return token_mean(values), {}

    return loss


def online_dpo(policy, reference, rows, beta=0.1, temperature=1.0):
    def reward(row):
        return (
            beta * (score_sample(policy, row, temperature).logp - score_sample(reference, row, temperature).logp).sum()
        )

    losses = []
    for group in {row["group"] for row in rows}:
        best, worst = (pick((r for r in rows if r["group"] == group), key=lambda r: r["reward"]) for pick in (max, min))
        losses.append(-logsigmoid(reward(best) - reward(worst)) * (best["reward"] > worst["reward"]))
    return mean(losses), {}


@dataclass
class Balanced:
    """A loss, plus transformers' own loss for the routers on one padded batch of the step's whole sequences."""

    loss: object
    weight: float

    def __call__(self, policy, reference, rows):
        value, metrics = self.loss(policy, reference, rows)
        if not torch.is_grad_enabled():  # it is a part of training alone
            return value, metrics
        names = "completion_ids", "chosen_ids", "rejected_ids"
        whole = [torch.tensor(row["prompt_ids"] + row[name]) for row in rows for name in names if name in row]
        ids, mask = (pad_sequence(parts, batch_first=True) for parts in (whole, list(map(torch.ones_like, whole))))
        balancing = policy(input_ids=ids, attention_mask=mask).aux_loss
        return value + self.weight * balancing, metrics | {"aux_loss": balancing}


@dataclass
class Online:
    """The losses on rollouts. A row is a line of rollouts.jsonl; only its tokens, row and reward are believed."""

    name: str
    beta: float | None = None
    epsilon: float | None = None
    epsilon_high: float | None = None
    scale_rewards: str | None = None
    use_bias_correction_kl: bool = False
    normalize_advantages: bool = False
    mask_truncated_completions: bool = False
    temperature: float = 1.0
    max_new_tokens: int = 13
    lagged: bool = False  # whether all samples are the starting model's, and not the old policy's
    old: object = None  # the policy as it was when its samples were last renewed
    first: object = None  # and as it began

    def __post_init__(self):
        if self.beta is None:
            self.beta = 0.05 if self.name == "rloo" else 0.0
        if self.epsilon is None:
            self.epsilon = 3e-4 if self.name == "gspo" else 0.2
        self.epsilon_high = self.epsilon_high or {"gspo": 4e-4, "dapo": 0.28}.get(self.name, self.epsilon)
        self.scale_rewards = self.scale_rewards or ("none" if self.name == "dr_grpo" else "group")

    def __call__(self, policy, reference, rows):
        now, old, ref = (
            [score_sample(model, row, self.temperature) for row in rows] for model in (policy, self.old, reference)
        )
        advantages = self.advantages(rows, [float((o.logp - r.logp).sum()) for o, r in zip(old, ref, strict=True)])
        kept = [
            i for i, row in enumerate(rows) if row["completion_ids"][-1] == 1 or not self.mask_truncated_completions
        ]
        losses, clips, kls = [], [], []
        for i in kept:
            log_ratio = now[i].logp - old[i].logp
            pooled = {"gspo": log_ratio.mean()[None], "rloo": log_ratio.sum()[None]}.get(self.name, log_ratio)
            plain = pooled.exp() * advantages[i]
            bounded = pooled.exp().clamp(1 - self.epsilon, 1 + self.epsilon_high) * advantages[i]
            gap = ref[i].logp - now[i].logp
            kl = (gap.exp() - gap - 1) * (log_ratio.exp() if self.use_bias_correction_kl else 1)
            weight = self.correction(rows[i], old[i].logp)
            losses.append(-weight * torch.minimum(plain, bounded) + (0 if self.name == "rloo" else self.beta * kl))
            clips.append(bounded < plain)
            kls.append(old[i].logp - ref[i].logp if self.name == "rloo" else kl)

        metrics = {
            "entropy": token_mean(now[i].entropy for i in kept),
            "clip_ratio/region_mean": token_mean(clips),
            "trained_tokens": sum(len(now[i].logp) for i in kept),
        }
        if self.beta:
            metrics["kl"] = token_mean(kls)
        if self.name == "dapo":
            return token_mean(losses), metrics
        if self.name == "dr_grpo":
            return torch.cat(losses).sum() / (len(rows) * self.max_new_tokens), metrics
        return sum(loss.mean() for loss in losses) / len(rows), metrics

    def correction(self, row, old_logp):
        """Each token's importance weight from whatever drew it to the old policy."""
        if row.get("tag"):
            sampler = old_logp if row["sampler_logp"] is None else row["sampler_logp"]
        else:
            sampler = score_sample(self.first, row, self.temperature).logp if self.lagged else old_logp
        return (old_logp - sampler).exp().clamp(max=3)

    def advantages(self, rows, kls):
        weight = self.beta if self.name == "rloo" else 0
        scored = {i: row["reward"] - weight * kls[i] for i, row in enumerate(rows) if row["reward"] is not None}
        found = {}
        for i, reward in scored.items():
            group = [value for j, value in scored.items() if rows[j]["group"] == rows[i]["group"]]
            if len(group) < 2:
                found[i] = 0.0
            elif self.name == "rloo":
                found[i] = reward - (sum(group) - reward) / (len(group) - 1)
            else:
                scale = statistics.stdev(scored.values() if self.scale_rewards == "batch" else group) + 1e-4
                found[i] = (reward - statistics.mean(group)) / (1 if self.scale_rewards == "none" else scale)
        if self.normalize_advantages:
            centre, scale = statistics.mean(found.values()), statistics.stdev(found.values()) + 1e-4
            found = {i: (value - centre) / scale for i, value in found.items()}
        return [found.get(i, 0.0) for i in range(len(rows))]


def probe_terms(policy, reference, rows, sides, prompt, temperature=1.0):
    """What both probes have: name -> (weight, value) for the terms, the metrics, and each row's scored `sides`."""
    heads = [row for i, row in enumerate(rows) if i == 0 or row.get("group", i) != rows[i - 1].get("group", i - 1)]
    borrowed = [(row["prompt_ids"], heads[i - 1][sides[0]]) for i, row in enumerate(heads)]
    ours, theirs = (token_mean(score(m, *ids, temperature).logp for ids in borrowed) for m in (policy, reference))
    z = (ours - theirs / 2).detach()

    now, ref = (
        [[score(model, row["prompt_ids"], row[side], temperature) for side in sides] for row in rows]
        for model in (policy, reference)
    )
    firsts = [(row["weight"], scored[0]) for row, scored in zip(rows, now, strict=True)]
    every = [(row["weight"], now[i][j], ref[i][j]) for i, row in enumerate(rows) for j in range(len(sides))]
    terms = {
        "by_sequence": (1, mean(torch.sigmoid(s.logp.mean() - 2 * z) for _, s, _ in every)),
        "by_token": (0.1, token_mean(s.entropy * r.logp for _, s, r in every)),
        "by_weight": (0.3, sum(w * s.entropy.mean() for w, s in firsts) / sum(w for w, _ in firsts)),
        "by_token_weight": (
            0.2,
            -sum(w * s.logp.sum() for w, s, _ in every) / sum(w * len(s.logp) for w, s, _ in every),
        ),
        "by_number": (1, -sum(s.logp.sum() for _, s, _ in every) / 400),
    }
    count = sum(len(s.logp) for _, s, _ in every)
    if prompt:
        count += sum(len(s.prompt_logp) for _, s in firsts)
        if any(len(s.prompt_logp) for _, s in firsts):  # a term of no values is 0, and is not logged
            terms["by_prompt"] = 0.3, -token_mean(s.prompt_logp for _, s in firsts)
        terms["by_both"] = 0.4, sum(s.prompt_entropy.sum() for _, s in firsts) / count
    metrics = {
        "statistic": z,
        "greedy": token_mean(s.greedy for _, s, _ in every),
        "heavy_logp": mean(s.logp.sum() for w, s in firsts if w > 1),
        "trained_tokens": count,
    }
    return terms, metrics, now, ref


def weighed(terms, metrics):
    values = {name: value for name, (_, value) in terms.items()}
    return sum(weight * value for weight, value in terms.values()), metrics | values


def pairs_probe(policy, reference, rows, prompt=True):
    terms, metrics, now, ref = probe_terms(policy, reference, rows, ("chosen_ids", "rejected_ids"), prompt)
    (won, lost), (ref_won, ref_lost) = zip(*now, strict=True), zip(*ref, strict=True)
    terms["by_pair"] = 1, smoothed(0.1 * (sums(won) - sums(ref_won) - sums(lost) + sums(ref_lost)), 0)
    terms["by_chosen"] = 0.2, -token_mean(s.logp for s in won)
    terms["by_rejected"] = 0.1, token_mean(s.logp for s in lost)
    return weighed(terms, metrics)


@dataclass
class RolloutsProbe(Online):
    """The sampler is the old policy itself, so their log-probs are equal and the correction is 1."""

    prompt: bool = True

    def __call__(self, policy, reference, rows):
        terms, metrics, now, ref = probe_terms(
            policy, reference, rows, ("completion_ids",), self.prompt, self.temperature
        )
        old = [score(self.old, row["prompt_ids"], row["completion_ids"], self.temperature).logp for row in rows]
        shaped = [row["reward"] - 0.1 * float((old[i] - ref[i][0].logp).sum()) for i, row in enumerate(rows)]
        clipped, whole, clips = [], [], []
        for i, row in enumerate(rows):
            group = [value for value, other in zip(shaped, rows, strict=True) if other["group"] == row["group"]]
            advantage = shaped[i] - statistics.mean(group) + 0.2 * row["reward"]
            log_ratio = now[i][0].logp - old[i]
            clipped.append(-advantage * log_ratio.exp().clamp(0.9, 1.1))
            whole.append(-advantage * log_ratio.mean().exp() * len(log_ratio) / self.max_new_tokens)
            clips.append((log_ratio.exp() - 1).abs() > 0.1)
        terms |= {"clipped": (1, token_mean(clipped)), "whole": (1, mean(whole))}
        return weighed(terms, metrics | {"clip_ratio/region_mean": token_mean(clips)})


OFFLINE = {loss.__name__: loss for loss in (sft, dpo, ipo, cpo, simpo, orpo, kto)}
ONLINE = ("grpo", "gspo", "dapo", "dr_grpo", "rloo")


def load(path, model_class=None, **settings):
    sees = "vision_config" in json.loads((Path(path) / "config.json").read_text())
    model_class = model_class or (AutoModelForImageTextToText if sees else AutoModelForCausalLM)
    return model_class.from_pretrained(path, attn_implementation="eager", dtype=torch.float32, **settings).eval()


def with_lora(model, adapter=None, seed=0, **settings):
    """A saved adapter, or the new one that this `train.seed` gives."""
    if adapter is not None:
        return PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()
    settings = {"r": 16, "lora_alpha": 32} | settings
    stacks = [name for name, value in model.named_parameters() if ".experts." in name and value.ndim == 3]
    if stacks and "target_modules" not in settings:  # the experts and no router; two matrices in one have two ranks
        linear = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
        inner = [name for name in linear if "." in name and not {"gate", "router"} & set(name.split("."))]
        settings |= {"target_modules": inner, "target_parameters": stacks}
        for pattern, key in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha")):
            settings[pattern] = {name: 2 * settings[key] for name in stacks if name.endswith("gate_up_proj")}
    torch.manual_seed(seed)
    return get_peft_model(model, LoraConfig(**{"target_modules": "all-linear"} | settings))


def dequantized(quantized, path):
    """A float32 model that holds the values of the 4-bit one."""
    from bitsandbytes.functional import dequantize_4bit

    model = load(path)
    for name, parameter in quantized.named_parameters():
        if hasattr(parameter, "quant_state"):
            model.get_parameter(name).data = dequantize_4bit(parameter.data, parameter.quant_state).float()
    return model


def adam_groups(parameters):
    """Weight decay is for matrices alone."""
    parameters = list(parameters)
    return [
        {"params": [p for p in parameters if p.ndim > 1]},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0},
    ]


class Muon(torch.optim.AdamW):
    """Muon on whole hidden matrices, with its polynomial applied to their singular values, and AdamW on the rest."""

    def __init__(self, model, **settings):
        named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        ends = r"embed(_tokens|dings)\.|lm_head|score\.|^loss\.|vis(ual|ion)|connector|projector"
        inner = (p for name, p in named.items() if not re.search(ends, name))
        self.momenta = {p: torch.zeros_like(p) for p in inner if p.ndim > 1 and min(p.shape[-2:]) > 1}
        super().__init__(adam_groups(p for p in named.values() if p not in self.momenta), **settings)

    def zero_grad(self):
        super().zero_grad()
        for weight in self.momenta:
            weight.grad = None

    @torch.no_grad()
    def step(self):
        super().step()
        for weight, momentum in ((w, m) for w, m in self.momenta.items() if w.grad is not None):
            direction = (weight.grad + 0.95 * momentum.mul_(0.95).add_(weight.grad)).double()
            size = direction.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-20)
            left, values, right = torch.linalg.svd(direction / size, full_matrices=False)
            for _ in range(5):
                values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
            update = 0.2 * max(weight.shape[-2:]) ** 0.5 * (left * values[..., None, :]) @ right
            weight -= self.param_groups[0]["lr"] * (self.defaults["weight_decay"] * weight + update)


def read_rollouts(run, group_size):
    """The lines of each step that generated, with their groups numbered."""
    steps, number = {}, -1
    for line in (run / "rollouts.jsonl").read_text().splitlines():
        row = json.loads(line)
        number += "tag" not in row.get("extra", {})  # added samples follow their group's own
        steps.setdefault(row["step"], []).append(row | {"group": number // group_size})
    return steps


def train(
    model,
    loss,
    batches,
    lr=0.05,
    generates=None,
    reference=None,
    optimizer=None,
    max_grad_norm=None,
    eval_rows=None,
    merge=False,
    always=(),
    loss_of_step=lambda step, optimizer, loss: loss,
    after_step=lambda model, step: None,
):
    """One update for each batch. `generates` holds the steps before which the sampling policy is renewed.

    The parameters in `always`, once used, have a gradient of zero in a step that does not use them, as a tower has.
    """
    start = copy.deepcopy(model).requires_grad_(False)
    reference = reference.requires_grad_(False) if reference else start
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = optimizer or torch.optim.SGD(trained, lr=lr)
    metrics, used = [], set()
    for step, rows in enumerate(batches, 1):
        if isinstance(own := getattr(loss, "loss", loss), Online) and (generates is None or step in generates):
            own.old = copy.deepcopy(model).requires_grad_(False)
            own.first = own.first or own.old
        optimizer.zero_grad()
        value, logged = loss_of_step(step, optimizer, loss)(model, reference, rows)
        value.backward()
        used |= {parameter for parameter in always if parameter.grad is not None}
        for parameter in used:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for parameter in own.still(model, step) if hasattr(own, "still") else ():
            parameter.grad = None
        norm = torch.nn.utils.clip_grad_norm_(trained, max_grad_norm or torch.inf)
        optimizer.step()
        after_step(model, step)
        metrics.append({"loss": value, "grad_norm": norm} | logged)
    if eval_rows is not None:
        with torch.no_grad():
            value, logged = loss(model, reference, eval_rows)
        metrics[-1] |= {f"eval/{k}": v for k, v in ({"loss": value} | logged).items() if k != "trained_tokens"}
    metrics = [{name: torch.as_tensor(value).item() for name, value in line.items()} for line in metrics]

    model.loss = None  # a loss's own modules are not exported
    if merge:
        model, start = model.merge_and_unload(), start.merge_and_unload()
    if isinstance(model, PeftModel):
        return Update(metrics, get_peft_model_state_dict(model, save_embedding_layers=False))
    before = dict(start.named_parameters())
    change = {name: parameter.detach() - before[name] for name, parameter in model.named_parameters()}
    saved = model.state_dict()
    change |= {name: torch.zeros(buffer.shape) for name, buffer in model.named_buffers() if name in saved}
    return Update(metrics, revert_weight_conversion(model, change))
