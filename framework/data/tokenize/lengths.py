"""An example's length, and cutting it to a limit."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from framework.data.example import Continuation, Example


def sequence_length(example: Example) -> int:
    """The tokens in an example's prompt and its longest continuation."""
    return len(example.prompt) + max((len(continuation.ids) for continuation in example.continuations), default=0)


def trimmed(continuation: Continuation, limit: int | None = None) -> Continuation:
    """`continuation` up to its last trained token within `limit`. It is empty if there is none."""
    trained = np.flatnonzero(continuation.trained[:limit])
    end = trained[-1] + 1 if len(trained) else 0
    return replace(continuation, ids=continuation.ids[:end], trained=continuation.trained[:end])


def in_pieces(text: Example, limit: int, lead: Sequence[int]) -> list[Example]:
    """Cuts a text into sequences of at most `limit` tokens, which together train each of its tokens once.

    A later piece's prompt is `lead`, which the tokenizer puts before every text, and the token that precedes the piece.
    So `<s> a b c d e </s>` within 4 tokens is `<s> | a b c`, `<s> c | d e` and `<s> e | </s>`.
    """
    (whole,), found, prompt, start = text.continuations, [], text.prompt, 0
    while start < len(whole.ids):
        end = start + limit - len(prompt)
        piece = trimmed(replace(whole, ids=whole.ids[start:end], trained=whole.trained[start:end]))
        if len(piece.ids):
            found.append(replace(text, prompt=prompt, continuations=(piece,)))
        prompt, start = np.array([*lead, *whole.ids[end - 1 : end]], np.int32), end
    return found


def truncated(example: Example, limit: int) -> Example:
    """Cuts whichever of prompt and continuations takes more than its half of `limit`.

    A prompt loses its middle, since its start holds the BOS and instructions, and its end the question and the
    assistant's header. A continuation loses its end, and gets no terminator: it did not stop there.
    """
    prompt = example.prompt
    keep = min(len(prompt), max(limit - (sequence_length(example) - len(prompt)), (limit + 1) // 2))
    head = keep // 2
    prompt = np.concatenate([prompt[:head], prompt[len(prompt) - (keep - head) :]])
    continuations = tuple(trimmed(continuation, limit - keep) for continuation in example.continuations)
    return replace(example, prompt=prompt, continuations=continuations)
