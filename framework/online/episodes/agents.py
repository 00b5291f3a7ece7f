"""Agents: finding the one that `env` names, the host on which it runs, and `llm`, through which it calls the policy."""

import asyncio
import copy
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from numbers import Integral
from typing import Any, Unpack

import numpy as np

from framework.config import registry
from framework.config.data import DataConfig
from framework.config.section import bind_options
from framework.config.training import EnvConfig
from framework.data.example import Ids
from framework.data.read.raw_row import BadRow
from framework.data.rows.fields import Fields
from framework.data.rows.messages import read_tools
from framework.data.rows.shapes import system_column, template_variables, tools_column
from framework.data.tokenize.grammar import Grammars
from framework.data.tokenize.pictures import with_parts
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import UserError
from framework.online.episodes.chat import CallOptions, ChatCall, ChatFormat, ChatSession, Reply, stop_strings
from framework.online.episodes.constraints import Choice, words_constraint
from framework.online.episodes.endpoint import LOOPBACK, Endpoint
from framework.online.episodes.episode import (
    AgentTask,
    Call,
    Caller,
    EpisodeOver,
    LiveEpisode,
    Messages,
    Prompt,
    pictures_shown,
)
from framework.online.event_loop import EventLoop
from framework.online.generation import Sample, Sampling, StopStrings
from framework.online.rewards.function import is_async
from framework.online.user_code import ThreadForEach, described, kill_agents_processes

Agent = Callable[[dict[str, Any], Any], Awaitable[Any]]
Tools = Sequence[Any] | None

_CLOSING_SECONDS = 10
_COUNTED_CONTEXTS = 16  # how far beyond the context a prompt's tokens are still counted


@dataclass(frozen=True)
class AgentSpec:
    """An agent's plugin, with its options checked: an async function, or a class whose instances are one."""

    setting: str  # for messages
    plugin: Any
    options: dict[str, Any]
    address: tuple[str, str | None] = (LOOPBACK, None)  # where the endpoint listens, and its name in URLs

    @classmethod
    def of(cls, env: EnvConfig) -> "AgentSpec | None":
        """The run's agent, or None for single turns."""
        if not env.episodes:
            return None
        key, name = ("env", env.name) if env.function is None else ("env.function", env.function)
        plugin = registry.load("agents", name, key)
        is_class = inspect.isclass(plugin)
        if not callable(plugin) or not is_async(plugin.__call__ if is_class else plugin):
            raise UserError(
                f"{key}={name} is not an async function; define it as `async def agent(row, llm)`, and run code that "
                "blocks with `await asyncio.to_thread(...)`"
            )
        try:
            inspect.signature(partial(plugin.__call__, None) if is_class else plugin).bind_partial("row", "llm")
        except TypeError:
            raise UserError(f"{key}={name} must take `row` and `llm` as its first two parameters") from None
        options = bind_options(plugin, env.options, "env", skip=0 if is_class else 2)
        return cls(f"{key}={name}", plugin, options, (env.endpoint_host, env.endpoint_name))


@dataclass
class Patience:
    """For how many seconds without a call a round waits for what is still at work. See `driver`."""

    episodes: float = math.inf  # for an episode with no call waiting
    tasks: float = math.inf  # for the other tasks of an episode that has one
    blocked_loop: float = 1.0  # for an agent that holds the event loop while a call of its own waits


class AgentHost:
    """What a rank's episodes share: the agent, the event loop of the user's code, the chat format and the endpoint."""

    def __init__(self, vocabulary: Vocabulary, data: DataConfig, note: Callable[[str], None]) -> None:
        self.vocabulary, self._data, self.note, self.warn_once = vocabulary, data, note, cache(note)
        self.lock, self.chat_lock = threading.RLock(), threading.RLock()  # for all episodes' state, and for `chat`
        self.loop = EventLoop(ThreadForEach().submit)
        self.tasks: dict[asyncio.Task[Any] | None, AgentTask] = {}
        self.endpoint, self.patience, self.grammars = Endpoint(self.warn_once), Patience(), Grammars(vocabulary)
        self._closing = asyncio.Event()
        self._lives: list[Future[None]] = []  # of the agents

    def start(self, spec: AgentSpec, seconds: float) -> Agent:
        """Builds an agent on the loop, and waits until it is ready. `seconds` is an episode's time limit."""
        self.patience.episodes = self.patience.tasks = min(max(seconds / 10, 10), seconds / 2, self.patience.episodes)
        if spec.address != (LOOPBACK, None):  # now, so that a wrong address stops the run and not just an episode
            self.endpoint.listen(*spec.address)
        ready: Future[Agent] = Future()
        self._lives.append(self.loop.submit(self._keep(spec, ready)))
        try:
            return ready.result(seconds)
        except TimeoutError:
            self._lives[-1].cancel()
            raise UserError(f"{spec.setting} was not set up within {seconds:g} s; raise env.timeout_seconds") from None

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.vocabulary, self._data)

    def adopt(self, task: asyncio.Task[Any], episode: LiveEpisode, parent: AgentTask | None = None) -> None:
        """Counts a task as the episode's until it ends. Called on the loop."""
        own = self.tasks[task] = AgentTask(episode, parent, parent.depth if parent else 0)
        episode.tasks.add(own)

        def forget(_: object) -> None:
            episode.tasks.remove(self.tasks.pop(task))
            if parent is not None:
                parent.depth = max(parent.depth, own.depth)

        task.add_done_callback(forget)

    def close(self) -> None:
        self.loop.call(self._closing.set)
        wait(self._lives, _CLOSING_SECONDS)
        self.endpoint.close()
        kill_agents_processes()
        self.loop.close()

    def _new_task(self, loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, Any], **options: Any) -> Any:
        """The loop's task factory. A task belongs to the episode of the one that starts it."""
        task = asyncio.Task(coroutine, loop=loop, **options)
        if parent := self.tasks.get(asyncio.current_task(loop)):
            self.adopt(task, parent.episode, parent)
        return task

    async def _keep(self, spec: AgentSpec, ready: Future[Agent]) -> None:
        """The agent's life, in one task, since a connection may have to be closed by the task that opened it."""
        agent: Any = None
        loop = asyncio.get_running_loop()
        loop.set_task_factory(self._new_task)  # type: ignore[arg-type]
        loop.set_default_executor(ThreadForEach())
        try:
            plugin, options = spec.plugin, spec.options
            agent = plugin(**options) if inspect.isclass(plugin) else partial(plugin, **options)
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


class LLM:
    """The policy, for one episode. Every token that it samples is trained, and nothing else is.

    Calls may run at once, and may extend, rewrite or restart the context:

        async def agent(row, llm):
            draft = await llm.chat(row["prompt"])
            await llm.chat([*row["prompt"], draft, {"role": "user", "content": "Check that."}])

    A call raises `EpisodeOver` if the episode is out of tokens or time, or if its prompt fills the context.
    """

    def __init__(
        self, episode: LiveEpisode, host: AgentHost, sampling: Sampling, queue: Callable[[Call], None]
    ) -> None:
        self._episode, self._host, self._sampling, self._queue = episode, host, sampling, queue
        self._caller, self._roles = Caller(), dict[str, LLM]()

    def role(self, name: str | int) -> "LLM":
        """The policy as one of the episode's players, with a key of its own. Each role has its own baseline."""
        return self._roles.setdefault(str(name), self._as(Caller(str(name))))

    def fork(self) -> "LLM":
        """The policy in the same role, with a key and a last call of its own: one for each concurrent harness."""
        return self._as(Caller(self._caller.role))

    def reward(self, value: float) -> None:
        """Gives the last call a reward, which adds to the episode's, or to its role's."""
        with self._host.lock:
            self._episode.reward_last_call(value, self._caller, self._task())

    async def generate(self, ids: Sequence[int] | Ids, **options: Unpack[CallOptions]) -> Sample:
        """A sample after these token ids. A `constraint` or a `response_format` holds for all of it."""
        if options.keys() & {"tool_choice", "parallel_tool_calls"}:
            raise UserError("an agent gave llm.generate a choice of tools, but it knows only tokens; use llm.chat")
        constraint = words_constraint(options.get("constraint"), options.get("response_format"))
        return await asyncio.wrap_future(self._call(self._checked(ids), options | {"constraint": constraint}).future)

    async def chat(self, messages: Messages, tools: Tools = None, **options: Unpack[CallOptions]) -> dict[str, Any]:
        """The assistant's next message, with its `tool_calls` parsed."""
        return (await self.respond(messages, tools, **options)).message

    async def respond(self, messages: Messages, tools: Tools = None, **options: Unpack[CallOptions]) -> Reply:
        """As `chat`, but gives the tokens too, and what was wrong with a malformed tool call."""
        if (choice := Choice.of(options.get("tool_choice"))).names is not None and not choice.required:
            tools = choice.allowed(read_tools(list(tools or ()))) or None  # the model is not shown the others
        with self._prompting():
            asked = self._asked(messages, tools, self._episode.limits.context)
            constraint, stops = self._host.chat.steering(asked.conversation, options)
        stop = stop_strings(options)
        call = self._call(asked.prompt, options | {"constraint": constraint, "stop": (*stop, *stops)})
        sample = await asyncio.wrap_future(call.future)
        with self._host.chat_lock:
            reply = self._session.reply(asked, sample, stop)
            self._episode.note_chat(call, [*asked.messages, copy.deepcopy(reply.message)], tools)
        return reply

    async def complete(self, prompt: str | Sequence[int], **options: Unpack[CallOptions]) -> Reply:
        """For the endpoint: the continuation of a text or of token ids, as the content of a reply."""
        text = prompt if isinstance(prompt, str) else None
        with self._prompting():
            ids = self._session.text_prompt(prompt, self._episode.limits.context) if isinstance(prompt, str) else prompt
        sample = await self.generate(ids, **options)
        with self._host.chat_lock:
            return self._session.text_reply(text, np.array(ids, np.int32), sample, stop_strings(options))

    def count_tokens(self, messages: Messages, tools: Tools = None) -> int:
        """The length of the prompt that `chat` would make. It is no call, and meets no limit."""
        with self._host.chat_lock:
            return len(self._asked(messages, tools, _COUNTED_CONTEXTS * self._episode.limits.context).prompt.ids)

    def picture(self, value: Any) -> dict[str, Any]:
        """A picture as a part of a message's content, from a PIL image, a file's bytes or a data URL.

        The part is a short reference, which holds in this episode. A picture that cannot be used raises ValueError.
        """
        if not self._host.chat.sees:
            raise UserError(
                "an agent or a tool gave a picture, but model.path does not see; choose a vision-language model, or "
                "give text"
            )
        try:
            return dict(with_parts({"content": self.mark(value)})["content"][0])
        except BadRow as fault:
            raise ValueError(str(fault)) from None

    def mark(self, picture: Any) -> str:
        """For the endpoint: the text that stands for a picture in a message. Raises BadRow."""
        with self._host.chat_lock:
            return self._session.reader.mark(picture)

    def conclude(self) -> None:
        """For the driver, once the agent has ended: keeps the bytes of pictures out of the transcript."""
        if self.transcript is not None and self._host.vocabulary.pictures is not None:
            with self._host.chat_lock:
                self._episode.transcript = tuple(map(self._session.reader.with_references, self.transcript))

    @property
    def base_url(self) -> str:
        """This episode's endpoint, as OpenAI's clients take it."""
        return self._address()[0]

    @property
    def anthropic_base_url(self) -> str:
        """The same, as Anthropic's clients take it."""
        return self.base_url.removesuffix("/v1")

    @property
    def api_key(self) -> str:
        """The key to `base_url`, which ends with the episode."""
        return self._address()[1]

    @property
    def seed(self) -> int:
        """A seed for the agent's own random choices, which is the same in any layout and after a resume."""
        return self._episode.seed

    @property
    def tokenizer(self) -> Any:
        """The run's tokenizer, for agents that call `generate`."""
        return self._host.vocabulary.tokenizer

    @property
    def sampling(self) -> Sampling:
        """How the run draws tokens, which a call cannot change."""
        return self._sampling

    @property
    def environment(self) -> Any:
        """What reward functions get for this episode in `environments`."""
        return self._episode.environment

    @environment.setter
    def environment(self, value: Any) -> None:
        self._episode.environment = value

    @property
    def transcript(self) -> tuple[Any, Messages] | None:
        """What rewards get in `prompts` and `completions`, if set. Otherwise the last chat call stands for it."""
        return self._episode.transcript

    @transcript.setter
    def transcript(self, value: tuple[Any, Messages]) -> None:
        prompt, later = value
        self._episode.transcript = prompt, later

    def count(self, name: str, n: int = 1) -> None:
        """Adds to a counter, whose mean over episodes is logged as `episodes/<name>`."""
        with self._host.lock:
            self._episode.counts[str(name)] += n

    def truncate(self, limit: str) -> None:
        """Marks the episode as ended by a limit of the agent's own, such as "turns"."""
        with self._host.lock:
            self._episode.limit = self._episode.limit or str(limit)

    @property
    def limit(self) -> str | None:
        """The limit that the episode has met, such as "tokens", or None."""
        return self._episode.limit

    def on_scored(self, callback: Callable[[], object]) -> None:
        """Has `callback` called, on any thread, once the reward functions are done with this episode."""
        self._episode.on_scored.append(callback)

    @cached_property
    def _session(self) -> ChatSession:
        return self._host.chat.session(self._episode.album)

    @cached_property
    def _template_variables(self) -> dict[str, Any]:
        return template_variables(Fields.of(self._episode.example.columns))

    def _as(self, caller: Caller) -> "LLM":
        other = LLM(self._episode, self._host, self._sampling, self._queue)
        other._caller, other._roles = caller, self._roles
        return other

    def _task(self) -> AgentTask | None:
        """The running task, if it is one of the episode's. A request to the endpoint runs in none of those."""
        with suppress(RuntimeError):  # a thread runs no loop
            if (task := self._host.tasks.get(asyncio.current_task())) in self._episode.tasks:
                return task
        return None

    def _address(self) -> tuple[str, str]:
        with self._host.lock:
            if self._caller not in (addresses := self._episode.addresses):
                addresses[self._caller] = self._host.endpoint.open(self)
            return addresses[self._caller]

    @contextmanager
    def _prompting(self) -> Iterator[None]:
        """Holds the chat format while a prompt is made, and notes one that is too long as the episode's limit."""
        try:
            with self._host.chat_lock:
                yield
        except EpisodeOver:
            with self._host.lock:
                raise self._episode.refusal("context") from None

    def _asked(self, messages: Messages, tools: Tools, limit: int) -> ChatCall:
        if tools and (fault := self._host.chat.tool_fault):
            self._episode.fault = UserError(fault)  # since a harness may well swallow the exception
            raise self._episode.fault
        return self._session.call(messages, tools, self._template_variables, limit)

    def _call(self, prompt: Prompt, options: CallOptions) -> Call:
        """Queues a call. By now its `constraint` is that of the whole sample."""
        if unknown := sorted(options.keys() - CallOptions.__optional_keys__):
            known = ", ".join(CallOptions.__annotations__)
            raise UserError(f"an agent gave a call the option `{unknown[0]}`; a call takes only {known}")
        sampling, limit, strings = self.sampling, options.get("max_new_tokens"), stop_strings(options)
        if grammar := self._host.grammars.of(options.get("constraint") or sampling.constraint, sampling.stop_ids):
            prompt = replace(prompt, grammar=grammar)
        if limit is not None and not (isinstance(limit, Integral) and limit > 0):
            raise UserError(f"an agent asked for max_new_tokens={limit!r}; give a positive whole number, or None")
        strings += sampling.stop.strings if sampling.stop else ()
        ends = StopStrings(strings, self.tokenizer.decode) if strings else None
        limit = min(limit or sampling.max_new_tokens, sampling.max_new_tokens)
        with self._host.lock:
            call = self._episode.call(prompt, limit, ends, self._task(), self._caller)
            self._queue(call)
        return call

    def _checked(self, ids: Sequence[int] | Ids) -> Prompt:
        """The prompt of these ids, whose placeholders stand for the row's pictures."""
        row = self._episode.row_prompt
        if ids is row.ids:
            return row
        vocabulary, array = self._host.vocabulary, np.asarray(ids)
        size = max(vocabulary.embeddings, len(vocabulary.tokenizer))
        if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= size:
            raise UserError(
                f"an agent called llm.generate({repr(ids)[:60]}); give a list of one or more token ids from 0 to "
                f"{size - 1}, or use llm.chat for messages"
            )
        known, processor = self._episode.album.pictures, vocabulary.pictures
        if not known or processor is None or not (placeholders := (array == processor.placeholder_id).sum()):
            return Prompt(array.astype(np.int32))
        shown = pictures_shown(self._episode.example)
        if len(known) > len(row.pictures) or placeholders != sum(picture.tokens for picture in shown):
            raise UserError(
                "an agent called llm.generate with placeholders that may not be those of its row's pictures; keep all "
                'of those in row["prompt_ids"] or none, and show any other picture through llm.chat'
            )
        return Prompt(array.astype(np.int32), processor.inputs(array, shown), row.pictures)


def prompt_messages(row: Mapping[str, Any]) -> Messages:
    """A row's prompt as a conversation. Text becomes the user's message, after the row's system prompt."""
    if not isinstance(prompt := row["prompt"], str):
        return copy.deepcopy(list(prompt))
    system = system_column(Fields.of(row))
    return [*[{"role": "system", "content": system}] * bool(system), {"role": "user", "content": prompt}]


def row_tools(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The schemas in a row's `tools` or `functions` column, in OpenAI's form."""
    return tools_column(Fields.of(row)) or []
