"""The trie of some examples' sequences, in which a prefix that they have in common is held once.

A sequence is a prompt and one of its continuations. Letters stand for tokens here, and | for the end of the prompt:

    abc|defg                  abc - de - fg
    abc|dehi       become              \\ hi
    abc|dehijk                              \\ jk

A fork that saves too little is then undone. If `de` is too short to pay, the segments are `abc`, and under it `defg`
and `dehijk`. The second sequence ends inside the last of them.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from framework.data.example import Example, Ids

__all__ = ["Stretch", "Trie", "trie_size"]

# A fork adds a segment, with its share of kernel calls and scans, so it must save at least this many tokens.
WORTH_A_SEGMENT = 16
_FIRST_LOOK = 4096  # tokens to compare at first; doubled from there, so that a mismatch ends the work early


class Stretch(NamedTuple):
    """A segment of the trie: tokens that follow on from those of its parent."""

    parts: tuple[Ids, ...]  # its tokens, when joined
    length: int
    parent: int  # the index of an earlier stretch, or -1
    ends: tuple[tuple[int, int], ...]  # for each sequence that ends in it: its number, and its tokens in this stretch


class _Node:
    """Tokens without a fork among them. Its children are found by their first tokens."""

    __slots__ = ("children", "ends", "ends_prompt", "ids")

    def __init__(self, ids: Ids) -> None:
        self.ids = ids
        self.children: dict[int, _Node] = {}
        self.ends: list[int] = []  # the sequences that end with its last token
        self.ends_prompt = False

    def ends_segment(self, length: int) -> bool:
        """Whether a segment that would have `length` tokens ends here.

        A prompt always ends one, however short it is. Each segment is spread over an SP group on its own, and so the
        targets of a short continuation are too.
        """
        return not self.children or self.ends_prompt or length * (len(self.children) - 1) >= WORTH_A_SEGMENT


class Trie:
    """The examples' sequences, which are numbered in the order given. It holds views of their tokens' keys."""

    def __init__(self, examples: Iterable[Example]) -> None:
        self._roots: dict[int, _Node] = {}
        count = 0
        for example in map(Example.keyed, examples):
            below = self._roots
            if len(example.prompt):
                prompt = _insert(below, example.prompt)
                prompt.ends_prompt, below = True, prompt.children
            for continuation in example.continuations:
                last = _insert(below, continuation.ids) if len(continuation.ids) else prompt
                last.ends.append(count)
                count += 1

    def order(self) -> Iterator[tuple[int, int]]:
        """Each sequence's number, depth first, and how many tokens it has in common with the one before."""
        waiting, common = [(node, 0) for node in reversed(self._roots.values())], 0
        while waiting:
            node, start = waiting.pop()
            common, end = min(common, start), start + len(node.ids)
            for number in node.ends:
                yield number, common
                common = end
            if node.children:
                waiting += [(child, end) for child in reversed(node.children.values())]

    def stretches(self) -> list[Stretch]:
        """The segments that are worth having, each after its parent.

        The tokens before a fork that does not pay go to each of its branches.
        """
        found: list[Stretch] = []
        # Each node waits with the stretch that it would continue, as that stretch's fields.
        waiting: list[tuple[_Node, tuple[Ids, ...], int, int, tuple[tuple[int, int], ...]]]
        waiting = [(node, (), 0, -1, ()) for node in reversed(self._roots.values())]
        while waiting:
            node, parts, length, parent, ends = waiting.pop()
            parts, length = (*parts, node.ids), length + len(node.ids)
            if node.ends:
                ends += tuple([(number, length) for number in node.ends])
            if node.ends_segment(length):
                found.append(Stretch(parts, length, parent, ends))
                parts, length, parent, ends = (), 0, len(found) - 1, ()
            for child in node.children.values():
                waiting.append((child, parts, length, parent, ends))
                ends = ()  # one of the copies is enough to end in
        return found

    def size(self) -> int:
        """The tokens in all of its stretches."""
        size, waiting = 0, [(node, 0) for node in self._roots.values()]
        while waiting:
            node, length = waiting.pop()
            length += len(node.ids)
            if node.ends_segment(length):
                size, length = size + length, 0
            for child in node.children.values():
                waiting.append((child, length))
        return size


def trie_size(examples: Sequence[Example]) -> int:
    """The tokens that the examples take as one trie: at most each prompt once, and all continuations."""
    if len(examples) == 1 == len(examples[0].continuations):  # the packer asks this of every sequence
        return len(examples[0].prompt) + len(examples[0].continuations[0].ids)
    return Trie(examples).size()


def common_length(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
    """How many tokens two sequences have in common from their start."""
    start, end, look = 0, min(len(first), len(second)), _FIRST_LOOK
    while start < end:
        stop = min(start + look, end)
        differs = first[start:stop] != second[start:stop]
        if differs[place := int(differs.argmax())]:
            return start + place
        start, look = stop, 2 * look
    return end


def _insert(children: dict[int, _Node], ids: Ids) -> _Node:
    """Adds a path of one token or more below these children, and gives the node that ends with its last token."""
    while (node := children.get(token := ids.item(0))) is not None:
        common = common_length(node.ids, ids)
        if common < len(node.ids):
            lower, node = node, _Node(node.ids[:common])
            lower.ids = lower.ids[common:]
            node.children[lower.ids.item(0)], children[token] = lower, node
        if common == len(ids):
            return node
        children, ids = node.children, ids[common:]
    node = children[token] = _Node(ids)
    return node


# These two decide the order of `sampler=grouped`, which a resumed run must find again.
BLOCK = 32  # tokens under one hash
_WEIGHTS = np.full(BLOCK, 0x9E3779B97F4A7C15, np.uint64).cumprod()

Places = NDArray[np.int64]


class PrefixOrder(NamedTuple):
    """Rows in an order in which all that start alike are neighbours, as the leaves of their trie are."""

    rows: Places
    shared: Places  # the tokens that each has in common with the one before, in whole blocks


def block_hashes(ids: Ids) -> NDArray[np.uint32]:
    """A hash of each whole block of a sequence."""
    blocks = ids[: len(ids) - len(ids) % BLOCK].reshape(-1, BLOCK)
    return (blocks.astype(np.uint64) @ _WEIGHTS >> np.uint64(32)).astype("<u4")


def sort_by_prefix(hashes: NDArray[np.uint32], starts: Places, blocks: Places) -> PrefixOrder:
    """Sorts rows by their first block, then those that tie by their second, and so on.

    A row has so many `blocks` among the `hashes`, from its place in `starts` on. It is looked at only while it ties.
    """
    rows, shared = np.arange(len(blocks)), np.zeros(len(blocks), np.int64)
    tied, ties = rows.copy(), shared.copy()  # places in `rows`, and the tie that each is in
    for depth in itertools.count():
        if not len(tied):
            break
        going_on = blocks[rows[tied]] > depth
        keys = ties << 33 | going_on.astype(np.int64) << 32
        keys[going_on] |= hashes[starts[rows[tied[going_on]]] + depth]
        order = keys.argsort(kind="stable")
        rows[tied], keys = rows[tied[order]], keys[order]
        as_before = np.append(False, keys[1:] == keys[:-1]) & going_on[order]
        shared[tied[as_before]] += BLOCK
        still = as_before | np.append(as_before[1:], False)
        tied, ties = tied[still], np.cumsum(~as_before)[still]
    return PrefixOrder(rows, shared)
