"""The one rule for whether a sample has solved its row, which pass@k, `sampler=unsolved` and `task.keep` go by."""

from collections.abc import Mapping
from dataclasses import dataclass

from framework import registry
from framework.config import Config
from framework.errors import UserError
from framework.hooks import reward_names
from framework.online.rewards import SampleReward
from framework.online.scoring import ENV_REWARD


class Undecided(UserError):
    """A sample has several rewards, and the user has not said which of them decides."""


@dataclass(frozen=True)
class Solved:
    """A sample is solved if the deciding reward's own, unweighted score reaches `threshold`.

    The sum of the rewards cannot decide: a wrong answer in the right format reaches 1 too.
    """

    rewards: tuple[str, ...] = ()  # those that the user named, or else all, of which a sample may then have only one
    named: bool = False
    threshold: float = 1.0
    needed_by: str = "eval/pass@k"

    @classmethod
    def of(cls, config: Config) -> "Solved":
        """A run's rule. Raises UserError for a wrong name, or if the run needs a rule that its settings lack."""
        functions = tuple(reward_names(config.reward.functions))
        rewards = functions + (ENV_REWARD,) * config.env.episodes  # an agent may or may not return one
        given = config.eval.pass_function
        named = (given,) if isinstance(given, str) else tuple(given or ())
        for name in named:
            if name not in rewards:
                raise UserError(
                    f"eval.pass_function={name} is none of reward.functions; use one of {', '.join(rewards)}"
                )
        needed_by = _needed_by(config)
        solved = cls(named or rewards, bool(named), config.eval.pass_reward, needed_by or cls.needed_by)
        if needed_by:
            solved._deciding(dict.fromkeys(functions))
        return solved

    @property
    def chosen(self) -> bool:
        """Whether the user has said what solves a row."""
        return self.named or self.threshold != Solved.threshold

    def score(self, sample: SampleReward) -> float | None:
        """What must reach the threshold: the lowest of the deciding scores that the sample has, if it has any."""
        scores = [score for name in self._deciding(sample.parts) if (score := sample.parts[name]) is not None]
        return None if sample.reward is None else min(scores, default=None)

    def __call__(self, sample: SampleReward) -> bool | None:
        """Whether the sample is solved, or None if nothing that decides has scored it."""
        return None if (score := self.score(sample)) is None else score >= self.threshold

    def _deciding(self, parts: Mapping[str, float | None]) -> list[str]:
        names = [name for name in self.rewards if name in parts]
        if len(names) > 1 and not self.named:
            other = ", or set task.min_reward to go by their sum" * self.needed_by.startswith("task.keep")
            raise Undecided(
                f"{self.needed_by} needs to know which samples are solved, and there are several rewards; set "
                f"eval.pass_function to the one that decides ({', '.join(names)}){other}"
            )
        return names


def sampler_goes_by_solved(config: Config) -> bool:
    """Whether the sampler asks to observe each sample's deciding score, in place of the sum of its rewards."""
    return getattr(registry.load("samplers", config.sampler.name, "sampler"), "goes_by_solved", False)


def _needed_by(config: Config) -> str | None:
    """The setting that cannot do without the rule, if there is one."""
    if config.task.name == "generate":
        return "task.keep=best" if config.task.keep == "best" and config.task.min_reward is None else None
    if config.task.trains and sampler_goes_by_solved(config):
        return f"sampler={config.sampler.name}"
    return next((f"{key}={name}" for key, name in config.chosen_metrics.items() if "pass@" in name), None)
