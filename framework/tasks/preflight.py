"""The mistakes that would stop training and can be found before any weights load."""

from dataclasses import replace

from framework.config.further import about_further_loss
from framework.errors import UserError
from framework.model.loss_parameters import build_modules
from framework.system.bounds import MAX_COUNT
from framework.tasks.unread_keys import check_settings
from framework.training.checks import check_model, check_objective, check_rollouts, check_trainer
from framework.training.job import Job
from framework.training.loss_check import check_lone_samples, checked_loss, ignores_sampler
from framework.training.objective import TRIAL_HIDDEN_SIZE, Objective

MAX_STEPS_SCORED_AHEAD = 10**7
MAX_SAMPLES = 2**22  # that are generated together; every rank holds them all


def check_size(job: Job) -> None:
    """Raises UserError for too many steps, or too many samples at once."""
    config = job.config
    steps = job.steps(job.order())
    length = "train.epochs" if config.train.steps is None else "train.steps"
    if steps > MAX_COUNT:
        raise UserError(f"the run would have {steps:,} steps, more than the limit of {MAX_COUNT:,}; lower {length}")
    scores_ahead = job.objective.reference and not job.objective.online and not job.reference_is_live
    if steps > MAX_STEPS_SCORED_AHEAD and config.task.name == "train" and scores_ahead:
        raise UserError(
            f"the reference would be scored ahead for {steps:,} steps, more than the limit of "
            f"{MAX_STEPS_SCORED_AHEAD:,}; lower {length}, or use reference=live"
        )
    samples, batch = config.algo.num_generations, config.train.batch_size
    if job.objective.online:
        prompts = min(batch, len(job.splits.train)) * min(config.algo.steps_per_generation, steps)
        _check_samples(prompts, samples, "algo.num_generations, train.batch_size or algo.steps_per_generation")
    for name, rows in job.splits.eval.items():
        count = job.plays.sets.get(name, job.plays.run).config.eval.num_generations or samples
        prompts = min(config.eval.batch_size or batch, len(rows))
        _check_samples(prompts, count, "eval.num_generations or eval.batch_size")


def _check_samples(prompts: int, samples: int, keys: str) -> None:
    if prompts * samples > MAX_SAMPLES:
        raise UserError(
            f"{samples:,} samples for each of {prompts:,} prompts would be generated together, more than the limit of "
            f"{MAX_SAMPLES:,} in all; lower {keys}"
        )


def check_job(job: Job) -> None:
    """Raises UserError for all that would stop training and can be known now."""
    config, objective = job.config, job.objective
    check_size(job)
    check_trainer(job)
    check_objective(job, objective, config.train.batch_size, "train.batch_size")
    uses = objective.online and objective.reference, objective.online and objective.rewards
    for play in job.plays.used:
        with play.named_in_errors():
            check_rollouts(replace(job, config=play.config), *uses)
    if config.env.episodes and not job.samples:
        raise UserError(f"env={config.env.name} is set, but algo={config.algo.name} generates nothing; use algo=grpo")
    if objective.loss is not None:
        check_lone_samples(objective)
        _check_loss(job)
    if config.task.name == "eval" and _measures_own_parameters(job):
        raise UserError(
            "task=eval would measure a loss that has parameters of its own, which an exported model lacks; evaluate in "
            "the run with data.eval_path, or `load` its checkpoint into a framework.Trainer and call `forward`"
        )
    for name, own in job.further.items():
        with about_further_loss(name):
            _check_further(own)
    check_settings(job)
    if (lag := config.algo.rollout_lag) and (found := _obstacle_to_lag(objective)):
        raise UserError(f"algo.rollout_lag={lag} samples from older weights, and {found}, or remove the lag")


def _measures_own_parameters(job: Job) -> bool:
    """Whether an evaluation's figures depend on what a loss has trained beside the policy."""
    objective, sets = job.objective, job.splits.eval.keys() or {""}
    by_loss = not objective.rewards if objective.online else bool(sets - job.plays.sets.keys())
    return by_loss and any(
        own.requires_grad for own in build_modules(objective.builders, TRIAL_HIDDEN_SIZE, 0).parameters()
    )


def _check_further(job: Job) -> None:
    objective = job.objective
    if objective.builders:
        raise UserError("this loss has parameters of its own, as only that of `algo` may; exchange the two")
    if objective.reference and job.config.reference.name == "cached":
        raise UserError("reference=cached scores only the rows of data.path; use reference=live")
    check_model(job.source, job.longest_sequence)
    check_objective(job, objective, job.config.train.batch_size, "batch_size")
    _check_loss(job)


def _check_loss(job: Job) -> None:
    checked_loss(job.objective, across_packs=job.config.task.name != "verify")  # which is there to measure that


def _obstacle_to_lag(objective: Objective) -> str | None:
    """Why the objective cannot be trained on samples from older weights, with the remedy."""
    algo, key = objective.algo, "algo.vllm_importance_sampling"
    low, high = algo.vllm_importance_sampling_clip_min, algo.vllm_importance_sampling_clip_max
    if not algo.vllm_importance_sampling_correction:
        return f"{key}_correction=false would train on those samples as if they were the policy's own; set it to true"
    if (mode := algo.vllm_importance_sampling_mode).startswith("sequence"):
        return (
            f"under {key}_mode={mode} a long sample's weight, a product over all its tokens, would be about 0; use "
            "token_truncate or token_mask"
        )
    if (low is not None and low >= 1) or (high is not None and high <= 1 and mode == "token_mask"):
        return (
            f"their weights lie on both sides of 1, where {key}_clip_min and _clip_max leave no room; widen those, as "
            "to 0.5 and 5"
        )
    if objective.sample_kl:
        return (
            "this loss takes a KL from each sample's reward, which only the policy's own samples estimate; set "
            "algo.beta=0 (PPO's algo.kl_coef), or use a loss with the KL as a term of its own, such as algo=grpo"
        )
    # A divergence is over the whole vocabulary, whichever token was drawn.
    if objective.divergence is None and ignores_sampler(objective):
        return (
            f"the loss `{algo.loss or algo.name}` would train on those samples as if they were the policy's own; "
            "multiply its per-token terms by `rollouts.correction`"
        )
    return None
