"""Which text of a conversation is trained.

Each assistant turn is rendered as the last one, after the prompt from which a model would generate it. Turns join
into one sequence for as long as each prompt carries on from the text before it. Where the template rewrites history,
as those that drop earlier reasoning do, a new sequence starts.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

from framework.data.read.raw_row import BadRow
from framework.data.rows.messages import (
    END_THINK,
    THINK,
    Message,
    common_start,
    inline_thought,
    is_trained,
    starts_with_thought,
)
from framework.data.rows.pictures import texts_in
from framework.data.rows.shapes import Row
from framework.data.tokenize.template import ANSWER, MARK, TAG, Markers, Template, any_of, learn_markers
from framework.data.tokenize.text import Letters, without_stops
from framework.data.tokenize.vocabulary import Vocabulary, special_tokens

# Notes on rows, worded for the summary at start-up.
REASONING_LEFT_OUT = "have reasoning that the chat template leaves out"
TAGS_AS_WORDS = f"have {THINK} tags, which are trained as part of the answer, since the chat template has no thoughts"
NO_TERMINATOR = "have a turn that the chat template ends with no stop token, so one was added (see data.special_tokens)"
TOOLS_LEFT_OUT = "have tool schemas that the chat template leaves out"
EARLIER_REASONING_LEFT_OUT = "have a side whose earlier turns lose their reasoning"
AS_HISTORY = "have a side whose earlier turns are scored as the chat template rewrites them, not as they were generated"

_REMEDY = "change the row, or set data.chat_template to one that can write it"

_SEAM = "\ue000seam\ue000"  # marks where the words that a prompt supplies end
_PROBE = "\ue000probe\ue000"

SequenceText = list[str]  # a sequence's text: untrained, trained, untrained, trained...
Render = Callable[..., str]  # `Template.render`, with a row's tools and variables


class Turn(NamedTuple):
    """One of the assistant's messages as generation has it."""

    prompt: str
    answer: str  # up to and with its terminator
    message: Message


class Turns:
    """Cuts conversations into the text that a model is given and the text that it is trained to write."""

    def __init__(self, vocabulary: Vocabulary, template: Template) -> None:
        self._template, self._answers = template, Answers(vocabulary, template)
        self._stops, self._letters = self._answers.stops, self._answers.letters

    def prompt(self, row: Row, notes: set[str]) -> str:
        """The text to generate from. A last message of the assistant's is continued."""
        render, messages = self._renderer(row), list(map(self._answers.tidied, row.prompt))
        if messages[-1]["role"] == "assistant":
            begun = messages.pop()
            text = self._answers.begun(render, messages, begun, notes)
        else:
            text = render(messages, True)
        self._check_context(render, messages, 0, text)
        self._check_tools(row, text, notes)
        return text

    def whole(self, row: Row, side: list[Message], notes: set[str]) -> str:
        """The prompt and a side, just as the template renders them."""
        render, messages = self._renderer(row), list(map(self._letters.message, [*row.prompt, *side]))
        text = render(messages, False)
        reasonings = (message.get("reasoning_content", "") for message in messages[len(row.prompt) :])
        if not all(_holds(text, reasoning) for reasoning in reasonings):
            notes.add(REASONING_LEFT_OUT)
        self._check_context(render, messages, 0, text)
        self._check_tools(row, text, notes)
        return text

    def sequences(self, row: Row, side: list[Message], single: bool, notes: set[str]) -> list[SequenceText]:
        """The trained turns of `side`. With `single`, they must make one sequence."""
        render, given = self._renderer(row), [*row.prompt, *side]
        start, seamed = len(row.prompt), None
        if _is_begun(row, side):
            start, begun = start - 1, without_stops(given.pop(start - 1)["content"], self._stops)[0]
            seamed = side[0] | {"content": begun + _SEAM + side[0]["content"]} if begun else None
            given[start] = side[0] | {"content": begun + side[0]["content"]}
        messages = list(map(self._answers.tidied, given))

        turns, checked = [], 0
        for index in range(start, len(messages)):
            if is_trained(messages[index]):
                turn = self._answers.turn(render, messages[:index], messages[index], notes)
                self._check_context(render, messages[:index], checked, turn.prompt)
                checked = index
                turns.append(self._after(render, messages[:index], seamed, turn) if seamed and index == start else turn)
        if turns:
            self._check_tools(row, turns[0].prompt, notes)

        sequences: list[SequenceText] = []
        so_far = None
        for prompt, answer, _ in turns:
            if so_far is not None and prompt.startswith(so_far):
                sequences[-1] += [prompt[len(so_far) :], answer]
            else:
                sequences.append([prompt, answer])
            so_far = prompt + answer
        return [self._as_history(turns, notes)] if single and len(sequences) > 1 else sequences

    def _renderer(self, row: Row) -> Render:
        return partial(self._template.render, tools=self._letters.tools(row.tools), kwargs=row.template_kwargs)

    def _check_context(self, render: Render, context: list[Message], start: int, prompt: str) -> None:
        """Refuses a row whose prompt lacks a message: many templates pass over a role that they do not know."""
        for index, message in enumerate(context[start:], start):
            if "tool_calls" in message:
                names = [call["function"]["name"] for call in message["tool_calls"]]  # which the schemas hold too
                if len(names) > self._template.most_earlier_calls or not all(name in prompt for name in names):
                    raise _left_out(context, index)
            elif not (isinstance(said := message["content"], str) and all(t.strip() in prompt for t in texts_in(said))):
                trial = [*context[:index], _marked(message), *context[index + 1 :]]
                if MARK not in render(trial, True):
                    raise _left_out(context, index)

    def _check_tools(self, row: Row, prompt: str, notes: set[str]) -> None:
        """Notes a row whose prompt lacks one of its tool schemas. A question may well hold a tool's name."""
        functions = [tool["function"] for tool in row.tools or () if isinstance(tool.get("function"), dict)]
        names = (str(function.get("name", "")) for function in functions)
        if row.tools and not (self._template.writes_tools and all(name in prompt for name in names)):
            notes.add(TOOLS_LEFT_OUT)

    def _after(self, render: Render, context: list[Message], seamed: Message, turn: Turn) -> Turn:
        """Moves the words that the prompt supplies out of the answer. `seamed` has a mark where they end."""
        answer = self._answers.turn(render, context, self._answers.tidied(seamed), set()).answer
        begun, found, _ = answer.partition(_SEAM)
        for words in (begun, begun.rstrip()):
            if found and turn.answer.startswith(words):
                return Turn(turn.prompt + words, turn.answer[len(words) :], turn.message)
        raise BadRow(f"the chat template rewrites the assistant's message that ends the prompt; {_REMEDY}")

    @cached_property
    def _earlier_turn_end(self) -> re.Pattern[str]:
        return any_of([*self._stops, *self._answers.special.findall(self._template.ending(followed=True))[:1]])

    def _as_history(self, turns: list[Turn], notes: set[str]) -> SequenceText:
        """One sequence, in which the earlier turns are trained as the last one's prompt has them."""
        text, pieces, done = turns[-1].prompt, [], 0
        for turn in turns[:-1]:
            reasoning, content = self._answers.parts(turn.message)
            start = self._answers.shared(turn.prompt, text)
            end = self._earlier_turn_end.search(text, start)
            answer = text[start : end.end()] if end else ""
            calls = [call["function"]["name"] for call in turn.message.get("tool_calls", ())]
            if not (
                start >= done
                and self._template.opening.endswith(turn.prompt[start:])
                and end
                and end.start() < len(turn.prompt) + len(turn.answer)
                and all(_holds(answer, part) for part in (content, *calls))
            ):
                raise BadRow(
                    "the chat template rewrites the earlier turns of a side, so they cannot be scored as one "
                    "sequence; move them into the prompt, or set data.chat_template to one that keeps them"
                )
            if (text[:start], answer) != (turn.prompt, turn.answer):
                notes.add(AS_HISTORY)
            if not _has_reasoning(answer, reasoning, content):
                notes.add(EARLIER_REASONING_LEFT_OUT)
            pieces += [text[done:start], answer]
            done = start + len(answer)
        return [*pieces, text[done:], turns[-1].answer]


class Answers:
    """The writer of the text that a model would generate for one message, after the template's generation prompt.

    A template writes a finished turn, which often does not start as its generation prompt does. So the prompt decides.
    If it closes a thought, the answer has no reasoning. If it opens one, the answer starts with the reasoning, if any,
    and closes the thought. Otherwise the answer is as the template writes it.
    """

    def __init__(self, vocabulary: Vocabulary, template: Template) -> None:
        self._template, self.letters = template, Letters(vocabulary, template)
        self.stops: list[str] = vocabulary.tokenizer.convert_ids_to_tokens(list(vocabulary.stop_ids))
        self._stop, self.special = any_of(self.stops), any_of({*special_tokens(vocabulary.tokenizer), *self.stops})

    @cached_property
    def markers(self) -> Markers | None:
        return learn_markers(self._template)

    def tidied(self, message: Message) -> Message:
        """`message` as the template is given it, with its text kept as text.

        An assistant's loses its terminator, and any inline thought that the template would take for words.
        """
        if message["role"] != "assistant":
            return self.letters.message(message)
        message = self.letters.message(message | {"content": without_stops(message["content"], self.stops)[0]})
        if END_THINK not in message["content"] or self.markers is None:
            return message
        reasoning, content = inline_thought(message["content"])
        if "reasoning_content" not in message:
            misplaced = not self.markers.inline or ("tool_calls" in message and self._template.words_follow_calls)
            apart = starts_with_thought(message["content"]) if misplaced else self._template.adds_thought
            return message | {"reasoning_content": reasoning, "content": content} if apart else message
        if not starts_with_thought(message["content"]):
            return message
        if reasoning.strip() not in ("", message["reasoning_content"].strip()):
            raise BadRow(f"a message has reasoning both in a key and in {THINK} tags, and they differ; keep one")
        return message | {"content": content}

    def parts(self, message: Message) -> tuple[str, str]:
        """The reasoning and the words of a tidied message."""
        content = message["content"]
        inline = self.markers is not None and self.markers.inline
        if inline and END_THINK in content and "reasoning_content" not in message:
            return inline_thought(content)
        return message.get("reasoning_content", "").strip("\n"), content.removeprefix(THINK) if inline else content

    def turn(self, render: Render, context: list[Message], message: Message, notes: set[str]) -> Turn:
        """The prompt from which a model would generate `message`, and the text that it would generate."""
        reasoning, content = self.parts(message)
        prompt = render(context, True) if context else render([ANSWER]).partition(MARK)[0].partition(THINK)[0]
        answer = self._terminated(self._generated(render, context, message, prompt), message, notes)

        reasoned = _has_reasoning(answer, reasoning, content)
        if not reasoned:
            notes.add(REASONING_LEFT_OUT)
        if self.markers is None and starts_with_thought(content):
            notes.add(TAGS_AS_WORDS)
        if not _holds(answer, content):
            raise _left_out([*context, message], len(context), "text of ")
        for name, count in Counter(call["function"]["name"] for call in message.get("tool_calls", ())).items():
            if answer.count(name) - content.count(name) - reasoning.count(name) * reasoned < count:
                raise _left_out([*context, message], len(context), "a tool call of ")
        return Turn(prompt, answer, message)

    def begun(self, render: Render, context: list[Message], message: Message, notes: set[str]) -> str:
        """The text from which a model would carry on with `message`, which may stop inside a thought."""
        content = message["content"]
        if self.markers is None or END_THINK in content or not content.lstrip().startswith(THINK):
            turn = self.turn(render, context, message | {"content": content + _SEAM}, notes)
            return (turn.prompt + turn.answer).partition(_SEAM)[0]
        turn = self.turn(render, context, message | {"reasoning_content": _SEAM, "content": _PROBE}, set())
        opening, found, _ = turn.answer.partition(_SEAM)
        if not found:
            raise BadRow(
                "the prompt ends inside a thought, but the chat template has no place for one here; "
                "turn thinking on in data.chat_template_kwargs, or change the row"
            )
        # Inline tags keep the white space that the row gives them, unless the prompt has written its own.
        text, words = turn.prompt + (opening.rstrip() if self.markers.inline else opening), content.partition(THINK)[2]
        return text + (words if self.markers.inline and not text[-1].isspace() else words.lstrip("\n"))

    def _generated(self, render: Render, context: list[Message], message: Message, prompt: str) -> str:
        """What a model would write for `message`, given what `prompt` has done about a thought."""
        written = partial(self._written, render, context, prompt)
        if (markers := self.markers) is None:
            return written(message)
        reasoning, content = self.parts(message)
        opening, closing = markers.opening.strip(), markers.closing.strip()
        thoughtless = {key: value for key, value in message.items() if key != "reasoning_content"}
        thoughtless["content"] = content
        if markers.closed(prompt):
            return written(thoughtless)

        answer = written(message)
        cut = not _has_reasoning(answer, reasoning, content)  # DeepSeek-R1's template cuts it even from the last turn
        if not markers.opened(prompt):
            put_back = cut and markers.inline and closing not in answer
            return markers.opening + reasoning + markers.closing + answer.lstrip() if put_back else answer
        if cut or not _holds(answer.partition(closing)[0], reasoning):
            return reasoning + markers.closing + written(thoughtless).split(closing, 1)[-1].lstrip()
        before, found, after = answer.partition(opening)
        if found and closing not in before and not (reasoning and before.strip() and before.strip() in reasoning):
            answer = after.lstrip("\n")  # the prompt has opened it already
        if closing in answer:
            return answer
        _, found, after = written(thoughtless | {"reasoning_content": _PROBE}).partition(_PROBE)
        return after.lstrip() if found else markers.closing + answer

    def _written(self, render: Render, context: list[Message], prompt: str, message: Message) -> str:
        """What the template writes for `message` that the generation prompt has not already written."""
        whole = render([*context, message])
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        if context:
            # History may read differently once this turn is there, so compare only what follows the message before.
            context = [*context[:-1], _marked(context[-1])]
            _, found, prompt = render(context, True).rpartition(MARK)
            _, found_again, whole = render([*context, message]).rpartition(MARK)
            if not (found and found_again):
                raise _left_out(context, len(context) - 1)
        return whole[self.shared(prompt, whole) :]

    def shared(self, prompt: str, text: str) -> int:
        """The length of their common start, not counting part of a tag."""
        end = len(common_start(prompt, text))
        for tags in [pattern.finditer(prompt, max(end - 64, 0)) for pattern in (self.special, TAG)]:
            end = next((tag.start() for tag in tags if tag.start() < end < tag.end()), end)
        return end

    def _terminated(self, answer: str, message: Message, notes: set[str]) -> str:
        """`answer` up to the first of the stop tokens that close it."""
        if stops := list(self._stop.finditer(answer)):
            body, _ = without_stops(answer[: stops[-1].end()], self.stops)
            if _holds(body, self.parts(message)[1]):
                return answer[: next(stop.end() for stop in stops if stop.start() >= len(body))]
        # GLM's turns end at the token that opens the next one.
        calls = int("tool_calls" in message)
        following = self._template.ending(calls, followed=True).removeprefix(self._template.ending(calls))
        if stop := self._stop.match(following):
            return answer + stop[0]
        if not self.stops:
            raise BadRow("the model has no token to end a turn with; set data.eos_token")
        notes.add(NO_TERMINATOR)
        return answer + self.stops[0]


def _holds(text: str, part: str) -> bool:
    """Whether `part` is in `text`, whatever a template did to its white space."""
    return part.strip() in text or "".join(part.split()) in "".join(text.split())


def _has_reasoning(answer: str, reasoning: str, content: str) -> bool:
    """Whether `answer` holds `reasoning` apart from `content`, which may repeat it."""
    if reasoning and (words := content.strip()):
        before, _, after = answer.rpartition(words)
        answer = before + after
    return _holds(answer, reasoning)


def _marked(message: Message) -> Message:
    content: Any = message["content"]
    return message | {"content": (content if isinstance(content, str) else json.dumps(content, default=str)) + MARK}


def _left_out(context: list[Message], index: int, part: str = "") -> BadRow:
    return BadRow(f"the chat template leaves out {part}message {index + 1} ({context[index]['role']}); {_REMEDY}")


def _is_begun(row: Row, side: list[Message]) -> bool:
    """Whether the prompt ends with the first words of the side's first message, as TRL has it."""
    last = row.prompt[-1] if row.prompt else {}
    return row.begun and last.keys() == {"role", "content"} and last["role"] == side[0]["role"] == "assistant"
