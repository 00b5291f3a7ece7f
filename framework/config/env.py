"""The `env` group."""

from dataclasses import dataclass
from typing import Annotated

from framework.bounds import Count, Seconds, Tokens
from framework.config.roles import Role
from framework.config.section import Choice
from framework.errors import UserError


@dataclass(frozen=True, kw_only=True)
class EnvConfig(Choice):
    """The agent that plays each episode, and an episode's limits. Other keys are the agent's own."""

    name: str = "none"
    function: str | None = None
    max_tokens: Tokens | None = None
    timeout_seconds: Annotated[Seconds, Role.LAYOUT] = 600
    concurrency: Annotated[Count, Role.LAYOUT] = 256

    def __post_init__(self) -> None:
        if self.name == "agent" and self.function is None:
            raise UserError("env=agent needs an agent; set env.function=file.py:name, or to a registered name")
        if self.name != "agent" and self.function is not None:
            raise UserError(f"env.function is set, but env={self.name} does not use it; set env=agent")
        if not self.episodes and (self.options or self.max_tokens):
            key = next(iter(self.options), "max_tokens")
            raise UserError(f"env.{key} is set, but env=none runs single turns; set env=tools or env=agent")

    @property
    def episodes(self) -> bool:
        """Whether an agent plays the episodes. Otherwise each is one turn."""
        return self.name != "none"
