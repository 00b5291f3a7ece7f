"""Refuses the settings under which samples from older weights would be dropped or misused without a sign."""

from framework.errors import UserError
from framework.job import Job
from framework.step.records import RecordBuilder
from framework.training.loss_check import ignores_sampler


def check_lag(job: Job) -> None:
    """Raises UserError unless the objective can be trained with its `algo.rollout_lag`."""
    algo = job.config.algo
    if not algo.rollout_lag:
        return
    if (found := _obstacle(RecordBuilder(job.objective, algo, job.config.rollout_tokens))) is not None:
        raise UserError(
            f"algo.rollout_lag={algo.rollout_lag} samples from older weights, and {found}, or remove the lag"
        )


def _obstacle(records: RecordBuilder) -> str | None:
    algo, key = records.algo, "algo.vllm_importance_sampling"
    low, high = algo.vllm_importance_sampling_clip_min, algo.vllm_importance_sampling_clip_max
    if not algo.vllm_importance_sampling_correction:
        return f"{key}_correction=false would train on those samples as if they were the policy's own; set it to true"
    if algo.vllm_importance_sampling_mode.startswith("sequence"):
        return (
            f"under {key}_mode={algo.vllm_importance_sampling_mode} a long sample's weight, a product over all its "
            "tokens, would be about 0; use token_truncate or token_mask"
        )
    if (low is not None and low >= 1) or (
        high is not None and high <= 1 and algo.vllm_importance_sampling_mode == "token_mask"
    ):
        return (
            f"their weights lie on both sides of 1, where {key}_clip_min and _clip_max leave no room; widen those, as "
            "to 0.5 and 5"
        )
    if records.objective.sample_kl:
        return (
            "this loss takes a KL from each sample's reward, which only the policy's own samples estimate; set "
            "algo.beta=0, or use a loss with the KL as a term of its own, such as algo=grpo"
        )
    # A divergence is over the whole vocabulary, whichever token was drawn.
    if records.objective.divergence is None and ignores_sampler(records):
        return (
            f"the loss `{algo.loss or algo.name}` would train on those samples as if they were the policy's own; "
            "multiply its per-token terms by `rollouts.correction`"
        )
    return None
