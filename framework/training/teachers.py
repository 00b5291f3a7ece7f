"""The teachers that a loss imitates, and the prompts of their own that they may read.

A teacher's prompt takes the place of all that the policy read before its first answer:

    policy    What is 2 + 3?                      | It is 5.
    teacher   What is 2 + 3? The answer is 5.     | It is 5.

It is made once for each sample, and travels with it as `Continuation.teacher_prompt`.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from framework.config import Config, registry
from framework.data.example import Continuation, Example, token_keys
from framework.data.read.raw_row import BadRow
from framework.data.rows.fields import Fields
from framework.data.rows.messages import read_messages
from framework.data.rows.pictures import filled, mark_of, marks_in
from framework.data.rows.shapes import TEMPLATE_COLUMNS, chat_row
from framework.data.tokenize.pictures import Album
from framework.data.tokenize.template import Template
from framework.data.tokenize.text import TextEncoder
from framework.data.tokenize.turns import Turns
from framework.data.tokenize.vocabulary import control_ids
from framework.data.trie import common_length
from framework.errors import UserError, first_line
from framework.model.routers import ROUTING
from framework.model.runner import ModelRunner
from framework.online.episodes.episode import joined_inputs, pictures_shown
from framework.online.rewards.function import RowId
from framework.online.rollouts import Rollout, RolloutGroup
from framework.parallel.mesh import RankGroup, on_all
from framework.training.job import TrainerSpec
from framework.training.objective import Objective

COLUMN = "teacher_prompt"
_ARGUMENTS = ("row", "sample", "others")


@dataclass(frozen=True)
class Teachers:
    """The models that a loss imitates, by name. With several, a column of each row names its own."""

    models: Mapping[str | None, ModelRunner]
    column: str
    prompts: "TeacherPrompts"

    def of(self, example: Example) -> ModelRunner:
        return self.models[None if None in self.models else example.columns[self.column]]


def as_teacher_reads(example: Example, continuation: Continuation) -> Example:
    """One sequence of an example with the same targets, after the teacher's own prompt if it has one."""
    start = _answer_start(continuation)
    prompt = continuation.teacher_prompt or _context(example, continuation)
    ids, trained = continuation.ids[start:], continuation.trained[start:]
    answer = Continuation(ids, trained, inputs=_unrouted(continuation.cut(start).inputs))
    pictures = {**example.pictures, **prompt.pictures}
    return Example(example.row, prompt.prompt, (answer,), inputs=prompt.inputs, pictures=pictures)


@dataclass(frozen=True)
class Attempt:
    """A sample, as the function of `teacher.prompt` gets it."""

    text: str  # of an episode, its last answer
    reward: float | None = None
    rewards: Mapping[str, float | None] = field(default_factory=dict)  # each function's own score
    feedback: Mapping[str, Any] = field(default_factory=dict)  # what those have passed to `log_extra`
    messages: Sequence[Any] = ()  # an episode's transcript


class _Entry(NamedTuple):
    """A sample's sequences, and what its teacher's prompt is made from."""

    example: Example
    branches: Sequence[Continuation]
    row: Mapping[str, Any]
    attempt: Attempt


class TeacherPrompts:
    """Makes each sample's teacher's prompt, by `teacher.prompt` or from its row's column."""

    def __init__(self, spec: TrainerSpec, world: RankGroup, note: Callable[[str], None]) -> None:
        self._config, self._vocabulary, self._world, self._note = spec.config, spec.vocabulary, world, note
        data, tokenizer = spec.config.data, spec.vocabulary.tokenizer
        self._function, self._text, self._warned = prompt_function(spec.config), TextEncoder(spec.vocabulary), False
        template = Template(tokenizer, data.chat_template_kwargs, data.date, spec.vocabulary.pictures)
        self._turns, self._control = Turns(spec.vocabulary, template), control_ids(tokenizer, spec.vocabulary.stop_ids)
        sources = [*spec.teacher_sources().values(), *[spec.source] * bool(spec.config.teacher.from_policy)]
        self._limit = spec.length_limit(*sources) or np.inf

    def added(
        self, examples: Sequence[Example], objective: Objective, groups: Sequence[RolloutGroup] | None = None
    ) -> Sequence[Example]:
        """The examples with their teachers' prompts. A sample that is left out has no trained token. Collective.

        `groups` are those that the examples were built from. Without them, rows with the same prompt are a group.
        """
        for example in examples:
            require_lesson(self._config, example)
        if not any(self._lacks_prompt(example, entry) for example in examples for entry in example.entries):
            return examples
        if objective.prompt or (objective.groups and groups is None):
            what = "the prompt's tokens" if objective.prompt else "groups that a script has made"
            raise UserError(f"a teacher with a prompt of its own cannot score {what}; use a loss on single answers")
        entries, members = self._entries(examples, groups)

        def own_share() -> dict[int, list[Example] | None]:
            mine = members[self._world.index :: self._world.size]
            return {place: made for group in mine for place, made in self._of_group(entries, group)}

        made = {place: own for share in on_all(self._world, own_share) for place, own in share.items()}
        done = (self._with(e, made[n], objective) if n in made else e.branches for n, e in enumerate(entries))
        return [replace(e, continuations=tuple(c for _ in e.entries for c in next(done))) for e in examples]

    def are_for(self, examples: Sequence[Example]) -> bool:
        """Whether a teacher's prompt is asked for on any of these examples."""
        return any(self._function or example.columns.get(COLUMN) for example in examples)

    def _lacks_prompt(self, example: Example, branches: Sequence[Continuation]) -> bool:
        return self.are_for([example]) and any(c.trained.any() and c.teacher_prompt is None for c in branches)

    def _entries(
        self, examples: Sequence[Example], groups: Sequence[RolloutGroup] | None
    ) -> tuple[list[_Entry], list[list[int]]]:
        """Each sample, and the places of each group's."""
        found = [(example, entry) for example in examples for entry in example.entries]
        keys: list[Any]
        if groups is None:
            keys = [(e.keyed().prompt.tobytes(), repr(e.columns.get("group"))) for e, _ in found]
            entries = [_Entry(e, entry, e.columns, self._attempt(e, entry)) for e, entry in found]
        else:
            keys = [number for number, group in enumerate(groups) for _ in group.trainable]
            rollouts = (rollout for group in groups for rollout in group.trainable)
            entries = [_of_rollout(e, entry, rollout) for (e, entry), rollout in zip(found, rollouts, strict=True)]
        members: dict[Any, list[int]] = {}
        for place, key in enumerate(keys):
            members.setdefault(key, []).append(place)
        return entries, list(members.values())

    def _attempt(self, example: Example, branches: Sequence[Continuation]) -> Attempt:
        ids = [token for c in branches for token in c.ids[c.trained].tolist() if token not in self._control]
        return Attempt(self._vocabulary.tokenizer.decode(ids), example.columns.get("reward"))

    def _of_group(self, entries: Sequence[_Entry], group: Sequence[int]) -> Iterator[tuple[int, list[Example] | None]]:
        """For each sample that lacks them, the prompts of its sequences; or None, if it is to be left out."""
        tokenized: dict[str, Example] = {}
        for place in (place for place in group if self._lacks_prompt(*entries[place][:2])):
            example, branches, row, attempt = entries[place]
            others = [entries[other].attempt for other in group if other != place]
            contexts = [_context(example, c) for c in branches if c.trained.any()]
            try:
                said = self._function(row=dict(row), sample=attempt, others=others) if self._function else row[COLUMN]
                if said is not None and (key := repr((said, row.get("tools")))) not in tokenized:
                    ours = replace(contexts[0], pictures=example.pictures, prompt_form=example.prompt_form)
                    tokenized[key] = self._tokenized(said, row, ours)
                yield place, None if said is None else _in_each(tokenized[key], contexts)
            except Exception as error:  # it is the user's code, or the user's text
                cause = error if isinstance(error, BadRow | UserError) else first_line(error)
                name = f"teacher.prompt={self._config.teacher.prompt}" if self._function else f"the column {COLUMN}"
                raise UserError(f"{name} failed on {RowId(example.row, example.source_name)}: {cause}") from error

    def _tokenized(self, said: Any, row: Mapping[str, Any], ours: Example) -> Example:
        """A teacher's prompt, read as the policy's own was, which is `ours`."""
        if not isinstance(said, str | list) or not said:
            raise BadRow(f"the teacher's prompt is {said!r:.60}; give text, messages, or None to leave the sample out")
        is_chat = ours.prompt_form != "plain" or isinstance(row.get("prompt"), list)  # as an agent's may be
        if isinstance(said, str) and not (is_chat and self._vocabulary.tokenizer.chat_template):
            return Example(ours.row, np.array(self._text.opening(said), np.int32))
        shown, album = pictures_shown(ours), Album(self._vocabulary.pictures, known=ours.pictures)
        given = [{"role": "user", "content": said}] if isinstance(said, str) else said
        messages, marks = read_messages(given, "the teacher's prompt", set(), album.mark), list(map(mark_of, shown))
        if self._function and isinstance(said, str):  # `<image>` may be a sample's there, and so it stays text
            messages[0]["content"] = "".join(marks) + messages[0]["content"]
        # A column's `<image>` and bare parts stand for the row's pictures, as in its prompt. A function names its own.
        (messages,) = filled(messages, [], "image", [] if self._function or any(marks_in(messages)) else marks)
        fields = Fields.of({name: row[name] for name in TEMPLATE_COLUMNS if name in row})
        chat = chat_row("teacher", messages, [], fields, self._config.data.system_prompt)
        ids = np.array(self._text.single_bos(self._text.ids(self._turns.prompt(chat, set()))), np.int32)
        new = {key: picture for key, picture in album.pictures.items() if key not in ours.pictures}
        return Example(ours.row, ids, inputs=album.inputs(ids, chat.prompt), pictures=new)

    def _with(self, entry: _Entry, prompts: list[Example] | None, objective: Objective) -> list[Continuation]:
        """A sample's sequences with these prompts, or else with no trained token."""
        given = dict(zip((c for c in entry.branches if c.trained.any()), prompts or (), strict=False))
        longest = max((len(own.prompt) + len(c.ids) - _answer_start(c) for c, own in given.items()), default=0)
        if prompts and longest <= self._limit:
            return [replace(c, teacher_prompt=given.get(c)) for c in entry.branches]
        row, limit = RowId(entry.example.row, entry.example.source_name), self._limit
        found = f"with its teacher's prompt, a sample of {row} has {longest:,} tokens, over the limit of {limit:,}"
        if prompts and (objective.paired or self._config.data.overlong == "error"):
            raise UserError(f"{found}; shorten that prompt, or raise data.max_length")
        if objective.paired:
            raise UserError(f"teacher.prompt gave None for a side of {row}, which a pair cannot lack; give a prompt")
        if prompts and not self._warned:
            self._note(f"warning: {found}. Such samples are left out, as teacher/frac_prompted shows")
            self._warned = True
        return [c.untrained() for c in entry.branches]


def prompt_function(config: Config) -> Callable[..., Any] | None:
    """The function of `teacher.prompt`, which is given those of its arguments that it names."""
    if (name := config.teacher.prompt) is None:
        return None
    function = registry.load("teacher_prompts", name, "teacher.prompt")
    parameters = inspect.signature(function).parameters.values() if callable(function) else None
    required = {p.name for p in parameters or () if p.default is p.empty and p.kind is not p.VAR_KEYWORD}
    if parameters is None or required - set(_ARGUMENTS):
        raise UserError(f"teacher.prompt={name} must be a function that takes any of {', '.join(_ARGUMENTS)}, by name")
    taken = [own for own in _ARGUMENTS if any(p.name == own or p.kind is p.VAR_KEYWORD for p in parameters)]
    return lambda **given: function(**{own: given[own] for own in taken})


def require_lesson(config: Config, example: Example) -> None:
    """Raises UserError if the example's teacher would give just what the policy does."""
    teacher = config.teacher
    name = None if isinstance(teacher.path, str) else example.columns.get(teacher.column)
    prompted = teacher.prompt or example.columns.get(COLUMN) or any(c.teacher_prompt for c in example.continuations)
    if name in teacher.from_policy and not (teacher.lags or prompted):
        raise UserError(
            f"teacher.path=policy has nothing to teach on {RowId(example.row, example.source_name)}, as it has the "
            f"policy's weights and prompt; set teacher.prompt=file.py:name, or give each row a column {COLUMN}"
        )


def _of_rollout(example: Example, branches: Sequence[Continuation], rollout: Rollout) -> _Entry:
    episode, score, row = rollout.episode, rollout.score, dict(example.columns)
    if episode.messages and episode.prompt_messages:  # an agent may have opened otherwise than its row
        row |= {"prompt": episode.messages[: episode.prompt_messages], "tools": episode.tools}
    attempt = Attempt(rollout.text, score.reward, score.parts, score.extras, episode.messages or ())
    return _Entry(example, branches, row, attempt)


def _answer_start(continuation: Continuation) -> int:
    """Where the first answer begins. It may do so with tokens that a grammar forced, which are not trained."""
    spans = (own.span(len(continuation.ids)).start for own in continuation.constrained)
    return min([*np.flatnonzero(continuation.trained)[:1].tolist(), *spans], default=0)


def _context(example: Example, continuation: Continuation) -> Example:
    """All that the policy read before a sequence's first answer, as a prompt."""
    before = continuation.cut(0, _answer_start(continuation))
    inputs = joined_inputs(
        (_unrouted(example.inputs), len(example.prompt)), (_unrouted(before.inputs), len(before.ids))
    )
    return Example(example.row, np.concatenate([example.prompt, before.ids]), inputs=inputs)


def _unrouted(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A teacher chooses its own experts, and the policy's would keep it from sharing prefixes."""
    return {name: values for name, values in inputs.items() if name != ROUTING}


def _in_each(theirs: Example, contexts: Sequence[Example]) -> list[Example]:
    """The teacher's prompt for each sequence of a sample, where the policy's are `contexts`.

    The first is replaced whole. A later one holds earlier turns too, and the template may have rewritten the first's
    end in it. So there only the start is replaced, up to the last token in which the two prompts differ.
    """
    keys, (first, *later) = token_keys(theirs.prompt, theirs.inputs), [own.keyed().prompt for own in contexts]
    same = common_length(keys[::-1], first[::-1])
    end, start, found = len(keys) - same, len(first) - same, [theirs]
    for context, own in zip(contexts[1:], later, strict=True):
        if common_length(own, first) < start:
            raise UserError(
                "a later call of the episode does not begin as its first did, so the teacher's prompt has no place in "
                "it; give each such part its own `llm.role`, or return None for the sample"
            )
        ours = {name: values[start:] for name, values in context.inputs.items()}
        inputs = joined_inputs(({name: x[:end] for name, x in theirs.inputs.items()}, end), (ours, len(own) - start))
        found.append(
            replace(theirs, prompt=np.concatenate([theirs.prompt[:end], context.prompt[start:]]), inputs=inputs)
        )
    return found
