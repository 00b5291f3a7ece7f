"""`llm`, the second argument of an agent: the policy, as one episode sees it."""

import asyncio
import copy
import re
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from framework.data.example import Ids
from framework.data.read.raw_row import RawRow
from framework.data.rows.fields import Fields
from framework.data.rows.shapes import template_variables
from framework.errors import UserError
from framework.online.episodes.chat import ChatSession, PromptTooLong, Reply
from framework.online.episodes.episode import Call, LiveEpisode, Messages
from framework.online.generation import Sample, Sampling, StopStrings
from framework.system.redaction import masked

if TYPE_CHECKING:
    from framework.online.episodes.driver import Driver

Tools = Sequence[Any] | None
Stop = str | Sequence[str]


class LLM:
    """The policy, for one episode. Every token that it samples is trained, and nothing else is.

    Calls may run at once, and may extend, rewrite or restart the context:

        async def agent(row, llm):
            draft = await llm.chat(row["prompt"])
            await llm.chat([*row["prompt"], draft, {"role": "user", "content": "Check that."}])

    A call raises `EpisodeOver` if the episode is out of tokens or time, or if its prompt fills the context.
    """

    def __init__(self, episode: LiveEpisode, driver: "Driver") -> None:
        self._episode, self._driver, self._host = episode, driver, driver.host

    async def generate(self, ids: Sequence[int] | Ids, *, max_new_tokens: int | None = None, stop: Stop = ()) -> Sample:
        """A sample after these token ids. `max_new_tokens` and `stop` add to those of `generation`."""
        call = self._call(self._checked(ids), max_new_tokens, stop, asyncio.current_task())
        return await asyncio.wrap_future(call.future)

    async def chat(
        self, messages: Messages, tools: Tools = None, *, max_new_tokens: int | None = None, stop: Stop = ()
    ) -> dict[str, Any]:
        """The assistant's next message, with its `tool_calls` parsed."""
        return (await self.respond(messages, tools, max_new_tokens=max_new_tokens, stop=stop)).message

    async def respond(
        self, messages: Messages, tools: Tools = None, *, max_new_tokens: int | None = None, stop: Stop = ()
    ) -> Reply:
        """As `chat`, but gives the tokens too, and what was wrong with a malformed tool call."""
        call, parse = self._chat_call(messages, tools, max_new_tokens, stop, asyncio.current_task())
        return parse(await asyncio.wrap_future(call.future))

    def submit_chat(
        self, messages: Messages, tools: Tools = None, *, max_new_tokens: int | None = None, stop: Stop = ()
    ) -> Future[Reply]:
        """As `respond`, for code that runs in a thread."""
        reply: Future[Reply] = Future()
        try:
            call, parse = self._chat_call(messages, tools, max_new_tokens, stop, None)
        except Exception as error:
            reply.set_exception(error)
            return reply

        def pass_on(answer: Future[Sample]) -> None:
            with suppress(InvalidStateError):  # the caller has cancelled it
                try:
                    reply.set_result(parse(answer.result()))
                except Exception as error:
                    reply.set_exception(error)

        reply.add_done_callback(lambda _: call.future.cancel())
        call.future.add_done_callback(pass_on)
        return reply

    @property
    def base_url(self) -> str:
        """This episode's OpenAI-compatible endpoint, on loopback."""
        return self._host.address_of(self)[0]

    @property
    def api_key(self) -> str:
        """The key to `base_url`, which ends with the episode."""
        return self._host.address_of(self)[1]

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
        return self._driver.sampling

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
        with self._driver.lock:
            self._episode.counts[str(name)] += n

    def truncate(self, limit: str) -> None:
        """Marks the episode as ended by a limit of the agent's own, such as "turns"."""
        with self._driver.lock:
            self._episode.limit = self._episode.limit or str(limit)

    def on_scored(self, callback: Callable[[], object]) -> None:
        """Has `callback` called, on any thread, once the reward functions are done with this episode."""
        self._episode.on_scored.append(callback)

    @cached_property
    def _session(self) -> ChatSession:
        return self._host.chat.session()

    @cached_property
    def _template_variables(self) -> dict[str, Any]:
        row = RawRow("", "json", dict(self._episode.example.columns), 0, 0)
        return template_variables(Fields(row, {}))

    def _chat_call(
        self, messages: Messages, tools: Tools, limit: int | None, stop: Stop, task: asyncio.Task[Any] | None
    ) -> tuple[Call, Callable[[Sample], Reply]]:
        """Makes the call for some messages, and gives it with the function that parses its sample."""
        episode = self._episode
        if (safe := masked(messages)) != messages:  # a session knows its replies best as the very same objects
            messages = [given if given == own else own for given, own in zip(messages, safe, strict=True)]
        try:
            with self._host.chat_lock:
                if tools:
                    self._require_tools()
                prompt = self._session.prompt(messages, tools, self._template_variables, episode.limits.context)
        except PromptTooLong:
            with self._driver.lock:
                raise episode.refusal("context") from None
        # The agent may change its messages while the call waits, or after it.
        messages = copy.deepcopy(list(messages))
        call = self._call(prompt, limit, stop, task)

        def parse(sample: Sample) -> Reply:
            with self._host.chat_lock:
                reply = self._session.reply(messages, tools, prompt, sample)
                if episode.last_chat is None or episode.last_chat[0] < call.order:
                    episode.last_chat = call.order, [*messages, copy.deepcopy(reply.message)], tools
            return reply

        return call, parse

    def _require_tools(self) -> None:
        try:
            self._host.chat.require_tools()
        except UserError as error:  # a harness may well swallow it
            self._driver.fault = error
            raise

    def _call(self, prompt: Ids, limit: int | None, stop: Stop, task: asyncio.Task[Any] | None) -> Call:
        sampling, strings = self.sampling, (stop,) if isinstance(stop, str) else tuple(stop or ())
        if limit is not None and not (isinstance(limit, Integral) and limit > 0):
            raise UserError(f"an agent asked for max_new_tokens={limit!r}; give a positive whole number, or None")
        if not all(isinstance(string, str) and string for string in strings):
            raise UserError(f"an agent gave stop={stop!r}; give strings that are not empty")
        strings += sampling.stop.strings if sampling.stop else ()
        ends = StopStrings(strings, self.tokenizer.decode) if strings else None
        limit = min(limit or sampling.max_new_tokens, sampling.max_new_tokens)
        return self._driver.ask(self._episode, prompt, limit, ends, task)

    def _checked(self, ids: Sequence[int] | Ids) -> Ids:
        if ids is self._episode.example.prompt:
            return self._episode.example.prompt
        vocabulary, array = self._host.vocabulary, np.asarray(ids)
        size = max(vocabulary.embeddings, len(vocabulary.tokenizer))
        if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= size:
            raise UserError(
                f"an agent called llm.generate({repr(ids)[:60]}); give a list of one or more token ids from 0 to "
                f"{size - 1}, or use llm.chat for messages"
            )
        return array.astype(np.int32)


HOST = "127.0.0.1"
KEY_PREFIX = "sk-longrein-"
_ADDRESS = re.compile(rf"(?:(?:http://{re.escape(HOST)}:\d+)?/)?{KEY_PREFIX}[0-9a-f]+")


def new_key() -> str:
    return KEY_PREFIX + secrets.token_hex(16)


def base_url(port: int, key: str) -> str:
    return f"http://{HOST}:{port}/{key}/v1"


def without_address(text: str) -> str:
    """`text` without any episode's URL or key, which an HTTP client's exception may quote."""
    return _ADDRESS.sub("<endpoint>", text)
