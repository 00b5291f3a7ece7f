"""Which text of a conversation is trained.

Each assistant turn is rendered as the last one, after the prompt from which a model would generate it. Turns join
into one sequence for as long as each prompt carries on from the text before it. Where the template rewrites history,
as those that drop earlier reasoning do, a new sequence starts.
"""

import re
from functools import cached_property, partial

from framework.data.read.raw_row import BadRow
from framework.data.rows.messages import Message, is_trained
from framework.data.rows.shapes import Row
from framework.data.tokenize.answers import (
    OTHER_TEMPLATE,
    REASONING_LEFT_OUT,
    SEAM,
    Answers,
    Render,
    Turn,
    has_reasoning,
    holds,
    left_out,
    marked,
    without_stops,
)
from framework.data.tokenize.template import MARK, Template, any_of
from framework.data.tokenize.vocabulary import Vocabulary

TOOLS_LEFT_OUT = "have tool schemas that the chat template leaves out"
EARLIER_REASONING_LEFT_OUT = "have a side whose earlier turns lose their reasoning"
AS_HISTORY = "have a side whose earlier turns are scored as the chat template rewrites them, not as they were generated"

SequenceText = list[str]  # a sequence's text: untrained, trained, untrained, trained...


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
        if not all(holds(text, reasoning) for reasoning in reasonings):
            notes.add(REASONING_LEFT_OUT)
        self._check_context(render, messages, 0, text)
        self._check_tools(row, text, notes)
        return text

    def sequences(self, row: Row, side: list[Message], single: bool, notes: set[str]) -> list[SequenceText]:
        """The trained turns of `side`. With `single`, they must make one sequence."""
        render, given = self._renderer(row), [*row.prompt, *side]
        start, seamed = len(row.prompt), None
        if _is_begun(row, side):
            start, begun = start - 1, without_stops(given.pop(start - 1)["content"], self._stops)
            seamed = side[0] | {"content": begun + SEAM + side[0]["content"]} if begun else None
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
                    raise left_out(context, index)
            elif not (isinstance(message["content"], str) and message["content"].strip() in prompt):
                trial = [*context[:index], marked(message), *context[index + 1 :]]
                if MARK not in render(trial, True):
                    raise left_out(context, index)

    def _check_tools(self, row: Row, prompt: str, notes: set[str]) -> None:
        """Notes a row whose prompt lacks one of its tool schemas. A question may well hold a tool's name."""
        functions = [tool["function"] for tool in row.tools or () if isinstance(tool.get("function"), dict)]
        names = (str(function.get("name", "")) for function in functions)
        if row.tools and not (self._template.writes_tools and all(name in prompt for name in names)):
            notes.add(TOOLS_LEFT_OUT)

    def _after(self, render: Render, context: list[Message], seamed: Message, turn: Turn) -> Turn:
        """Moves the words that the prompt supplies out of the answer. `seamed` has a mark where they end."""
        answer = self._answers.turn(render, context, self._answers.tidied(seamed), set()).answer
        begun, found, _ = answer.partition(SEAM)
        for words in (begun, begun.rstrip()):
            if found and turn.answer.startswith(words):
                return Turn(turn.prompt + words, turn.answer[len(words) :], turn.message)
        raise BadRow(f"the chat template rewrites the assistant's message that ends the prompt; {OTHER_TEMPLATE}")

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
                and all(holds(answer, part) for part in (content, *calls))
            ):
                raise BadRow(
                    "the chat template rewrites the earlier turns of a side, so they cannot be scored as one "
                    "sequence; move them into the prompt, or set data.chat_template to one that keeps them"
                )
            if (text[:start], answer) != (turn.prompt, turn.answer):
                notes.add(AS_HISTORY)
            if not has_reasoning(answer, reasoning, content):
                notes.add(EARLIER_REASONING_LEFT_OUT)
            pieces += [text[done:start], answer]
            done = start + len(answer)
        return [*pieces, text[done:], turns[-1].answer]


def _is_begun(row: Row, side: list[Message]) -> bool:
    """Whether the prompt ends with the first words of the side's first message, as TRL has it."""
    last = row.prompt[-1] if row.prompt else {}
    return row.begun and last.keys() == {"role", "content"} and last["role"] == side[0]["role"] == "assistant"
