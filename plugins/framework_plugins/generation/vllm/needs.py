"""What a run needs of its servers, as far as its config tells."""

from dataclasses import dataclass

from framework.config import Config
from framework.errors import UserError
from framework_plugins.generation.vllm.sampling import PROCESSED, RAW


@dataclass(frozen=True)
class RunNeeds:
    """The settings outside the back end's own options that bear on `generation=vllm_server`."""

    logprobs_modes: tuple[str, ...] = (PROCESSED,)  # the servers' modes that will do, the best first
    group_size: int = 1
    episodes: bool = False
    lagged: bool = False  # the policy changes while its older weights are still sampled from

    @classmethod
    def of(cls, config: Config) -> "RunNeeds":
        """Raises UserError if no server could give the log-probs that training needs."""
        algo = config.algo
        # With one step for each batch, a batch in flight is finished before the optimizer changes the weights.
        lagged = algo.rollout_lag > 0 and algo.steps_per_generation * algo.num_iterations > 1
        return cls(_logprobs_modes(config), algo.num_generations, config.env.episodes, lagged)


def _logprobs_modes(config: Config) -> tuple[str, ...]:
    generation = config.generation
    unset = {"top_p": (1,), "top_k": (0, None), "min_p": (0, None)}
    truncating = [f"generation.{key}={value}" for key in unset if (value := getattr(generation, key)) not in unset[key]]
    corrects = config.algo.vllm_importance_sampling_correction and config.task.trains
    if generation.temperature == 1:
        return (RAW,) if truncating and corrects else (RAW, PROCESSED)
    if truncating and corrects:
        raise UserError(
            f"{truncating[0]} with generation.temperature={generation.temperature}: a vLLM server's log-probs either "
            "ignore the temperature or cover only the tokens that it keeps, which would bias the importance "
            "correction; use generation.temperature=1, or generation=vllm, which has no such limit, or set "
            "algo.vllm_importance_sampling_correction=false"
        )
    return (PROCESSED,)
