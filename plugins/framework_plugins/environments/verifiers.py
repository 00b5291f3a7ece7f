"""`env=verifiers`: a taskset's episodes, in verifiers' own rollout loop, whose harnesses call the endpoint."""

import asyncio
import copy
import itertools
from collections.abc import Iterator
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import replace
from statistics import fmean
from typing import Any

from framework.errors import UserError
from framework.online.episodes import LLM
from framework.plugin import NonNegativeInt, require
from framework_plugins.environments import numbers, problem


class Verifiers:
    """The policy plays each of the environment's agents that has no `client` of its own; several, each as a role."""

    def __init__(
        self,
        task: str,
        args: dict[str, Any] | None = None,
        config: dict[str, Any] | None = None,
        held_out: NonNegativeInt = 0,
    ) -> None:
        require("verifiers", "verifiers", "env=verifiers")
        from verifiers.v1.utils import loaders

        self._given, self._held_out = config or {}, held_out
        try:
            found = loaders.resolve_env_config(copy.deepcopy({**self._given, "taskset": {"id": task, **(args or {})}}))
            agents = {
                name: self._placed(name, getattr(found, name), own) for name, own in found.agent_harnesses().items()
            }
            self._env = loaders.load_environment(found.model_copy(update=agents))
        except (AttributeError, ImportError, TypeError, ValueError) as error:
            raise UserError(f"verifiers cannot load {task}; check env.task, env.args and env.config: {error}") from None
        self._seats = [name for name, agent in agents.items() if agent.client is None]
        if found.retries.max_retries or any(agents[name].retries.max_retries for name in self._seats):
            raise UserError("verifiers would retry, and the abandoned attempt would be trained too; set max_retries=0")
        self._llm: ContextVar[LLM] = ContextVar("llm")
        self._own_setup, self._env.setup = self._env.setup, self._setup
        self._serving = AsyncExitStack()

    def rows(self, split: str) -> Iterator[dict[str, str]]:
        held_out = numbers(split, self._held_out, 0)
        tasks = itertools.islice(self._env.taskset, held_out.start, held_out.stop if split == "test" else None)
        return ({"task_data": task.data.model_dump_json()} for task in tasks)

    async def start(self, chat: object) -> None:
        await self._serving.enter_async_context(self._env.serving())

    async def aclose(self) -> None:
        await self._serving.aclose()

    async def __call__(self, row: dict[str, Any], llm: LLM) -> dict[str, float | None] | float | None:
        from verifiers.v1.clients import ModelContext

        kind = self._env.taskset.task_type()
        task = kind(kind.data_type().model_validate_json(problem(row, "task_data")), self._env.config.taskset.task)
        self._llm.set(llm)
        # Not by `create_task`, or rounds would wait for each task that reads a harness's pipes.
        episode = await asyncio.Task(self._env.run_episode(task, ModelContext("policy", _client(llm))))
        if not episode.ok:
            error = episode.last_error or next(trace.last_error for trace in episode.traces if not trace.ok)
            raise RuntimeError(f"{error.type}: {error.message}")
        rewards = {}
        for name, traces in ((name, episode.by_agent.get(name, [])) for name in self._seats):
            for trace in traces:
                if trace.is_timeout:
                    raise TimeoutError(f"verifiers stopped {name}: {trace.stop_condition}")
                if str(trace.stop_condition).startswith("max_"):
                    llm.truncate("turns" if trace.stop_condition == "max_turns" else "length")
                for metric, value in trace.metrics.items():
                    llm.count(metric, value or 0)
            rewards[name] = fmean(trace.reward for trace in traces) if traces else None
        return rewards if len(rewards) != 1 else rewards[self._seats[0]]

    def _placed(self, name: str, agent: Any, harness: Any) -> Any:
        """An agent's config, on this machine unless the user names a runtime. verifiers' own default is a cloud."""
        from verifiers.v1.runtimes import SubprocessConfig
        from verifiers.v1.utils import loaders

        if "runtime" in self._given.get(name, {}):
            return agent
        if agent.harness is None and harness.id == "bash":  # nothing has asked for a shell
            harness = loaders.harness_config_type("null")(id="null")
        if loaders.harness_class(harness.id).EXECUTES_CODE:
            raise UserError(
                f"verifiers' harness {harness.id} runs the model's commands; say where, as with "
                f"+env.config.{name}.runtime.type=docker, or with subprocess for no isolation"
            )
        return agent.model_copy(update={"harness": harness, "runtime": SubprocessConfig()})

    async def _setup(self, agents: Any) -> None:
        """After the environment's own set-up of an episode's agents, gives each that the policy plays its endpoint."""
        await self._own_setup(agents)
        for name in self._seats:
            agent, llm = getattr(agents, name), self._llm.get()
            if not agent.trainable:
                raise ValueError(f"{name} is not to be trained, so give it a model: set env.config.{name}.client")
            agent.ctx = replace(agent.ctx, client=_client(llm.role(name) if len(self._seats) > 1 else llm))
            if "interception" not in self._given:  # the shared server would keep each episode's client for ever
                agent.interception = None


def _client(llm: LLM) -> Any:
    from verifiers.v1.configs.client import EvalClientConfig

    # The URL holds the key. Naming no variable keeps the user's key for Prime out of the requests.
    return EvalClientConfig(base_url=llm.base_url, api_key_var="")
