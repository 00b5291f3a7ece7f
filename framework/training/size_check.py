"""Refuses a run whose settings are each within bounds, but together would give no answer."""

from framework.bounds import MAX_COUNT
from framework.errors import UserError
from framework.job import Job

MAX_STEPS_SCORED_AHEAD = 10**7
MAX_SAMPLES = 2**22  # that are generated together; every rank holds them all


def check_size(job: Job) -> None:
    """Raises UserError for too many steps, or too many samples at once."""
    config = job.config
    steps = job.steps(job.order())
    length = "train.epochs" if config.train.steps is None else "train.steps"
    if steps > MAX_COUNT:
        raise UserError(f"the run would have {steps:,} steps, more than the limit of {MAX_COUNT:,}; lower {length}")
    if steps > MAX_STEPS_SCORED_AHEAD and config.task.name == "train" and _scores_ahead(job):
        raise UserError(
            f"the reference would be scored ahead for {steps:,} steps, more than the limit of "
            f"{MAX_STEPS_SCORED_AHEAD:,}; lower {length}, or use reference=live"
        )
    if job.objective.online:
        samples, batch = config.algo.num_generations, config.train.batch_size
        prompts = min(batch, len(job.splits.train)) * min(config.algo.steps_per_generation, steps)
        _check_samples(prompts, samples, "algo.num_generations, train.batch_size or algo.steps_per_generation")
        for rows in map(len, job.splits.eval.values()):
            prompts = min(config.eval.batch_size or batch, rows)
            _check_samples(prompts, config.eval.num_generations or samples, "eval.num_generations or eval.batch_size")


def _scores_ahead(job: Job) -> bool:
    objective = job.objective
    return objective.reference and not objective.online and not job.config.reference_is_live(online=False)


def _check_samples(prompts: int, samples: int, keys: str) -> None:
    if prompts * samples > MAX_SAMPLES:
        raise UserError(
            f"{samples:,} samples for each of {prompts:,} prompts would be generated together, more than the limit of "
            f"{MAX_SAMPLES:,} in all; lower {keys}"
        )
