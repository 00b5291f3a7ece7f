"""Recognises a row's shape from its columns, and gives every shape one form: a prompt and its sides.

`Shapes.read` chooses among the shapes. The functions after it read one kind of column each: the prompt, what stands
beside it (system prompt, tools, history, pictures), and token ids.
"""

import contextlib
import itertools
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from framework.data.example import RowKind
from framework.data.read.raw_row import BadRow, Dropped, quoted
from framework.data.rows.fields import Fields, as_flag, as_structure, as_text
from framework.data.rows.messages import (
    Message,
    common_start,
    cut_off_by,
    holds_replies,
    is_trained,
    read_messages,
    read_tools,
    with_results_in_order,
)
from framework.data.rows.pictures import column_marks, filled, has_marks, picture_columns, without_pictures
from framework.data.rows.requests import objects

# Shapes, and a reason for dropping a row, that other modules know by name.
IMPLICIT = "preference with an implicit prompt"
INPUT_ALONE = "question/answer in input"
NO_PROMPT = "no prompt, which the agent writes"
_EPISODE = "an episode's sequences"
UNDESIRABLE = "labelled undesirable"

# The names of columns.
QUESTIONS = ("question", "problem", "query")
_OTHER_NAMES = {
    "chosen": ("preferred_output", "chosen_messages"),
    "rejected": ("non_preferred_output", "rejected_messages", "rejected_response"),
    "system": ("system_prompt",),
}
_ANSWERS = ("output", "response", "answer", "solution", "target")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_ASKING = ("prompt", "instruction", "input", "chosen", "prompt_ids", "input_ids", *QUESTIONS, *_CONVERSATIONS)
_LABELS = ("label", "kto_tag")
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_STANDARD = ("text", "prompt", "completion", "chosen", "rejected", "instruction", "input", "system", "tools")
TOOL_COLUMNS = ("tools", "functions", "toolconfig")
TEMPLATE_COLUMNS = ("system", *TOOL_COLUMNS, "chat_template_kwargs", "enable_thinking")
TOKENIZED_COLUMNS = ("prompt_ids", "completion_ids", "chosen_ids", "rejected_ids", "input_ids", "labels", *_MASKS)
KNOWN_COLUMNS = frozenset((*_STANDARD, *QUESTIONS, *_ANSWERS, *_CONVERSATIONS, *_LABELS, *TOKENIZED_COLUMNS))

_IGNORED = -100  # in `labels`

Text = str | list[Message]


@dataclass(frozen=True)
class Row:
    """A row of any shape as a prompt and its sides: one answer, a pair's two, or none."""

    shape: str
    form: Literal["plain", "chat", "ids"]
    prompt: Any  # text, messages or ids, by form; a row of bare text has ""
    sides: tuple[Any, ...] = ()  # text, messages or Tokens
    labels: tuple[bool, ...] = ()  # one for each side, in labelled rows
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    begun: bool = False  # whether a last message of the assistant's in the prompt is the start of the answer
    written: str | None = None  # the prompt as the file has it, where we chose the chat template and the user did not
    pictures: str = ""  # of a row of ids, the marks of its pictures; those of messages are in their text


class Tokens(NamedTuple):
    """Token ids, and whether each is trained."""

    ids: list[int]
    trained: list[bool]


@dataclass(frozen=True)
class Shapes:
    """The reader that turns a row's columns into the `Row` that an objective needs."""

    kind: RowKind
    chat: Literal["auto", "by_shape"] | bool
    system_prompt: str | None
    has_template: bool
    questions: bool = False  # whether this source's plain prompts are questions, which their answers do not continue
    agent: bool = False  # whether an agent plays the rows, which may write their prompts itself

    def read(self, fields: Fields) -> Row:
        """The row as the objective needs it. Raises BadRow, or Dropped if it has nothing to train."""
        _respell(fields)
        if self.agent and not any(map(fields.filled, _ASKING)):
            return Row(NO_PROMPT, "ids", [])  # all of its columns are the agent's, even one that is called `image`
        marks = {kind: column_marks(fields, kind, role) for kind, role in picture_columns(fields).items()}
        shapes = replace(self, chat=True) if marks and self.chat else self
        row = _with_pictures(shapes._unlabelled(fields), fields, marks)
        return self._checked(self._labelled(row, fields), fields)

    def _unlabelled(self, fields: Fields) -> Row:
        self._prefer_renamed(fields)
        if self.kind in ("completions", "labelled") and fields.has("sequences") and fields.has("ending"):
            return Row(_EPISODE, "ids", *_read_sequences(fields, self.kind))
        if tokenized := _read_pretokenized(fields, self.kind):
            return Row("already tokenized", "ids", *tokenized)
        if self.kind == "prompts":
            return self._prompt_alone(fields)
        paired = self.kind == "pairs" or (self.kind == "labelled" and not any(map(fields.has, _LABELS)))
        if paired and not fields.has("chosen") and any(map(fields.has, ("rejected_response", "rejected_messages"))):
            return self._pair_with_rival(fields)
        if self.kind == "pairs" or (fields.has("chosen") and not fields.filled("completion")):
            return self._pair(fields)
        return self._single(fields)

    def _checked(self, row: Row, fields: Fields) -> Row:
        """`row` with its tool results in order. Raises BadRow if it lacks what its answer depends on."""
        asking = fields.among(("instruction", "prompt", *QUESTIONS))
        if asking and "input" not in fields.renamed and fields.name("input") in fields.read:
            given = fields.filled if fields.origin == "table" else fields.has  # a table's gap is an empty cell
            if not any(map(given, asking)):
                raise fields.missing(asking[0])
        if row.sides and row.shape.startswith("question") and "prompt" not in fields.renamed:
            _check_context(fields, row.prompt)  # online, rewards and agents get those columns
        if row.form != "chat":
            return row

        if (system := system_column(fields)) and system.strip() not in row.prompt[0]["content"]:
            raise BadRow(
                f"the row has two system prompts, in its first message and in column {quoted(fields.name('system'))}; "
                f"keep one, or set data.columns.unused={fields.name('system')}"
            )
        asked = [str(m["content"]) for m in itertools.chain(row.prompt, *row.sides) if m["role"] != "assistant"]
        if row.sides and asked and not any(map(str.strip, asked)):  # online, an environment may add the question
            raise BadRow("the prompt is empty")
        for answer in filter(is_trained, row.sides[0]) if self.kind == "completions" else ():
            # The template would end it with a stop token, and so teach the model to stop there.
            if key := cut_off_by(answer):
                raise BadRow(f"an answer has {key}={quoted(answer[key])}, so it was cut off; remove it or set weight=0")
        sides = tuple(map(with_results_in_order, row.sides))
        return replace(row, prompt=with_results_in_order(row.prompt), sides=sides)

    def _prefer_renamed(self, fields: Fields) -> None:
        """Hides the columns that would compete with an answer that the user has named."""
        answers = ("text", "completion", "chosen", *_ANSWERS, *_CONVERSATIONS)
        if self.kind in ("completions", "labelled") and any(role in fields.renamed for role in answers):
            # Beside a completion or a pair, a conversation is the prompt.
            kept = _CONVERSATIONS if {"completion", "chosen"} & fields.renamed.keys() else ()
            for role in (*answers, "input_ids", "prompt_ids", "sequences"):
                if role not in (*fields.renamed, *kept):
                    fields.hide(role)

    def _pair_with_rival(self, fields: Fields) -> Row:
        """A pair in ms-swift's format, where `rejected_response` replaces all that follows the last question."""
        rejected = _text(fields, "rejected")
        shape, prompt = _prompt(fields, "prompt-completion")
        if prompt is None:
            raise fields.missing("prompt")
        if role := _only(fields, ("completion", *_ANSWERS), "chosen"):
            chosen = _text(fields, role)
        elif isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            end = max((index + 1 for index, message in enumerate(prompt) if message["role"] == "user"), default=0)
            if isinstance(rejected, list) and rejected[0]["role"] in ("system", "user"):
                end = len(_shared_start([prompt, rejected], fields))
                rejected = rejected[end:]
            prompt, chosen = prompt[:end], prompt[end:]
        else:
            raise fields.missing("chosen")
        return self._row(f"{shape} preference", prompt, [chosen, rejected], fields)

    def _labelled(self, row: Row, fields: Fields) -> Row:
        """`row` with the sides and labels that the objective takes from it."""
        label = next((role for role in _LABELS if fields.has(role)), "label")
        if len(row.sides) == 2 and row.shape != _EPISODE:
            if self.kind == "completions":
                return replace(row, sides=row.sides[:1])
            return replace(row, labels=(True, False)) if self.kind == "labelled" else row
        if self.kind == "labelled":
            return replace(row, shape=f"{row.shape}, labelled", labels=(fields.flag(label),))
        unpaired = self.kind == "completions" and row.shape != "text" and as_flag(fields.peek(label)) is not None
        if unpaired and not fields.flag(label):
            raise Dropped(UNDESIRABLE)
        return row

    def _prompt_alone(self, fields: Fields) -> Row:
        shape, prompt = _prompt(fields, "prompt only")
        if prompt is None and fields.has("chosen") and fields.has("rejected"):
            return replace(self._pair(fields), sides=())
        if prompt is None:
            raise fields.missing("prompt")
        if isinstance(prompt, list) and not fields.has("prompt"):
            while prompt and prompt[-1]["role"] == "assistant":
                prompt.pop()
            fields.read.clear()  # the whole conversation stays a column, since it holds the reference answer
        return self._row(shape, prompt, [], fields)

    def _pair(self, fields: Fields) -> Row:
        """A preference row. Sides that repeat the prompt are cut to what follows it."""
        roles = ["chosen", "rejected"] if self.kind != "completions" or fields.has("rejected") else ["chosen"]
        sides = [_text(fields, role) for role in roles]
        shape, prompt = _prompt(fields, "preference")
        if prompt is None and fields.name("prompt"):
            raise fields.missing("prompt")
        repeated = isinstance(prompt, list) and all(side[: len(prompt)] == prompt != side for side in sides)
        whole = all(isinstance(side, list) and side[0]["role"] in ("system", "user") for side in sides)
        if prompt is None or (whole and not repeated and (isinstance(prompt, str) or not fields.has("prompt"))):
            shape, prompt, repeated = IMPLICIT, _shared_start(sides, fields), True
        elif shape != "preference":
            shape += " preference"
        return self._row(shape, prompt, [side[len(prompt) :] for side in sides] if repeated else sides, fields)

    def _single(self, fields: Fields) -> Row:
        """A row with one side: a conversation, a prompt and its answer, or bare text."""
        conversation = next(filter(fields.filled, _CONVERSATIONS), None)
        if conversation and not fields.has("completion"):
            shape, messages = _conversation(fields, conversation)
            turns = [index for index, message in enumerate(messages) if is_trained(message)]
            # A log of a request holds the reply beside it, and the request's own answers are only history.
            if holds_replies(fields.peek("choices")) and not fields.has("response"):
                fields.spread("choices", {"response": {"choices": fields.peek("choices")}})
            replied = fields.filled("response") and messages[-1]["role"] != "assistant"
            if turns and not replied:
                start = turns[-1] if self.kind == "labelled" else turns[0]  # a label judges the last answer
                return self._row(shape, messages[:start], [messages[start:]], fields)
            if not any(map(fields.has, _ANSWERS)):
                raise Dropped("no assistant turn to train")
        if "text" not in fields.renamed:
            shape, prompt = _prompt(fields, "prompt-completion")
            if prompt is not None:
                usual = ("completion", "output") if shape == "Alpaca" else ("completion",)
                role = next(filter(fields.has, usual), None) or _only(fields, _ANSWERS, "completion")
                role = role or next(filter(fields.name, _ANSWERS), "completion")
                return self._row(shape, prompt, [_text(fields, role)], fields)
        if fields.name("text") and self.kind == "completions":
            return Row("text", "plain", "", (fields.text("text"),))
        for role in (*_CONVERSATIONS, "prompt", "instruction", *QUESTIONS):
            if fields.name(role):
                raise BadRow(f"column {quoted(fields.name(role))} has no value")
        if fields.has("completion"):
            raise fields.missing("prompt")
        raise BadRow(
            f"the row is in no known shape: it has {fields.listing}; name your columns, as in "
            "data.columns.prompt=NAME data.columns.completion=NAME, or data.columns.messages=NAME"
        )

    def _row(self, shape: str, prompt: Text, sides: list[Text], fields: Fields) -> Row:
        """The `Row` of a prompt and its sides, as plain text or as messages for the chat template."""
        if not (prompt.strip() if isinstance(prompt, str) else prompt or sides):
            raise BadRow("the prompt is empty")
        asked = self.chat is True or self.system_prompt is not None
        instruction = shape.startswith(("Alpaca", "question"))
        if isinstance(prompt, str) and all(isinstance(side, str) for side in sides):
            question = instruction or (self.questions and shape != IMPLICIT)
            if not (asked or (question and self.chat and self.has_template)):
                if instruction:
                    system = system_column(fields)
                    prompt = "\n\n".join([*([system] if system else []), prompt, ""])
                return Row(shape, "plain", prompt, tuple(sides))
            if shape == IMPLICIT:
                raise BadRow("plain text with no prompt column cannot be cut into turns; leave data.chat off")

        written = prompt if isinstance(prompt, str) and not asked else None
        row = chat_row(shape, prompt, sides, fields, self.system_prompt)
        return replace(row, begun=shape in ("prompt-completion", "preference"), written=written)


def chat_row(shape: str, prompt: Text, sides: list[Text], fields: Fields, system_prompt: str | None) -> Row:
    """A prompt and its sides as messages, with the row's tools and variables, and its system prompt or this one."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    system_prompt = system_column(fields) or system_prompt
    if system_prompt and not (messages and messages[0]["role"] in ("system", "developer")):
        messages = [{"role": "system", "content": system_prompt}, *messages]
    answers = tuple([{"role": "assistant", "content": side}] if isinstance(side, str) else side for side in sides)
    return Row(shape, "chat", messages, answers, tools=tools_column(fields), template_kwargs=template_variables(fields))


def system_column(fields: Fields) -> str | None:
    """The row's system prompt, which Anthropic's format may give as parts."""
    if not fields.filled("system"):
        return None
    if isinstance(fields.peek("system"), list | dict):
        parts = fields.structure("system")
        system = {"role": "system", "content": parts.get("parts", [parts]) if isinstance(parts, dict) else parts}
        return str(read_messages(system, "system", fields.ignored_keys)[0]["content"])
    return fields.text("system")


def tools_column(fields: Fields) -> list[dict[str, Any]] | None:
    role = next(filter(fields.filled, TOOL_COLUMNS), None)
    return (read_tools(fields.structure(role) or []) or None) if role else None


def template_variables(fields: Fields) -> dict[str, Any]:
    """The row's own variables for the chat template. verl has a column for one of them."""
    kwargs = fields.structure("chat_template_kwargs") if fields.filled("chat_template_kwargs") else {}
    if not isinstance(kwargs, dict):
        raise BadRow(f"chat_template_kwargs should be a JSON object, not {quoted(kwargs)}")
    return {"enable_thinking": fields.flag("enable_thinking")} | kwargs if fields.filled("enable_thinking") else kwargs


def _text(fields: Fields, role: str) -> Text:
    value = fields.text_or_structure(role)
    return value if isinstance(value, str) else read_messages(value, role, fields.ignored_keys, fields.mark)


def _only(fields: Fields, roles: tuple[str, ...], ours: str) -> str | None:
    """The one of `roles` that the row has, if any. Two make it a bad row."""
    found = list(filter(fields.has, roles))
    if len(found) > 1:
        raise BadRow(f"columns {quoted(found)} could each be the {ours}; choose with data.columns.{ours}=NAME")
    return found[0] if found else None


def _conversation(fields: Fields, role: str) -> tuple[str, list[Message]]:
    value = fields.structure(role)
    messages = read_messages(value, role, fields.ignored_keys, fields.mark)
    sharegpt = isinstance(value, list) and "from" in value[0]
    return "ShareGPT" if sharegpt else "messages", messages


def _prompt(fields: Fields, standard: str) -> tuple[str, Text | None]:
    """The name of the row's shape, and its prompt if it has one."""
    if fields.has("prompt"):
        return standard, _asked(fields, "prompt")
    if conversation := next(filter(fields.filled, _CONVERSATIONS), None):
        return _conversation(fields, conversation)
    if fields.has("instruction"):
        parts = [fields.text(role) for role in ("instruction", "input", "context") if fields.has(role)]
        prompt = "\n\n".join(part for part in parts if part.strip())
        return "Alpaca", _with_history(prompt, fields, required=True)
    if role := _only(fields, QUESTIONS, "prompt"):
        return "question/answer", _asked(fields, role)
    if fields.has("input"):
        return INPUT_ALONE, _asked(fields, "input")
    return standard, None


def _asked(fields: Fields, role: str) -> Text:
    prompt = _text(fields, role)
    return _with_history(prompt, fields, required=False) if isinstance(prompt, str) else prompt


def _with_history(prompt: str, fields: Fields, required: bool) -> Text:
    """`prompt` after the row's earlier turns. Unless `required`, a `history` that holds no turns is another column."""
    if not fields.filled("history") or not (required or _holds_turns(fields.peek("history"))):
        return prompt
    turns = fields.structure("history")
    if isinstance(turns, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        turns = [{"user": as_text(asked, "history"), "assistant": as_text(said, "history")} for asked, said in turns]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow(f"history should be a list of [question, answer] pairs, not {quoted(turns)}")
    if not turns:
        return prompt
    return [*read_messages(turns, "history", fields.ignored_keys, fields.mark), {"role": "user", "content": prompt}]


def _holds_turns(value: Any) -> bool:
    with contextlib.suppress(BadRow):
        match as_structure(value, "history"):
            case [[str(), str()] | {"role": _} | {"from": _, "value": _}, *_]:
                return True
    return False


def _shared_start(sides: list[Any], fields: Fields) -> Any:
    """An implicit prompt. Unlike TRL's `extract_prompt`, it never ends inside a word or leaves a side empty."""
    if len({type(side) for side in sides}) > 1:
        raise BadRow("one of chosen and rejected is text and the other is messages")
    if isinstance(sides[0], str):
        shared = common_start(*sides)
        end = len(shared) - (shared in sides)
        # The space goes with the word after it, as tokenizers have it. Some scripts have no spaces to look for.
        start = max(end - 30, 0)
        space = max(shared.rfind(" ", start, end + 1), shared.rfind("\n", start, end) + 1)
        if space > 0 and not all(side[end : end + 1].isspace() for side in sides):
            end = space
    else:
        last_turns = [max((i for i, message in enumerate(side) if is_trained(message)), default=0) for side in sides]
        end = next((i for i in range(min(last_turns)) if sides[0][i] != sides[-1][i]), min(last_turns))
    if end <= 0 or (len(sides) == 1 and isinstance(sides[0], str)):
        raise BadRow(f"chosen and rejected do not start alike, and {fields.missing('prompt')}")
    return sides[0][:end]


def _check_context(fields: Fields, prompt: Text) -> None:
    """Refuses a question beside the passage or the choices that it asks about, which the model would never get."""
    for role in fields.among(("context", "input", "choices", "options")):
        value, name = fields.peek(role), fields.name(role)
        if name in fields.read or not value:
            continue
        asked = prompt if isinstance(prompt, str) else "".join(str(message["content"]) for message in prompt)
        if not all(str(part).strip() in asked for part in (value if isinstance(value, list) else [value])):
            joined = role in ("context", "input") and isinstance(value, str)
            question = next(filter(None, map(fields.name, (*QUESTIONS, "input"))))
            remedy = f"set data.columns.instruction={question} to join them" if joined else "write it into the question"
            raise BadRow(
                f"column {quoted(name)} would not be shown with the question; {remedy}, or set "
                f"data.columns.unused={name} if the question stands without it"
            )


def _respell(fields: Fields) -> None:
    """Gives our roles to the columns that other formats have for them."""
    for role, names in _OTHER_NAMES.items():
        fields.borrow(role, names)
    # OpenAI's preference files keep the conversation and its tools under `input`.
    if fields.has("preferred_output") and not fields.renamed:
        with contextlib.suppress(BadRow):
            if isinstance(request := fields.structure("input"), dict) and "messages" in request:
                fields.spread("input", request)
    if isinstance(fields.peek("contents"), list) and not fields.has("prompt"):  # Gemini's
        fields.borrow("messages", ["contents"])
        fields.borrow("system", ["systeminstruction", "system_instruction"])


def _with_pictures(row: Row, fields: Fields, marks: dict[str, list[str]]) -> Row:
    """`row` with the pictures of its columns in their places. `marks` has those of its images, and of its videos."""
    if row.form == "ids":
        spelt = [fields.peek(role) for role in fields.among(("prompt", *_CONVERSATIONS))]
        if "video" in marks or (not marks and without_pictures(spelt) != spelt):
            raise BadRow("beside token ids, all pictures belong in a column `images`, in the order of their tokens")
        return replace(row, pictures="".join(marks.get("image", ())))
    if row.form == "plain" and marks:
        raise BadRow("pictures need a prompt and the chat template; name a prompt column, and leave data.chat on")
    if row.form == "plain" or not (marks or has_marks(itertools.chain(row.prompt, *row.sides))):
        return row
    prompt, sides = row.prompt, list(row.sides)
    for kind in ("video", "image"):
        prompt, *sides = filled(prompt, sides, kind, marks.get(kind, ()))
    if has_marks(filter(is_trained, itertools.chain(*sides))):
        raise BadRow("an answer holds a picture, which a model cannot be trained to write; move it, or set weight=0")
    return replace(row, prompt=prompt, sides=tuple(sides))


def _read_pretokenized(fields: Fields, kind: RowKind) -> tuple[list[int], tuple[Tokens, ...]] | None:
    """The prompt and the sides, if the row has ids."""
    if fields.peek("prompt_ids") not in (None, ""):
        prompt = _integers(fields, "prompt_ids")
        if not prompt:
            raise BadRow("prompt_ids is empty; the first trained token needs one before it")
        roles: tuple[str, ...] = ("completion_ids",)
        if kind == "prompts":
            roles = ()
        elif kind == "pairs" or (fields.filled("chosen_ids") and not fields.filled("completion_ids")):
            roles = ("chosen_ids",) if kind == "completions" else ("chosen_ids", "rejected_ids")
        sides = [_integers(fields, role) for role in roles]
        return prompt, tuple(Tokens(ids, [True] * len(ids)) for ids in sides)
    if kind == "pairs" or not fields.filled("input_ids"):
        return None

    ids, trained = _masked(fields)
    if not ids:
        raise BadRow("input_ids holds no token")
    if kind == "prompts":
        return ids[: trained.index(True)] if True in trained and not trained[0] else ids, ()
    start = trained.index(True, 1) if True in trained[1:] else len(ids)
    return ids[:start], (Tokens(ids[start:], trained[start:]),)


def _read_sequences(fields: Fields, kind: RowKind) -> tuple[list[int], tuple[Tokens, ...]]:
    """What all of a logged episode's branches start with, before any sampled token, and the rest of each."""
    branches = []
    for sequence in objects(fields.structure("sequences"), "sequences"):
        ids = _integers(Fields.of(sequence), "ids")
        trained = [False] * len(ids)
        for span in sequence.get("trained", ()):
            match span:
                case [int(start), int(end)] if 0 < start < end <= len(ids):
                    trained[start:end] = [True] * (end - start)
                case _:
                    raise BadRow(f"trained should hold spans [start, end) of a sequence's ids, not {quoted(span)}")
        branches += [Tokens(ids, trained)] * any(trained)
    if not branches:
        raise Dropped("no token to train")
    if len(branches) > 1 and kind == "labelled":
        raise BadRow("the episode has several branches, which cannot be scored as one sequence; leave it out")
    openings = zip(*(ids[: trained.index(True)] for ids, trained in branches), strict=False)
    shared = [tokens[0] for tokens in itertools.takewhile(lambda tokens: len(set(tokens)) == 1, openings)]
    return shared, tuple(Tokens(ids[len(shared) :], trained[len(shared) :]) for ids, trained in branches)


def _masked(fields: Fields) -> Tokens:
    """A row's `input_ids` without padding. A token is trained only if all of the row's masks say so."""
    ids = _integers(fields, "input_ids")
    trained = [True] * len(ids)
    attended = trained
    for role in filter(fields.filled, ("labels", *_MASKS, "attention_mask")):
        values = _integers(fields, role)
        if len(values) != len(ids):
            raise BadRow(f"{role} has {len(values)} values for {len(ids)} input_ids")
        if role == "labels":
            if any(label not in (token, _IGNORED) for token, label in zip(ids, values, strict=True)):
                raise BadRow(f"each of labels should be its own token or {_IGNORED}; do not shift them")
            values = [label != _IGNORED for label in values]
        elif not set(values) <= {0, 1}:
            raise BadRow(f"{role} should hold only 0 and 1, not {quoted(sorted(set(values)))}")
        if role == "attention_mask":
            attended = list(map(bool, values))
        trained = [bool(old and new) for old, new in zip(trained, values, strict=True)]
    kept = [index for index, real in enumerate(attended) if real]
    return Tokens([ids[index] for index in kept], [trained[index] for index in kept])


def _integers(fields: Fields, role: str) -> list[int]:
    values = fields.structure(role)
    allowed = {int, bool} if "mask" in role else {int}
    if not isinstance(values, list) or not set(map(type, values)) <= allowed:
        raise BadRow(f"{role} should be a list of whole numbers, not {quoted(values)}")
    return values
