"""An episode's line of rollouts.jsonl, laid out for reading: its messages, and its tokens, trained or not."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Decode = Callable[[Sequence[int]], str]


@dataclass(frozen=True)
class ShownSequence:
    """One token sequence of an episode, as text."""

    tokens: int
    repeated: int  # how many of its first tokens are left out, because the sequence before it shows them
    passages: list[tuple[str, bool]]  # each one's text, and whether it is trained


@dataclass(frozen=True)
class ShownEpisode:
    """All that a page shows of an episode."""

    ending: str
    error: str | None
    messages: list[tuple[str, str]]  # role and text
    sequences: list[ShownSequence]  # none if the run stores no ids

    @classmethod
    def of(cls, line: Mapping[str, Any], decode: Decode) -> "ShownEpisode":
        stored = line.get("sequences", ())
        earlier: list[list[int]] = [[], *(sequence["ids"] for sequence in stored)]
        # An agent that calls only `llm.generate` has no messages.
        messages = line["messages"] or ([] if stored else [{"role": "assistant", "content": line["completion"]}])
        return cls(
            line["ending"],
            line.get("error"),
            [_shown_message(message) for message in messages],
            [_shown_sequence(sequence, before, decode) for sequence, before in zip(stored, earlier, strict=False)],
        )


def is_episode(line: Mapping[str, Any]) -> bool:
    return "ending" in line


def _shown_message(message: Any) -> tuple[str, str]:
    """A message's role and text. An agent may set its own transcript, so any value must do."""
    if not isinstance(message, Mapping):
        return "", _as_text(message)
    return str(message.get("role", "")), "\n".join(filter(None, _parts(message)))


def _parts(message: Mapping[str, Any]) -> Iterator[str]:
    if reasoning := message.get("reasoning_content"):
        yield f"[reasoning] {_as_text(reasoning)}"
    if message.get("content") is not None:
        yield _as_text(message["content"])
    for call in message.get("tool_calls") or ():
        yield f"[call] {_as_text(call.get('function', call) if isinstance(call, Mapping) else call)}"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shown_sequence(sequence: Mapping[str, Any], before: Sequence[int], decode: Decode) -> ShownSequence:
    """A sequence from where it leaves the one `before`, or from its first trained token if that is sooner."""
    ids = sequence["ids"]
    edges = [*itertools.chain.from_iterable(sequence["trained"]), len(ids)]
    shared = next((n for n, (a, b) in enumerate(zip(ids, before, strict=False)) if a != b), len(before))
    repeated = min(shared, edges[0])
    spans = enumerate(itertools.pairwise([repeated, *edges]))  # every second one is trained
    return ShownSequence(len(ids), repeated, [(decode(ids[a:b]), n % 2 == 1) for n, (a, b) in spans if a < b])
