"""Where a rank's agents run: one event loop in a thread of its own, since a client is tied to its first loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from framework.config.data import DataConfig
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import UserError
from framework.online.episodes.agents import Agent, AgentSpec
from framework.online.episodes.chat import ChatFormat
from framework.online.episodes.task_tree import TaskTree
from framework.online.episodes.threads import ThreadForEach, kill_agents_processes
from framework.online.failures import described

if TYPE_CHECKING:
    from framework.online.episodes.endpoint import Endpoint
    from framework.online.episodes.llm import LLM

_CLOSING_SECONDS = 10


class AgentHost:
    """What a rank's episodes share: the agent, its event loop, the chat format and the endpoint."""

    def __init__(self, vocabulary: Vocabulary, data: DataConfig, note: Callable[[str], None]) -> None:
        self.vocabulary, self._data, self.note = vocabulary, data, note
        self.agent: Agent | None = None  # None for single turns
        self.blocks = False  # whether the agent has been seen to wait for the endpoint without yielding
        self.chat_lock = threading.RLock()
        self.tasks = TaskTree()
        self.loop = asyncio.new_event_loop()
        self.loop.set_task_factory(self.tasks)  # type: ignore[arg-type]
        self.loop.set_default_executor(threads := ThreadForEach())
        self._said: set[str] = set()
        self._endpoint: Endpoint | None = None
        self._addresses: dict[LLM, tuple[str, str]] = {}
        self._address_lock = threading.Lock()
        self._closing = asyncio.Event()
        self._agent_life: Future[None] | None = None
        self._stopped = False
        threads.submit(self._run_loop)

    def start(self, spec: AgentSpec, seconds: float) -> None:
        """Builds the agent on the loop, and waits until it is ready."""
        ready: Future[Agent] = Future()
        self._agent_life = asyncio.run_coroutine_threadsafe(self._keep(spec, ready), self.loop)
        try:
            self.agent = ready.result(seconds)
        except TimeoutError:
            self._agent_life.cancel()
            raise UserError(f"{spec.setting} was not set up within {seconds:g} s; raise env.timeout_seconds") from None

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.vocabulary, self._data)

    def warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.note(text)

    def address_of(self, llm: "LLM") -> tuple[str, str]:
        """An episode's URL and key. The server starts when the first is asked for."""
        from framework.online.episodes.endpoint import Endpoint

        with self._address_lock:
            self._endpoint = self._endpoint or Endpoint(self.warn_once)
            if llm not in self._addresses:
                self._addresses[llm] = self._endpoint.open(llm)
            return self._addresses[llm]

    def revoke(self, llm: "LLM") -> None:
        with self._address_lock:
            if self._endpoint is not None and llm in self._addresses:
                self._endpoint.revoke(self._addresses.pop(llm)[1])

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self._closing.set)
        if self._agent_life is not None:
            wait([self._agent_life], _CLOSING_SECONDS)
        if self._endpoint is not None:
            self._endpoint.close()
        kill_agents_processes()
        self.loop.call_soon_threadsafe(self._stop)

    async def _keep(self, spec: AgentSpec, ready: Future[Agent]) -> None:
        """The agent's life, in one task, since a connection may have to be closed by the task that opened it."""
        agent = None
        try:
            agent = spec.build()
            if hasattr(agent, "start"):
                await agent.start(self.chat)
            ready.set_result(agent)
            await self._closing.wait()
        except UserError as error:
            ready.set_exception(error)
        except Exception as error:
            ready.set_exception(UserError(f"{spec.setting} could not be set up: {described(error)}"))
        finally:
            if agent is not None and hasattr(agent, "aclose"):
                await agent.aclose()

    def _stop(self) -> None:
        self._stopped = True
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.loop.call_soon(self.loop.stop)

    def _run_loop(self) -> None:
        while not self._stopped:
            with suppress(SystemExit):  # asyncio lets one out of any task, and the task's awaiter gets it too
                self.loop.run_forever()
        self.loop.close()
