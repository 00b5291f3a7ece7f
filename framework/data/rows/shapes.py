"""Recognises a row's shape from its columns, and gives every shape one form: a prompt and its sides."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from framework.data.example import RowKind
from framework.data.read.raw_row import BadRow, Dropped, quoted
from framework.data.rows import checks, columns
from framework.data.rows.envelopes import holds_replies
from framework.data.rows.fields import Fields, as_flag
from framework.data.rows.messages import Message, common_start, is_trained, read_messages, with_results_in_order
from framework.data.rows.pretokenized import TOKENIZED_COLUMNS, read_pretokenized
from framework.data.rows.spellings import QUESTIONS

IMPLICIT = "preference with an implicit prompt"
INPUT_ALONE = "question/answer in input"
UNDESIRABLE = "labelled undesirable"

_ANSWERS = ("output", "response", "answer", "solution", "target")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_LABELS = ("label", "kto_tag")
_STANDARD = ("text", "prompt", "completion", "chosen", "rejected", "instruction", "input", "system", "tools")
KNOWN_COLUMNS = frozenset((*_STANDARD, *QUESTIONS, *_ANSWERS, *_CONVERSATIONS, *_LABELS, *TOKENIZED_COLUMNS))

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


@dataclass(frozen=True)
class Shapes:
    """The reader that turns a row's columns into the `Row` that an objective needs."""

    kind: RowKind
    chat: Literal["auto"] | bool
    system_prompt: str | None
    has_template: bool
    questions: bool = False  # whether this source's plain prompts are questions, which their answers do not continue
    earlier_rules: bool = False  # as in `RowSettings`

    def read(self, fields: Fields) -> Row:
        columns.refuse_media(fields)
        columns.respell(fields)
        self._prefer_renamed(fields)
        if tokenized := read_pretokenized(fields, self.kind):
            row = Row("already tokenized", "ids", *tokenized)
        elif self.kind == "prompts":
            row = self._prompt_alone(fields)
        elif self._has_rival(fields):
            row = self._rivalled(fields)
        elif self.kind == "pairs" or (fields.has("chosen") and not fields.filled("completion")):
            row = self._pair(fields)
        else:
            row = self._single(fields)
        row = self._labelled(row, fields)
        return row if self.earlier_rules else self._checked(row, fields)

    def _checked(self, row: Row, fields: Fields) -> Row:
        """`row` with its tool results in order. Raises BadRow if it lacks what its answer depends on."""
        checks.check_instruction(fields)
        if row.sides and row.shape.startswith("question") and "prompt" not in fields.renamed:
            checks.check_context(fields, row.prompt)  # online, rewards and agents get those columns
        if row.form != "chat":
            return row
        checks.check_system(fields, row.prompt)
        if row.sides:  # online, an environment may add the question
            checks.check_asked(row.prompt, row.sides)
        if self.kind == "completions":
            checks.check_finished(row.sides[0])
        return replace(
            row, prompt=with_results_in_order(row.prompt), sides=tuple(map(with_results_in_order, row.sides))
        )

    def _prefer_renamed(self, fields: Fields) -> None:
        """Hides the columns that would compete with an answer that the user has named."""
        answers = ("text", "completion", "chosen", *_ANSWERS, *_CONVERSATIONS)
        if self.kind in ("completions", "labelled") and any(role in fields.renamed for role in answers):
            # Beside a completion or a pair, a conversation is the prompt.
            kept = _CONVERSATIONS if {"completion", "chosen"} & fields.renamed.keys() else ()
            for role in (*answers, "input_ids", "prompt_ids"):
                if role not in (*fields.renamed, *kept):
                    fields.hide(role)

    def _has_rival(self, fields: Fields) -> bool:
        """Whether the objective needs a pair, and the row is an answered prompt with a rejected answer beside it."""
        paired = self.kind == "pairs" or (self.kind == "labelled" and not any(map(fields.has, _LABELS)))
        return paired and not fields.has("chosen") and any(map(fields.has, ("rejected_response", "rejected_messages")))

    def _rivalled(self, fields: Fields) -> Row:
        """ms-swift's pair. `rejected_response` replaces all that follows the last question."""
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
        if len(row.sides) == 2:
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
            replied = fields.filled("response") and messages[-1]["role"] != "assistant" and not self.earlier_rules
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
            if not (asked or (question and self.chat == "auto" and self.has_template)):
                if instruction:
                    system = columns.system_column(fields)
                    prompt = "\n\n".join([*([system] if system else []), prompt, ""])
                return Row(shape, "plain", prompt, tuple(sides))
            if shape == IMPLICIT:
                raise BadRow("plain text with no prompt column cannot be cut into turns; leave data.chat off")

        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        system_prompt = columns.system_column(fields) or self.system_prompt
        if system_prompt and not (messages and messages[0]["role"] in ("system", "developer")):
            messages = [{"role": "system", "content": system_prompt}, *messages]
        return Row(
            shape,
            "chat",
            messages,
            tuple([{"role": "assistant", "content": side}] if isinstance(side, str) else side for side in sides),
            tools=columns.tools_column(fields),
            template_kwargs=columns.template_variables(fields),
            begun=shape in ("prompt-completion", "preference"),
            written=prompt if isinstance(prompt, str) and not asked else None,
        )


def _text(fields: Fields, role: str) -> Text:
    value = fields.text_or_structure(role)
    return value if isinstance(value, str) else read_messages(value, role, fields.ignored_keys)


def _only(fields: Fields, roles: tuple[str, ...], ours: str) -> str | None:
    """The one of `roles` that the row has, if any. Two make it a bad row."""
    found = list(filter(fields.has, roles))
    if len(found) > 1:
        raise BadRow(f"columns {quoted(found)} could each be the {ours}; choose with data.columns.{ours}=NAME")
    return found[0] if found else None


def _conversation(fields: Fields, role: str) -> tuple[str, list[Message]]:
    value = fields.structure(role)
    messages = read_messages(value, role, fields.ignored_keys)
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
        return "Alpaca", columns.with_history(prompt, fields, required=True)
    if role := _only(fields, QUESTIONS, "prompt"):
        return "question/answer", _asked(fields, role)
    if fields.has("input"):
        return INPUT_ALONE, _asked(fields, "input")
    return standard, None


def _asked(fields: Fields, role: str) -> Text:
    prompt = _text(fields, role)
    return columns.with_history(prompt, fields, required=False) if isinstance(prompt, str) else prompt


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
