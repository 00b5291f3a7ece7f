"""Samplers: the order of one epoch's examples, as a pure function of data, seed and epoch; or a class with state."""

import bisect
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.data.dataset import Dataset
from framework.errors import UserError
from framework.plugin import BelowOne, NonNegative, PositiveInt

# A prefix is long if it is this share of its rows. A shorter one is not worth making the rows of a step more alike.
_LONG = 1 / 16

Group = list[int]  # rows that should stay together


def sequential(dataset: Dataset, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.arange(len(dataset))


def shuffled(dataset: Dataset, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(len(dataset))


def weighted(dataset: Dataset, seed: int, epoch: int, weights: list[NonNegative] | None = None) -> NDArray[np.int64]:
    """Each source fills its weight's share of an epoch, and repeats no row before it has given them all."""
    return _mixed(dataset, seed, epoch, _parts(dataset, weights))


def weighted_tokens(
    dataset: Dataset, seed: int, epoch: int, weights: list[NonNegative] | None = None
) -> NDArray[np.int64]:
    """As `weighted`, but the shares are of the tokens that are trained; online, of the prompts' tokens."""
    trained = dataset.measure("trained")
    sources = np.split(trained if trained.any() else dataset.measure("prompt"), np.cumsum(dataset.source_sizes)[:-1])
    means = [own.mean() if len(own) else 1 for own in sources]
    if not all(means):
        raise UserError(f"source {means.index(0) + 1} of data.path has no prompts to count; use sampler=weighted")
    return _mixed(dataset, seed, epoch, _parts(dataset, weights) / means)


def _parts(dataset: Dataset, weights: list[float] | None) -> NDArray[np.float64]:
    sizes = dataset.source_sizes
    parts = np.array([1.0] * len(sizes) if weights is None else weights, float)
    if len(parts) != len(sizes):
        raise UserError(f"sampler.weights has {len(parts)} values for {len(sizes)} sources in data.path; give one each")
    if not parts.any():
        raise UserError("sampler.weights are all 0; give some source a weight")
    return parts


# What these are on a stream: whether its rows are shuffled, and the weights by which each row's source is drawn.
vars(sequential)["on_stream"] = lambda dataset: (False, None)
vars(shuffled)["on_stream"] = lambda dataset: (True, None)
vars(weighted)["on_stream"] = lambda dataset, weights=None: (True, _parts(dataset, weights).tolist())


def _mixed(dataset: Dataset, seed: int, epoch: int, parts: NDArray[np.float64]) -> NDArray[np.int64]:
    """An epoch whose rows come from the sources in these proportions."""
    sizes = dataset.source_sizes
    counts = np.diff(np.round(np.cumsum([0, *parts]) / parts.sum() * len(dataset))).astype(int)

    drawn, first = [], 0
    for source, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        if parts[source] and not (size and count):
            raise UserError(
                f"source {source + 1} of data.path would give no row to an epoch; raise its weight, or set it to 0"
            )
        if count:
            # A source is one endless run of shuffled passes, of which each epoch takes the next stretch.
            passes, positions = np.divmod(np.arange(epoch * count, (epoch + 1) * count), size)
            numbers = range(passes[0], passes[-1] + 1)
            orders = np.stack(
                [np.random.default_rng([seed, number, source + 1]).permutation(size) for number in numbers]
            )
            drawn.append(first + orders[passes - passes[0], positions])
        first += size
    return np.random.default_rng([seed, epoch]).permutation(np.concatenate(drawn))


class Unsolved:
    """Goes through the rows shuffled, again and again, and passes over those that are always solved.

    A row is solved if all its scored samples reached `solved_reward`, the last `patience` times that it was drawn. It
    still comes with the chance `revisit`, in case the model has forgotten it. Solved rows also fill a short batch.
    """

    goes_by_solved = True  # so `observe` gets the scores of `eval.pass_function`, and not the sums of all rewards

    def __init__(
        self,
        dataset: Dataset,
        seed: int,
        solved_reward: float = 1.0,
        patience: PositiveInt = 1,
        revisit: BelowOne = 0.1,
    ) -> None:
        self._seed, self._solved_reward, self._patience, self._revisit = seed, solved_reward, patience, revisit
        self._streaks = np.zeros(len(dataset), np.int32)
        self._passes, self._left = 0, np.zeros(0, np.int64)  # the rows that this pass has still to give

    def next_batch(self, size: int) -> list[int]:
        while len(self._left) < size:
            draw = np.random.default_rng([self._seed, self._passes])
            wanted = (self._streaks < self._patience) | (draw.random(len(self._streaks)) < self._revisit)
            order = draw.permutation(len(self._streaks))
            order = order[~np.isin(order, self._left)]
            # Solved rows go last, and only as many as a whole batch needs.
            count = max(int(wanted[order].sum()), size - len(self._left))
            self._left = np.concatenate([self._left, order[np.argsort(~wanted[order], kind="stable")][:count]])
            self._passes += 1
        batch, self._left = self._left[:size], self._left[size:]
        return list(batch.tolist())

    def observe(self, index: int, rewards: Sequence[float | None]) -> None:
        if scored := [reward for reward in rewards if reward is not None]:
            self._streaks[index] = self._streaks[index] + 1 if min(scored) >= self._solved_reward else 0

    def state_dict(self) -> dict[str, Any]:
        return {"streaks": self._streaks, "passes": self._passes, "left": self._left}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._streaks, self._passes, self._left = state["streaks"].copy(), state["passes"], state["left"]


def grouped(dataset: Dataset, seed: int, epoch: int) -> NDArray[np.int64]:
    """Shuffled, but rows with a long common prefix stay in the same step, as far as a step holds them.

    It goes up the rows' trie from the leaves. At each fork, the groups that came from below fill as many steps as they
    can, and the rows that are left go on up as one group. Take steps of 4 rows, and three stories under one system
    prompt, with 10, 3 and 3 questions. The first story fills two steps, with any 8 of its questions. Groups of 2, 3 and
    3 then meet at the system prompt, where each 3 takes one row of the 2. At last the four steps are shuffled.
    """
    draw = random.Random(f"{seed} {epoch}")
    order, lengths, size = dataset.prefix_order, dataset.measure("longest"), dataset.batch_size
    common = order.shared[1:].min() if len(order.rows) > 1 else 0  # what all rows share is no reason to group any
    tokens_before = np.append(0, np.cumsum(lengths[order.rows] - common, dtype=np.int64))
    depths = np.append(order.shared[1:] - common, 0)  # of the fork between each row and the next

    steps: list[Group] = []
    groups: list[Group] = []  # those that wait at a fork, the deepest fork's last
    forks = [(0, 0, 0)]  # from the root down: a fork's depth, its first row, and its first place in `groups`
    for place, (row, next_depth) in enumerate(zip(order.rows.tolist(), depths.tolist(), strict=True)):
        first_row, first_group = place, len(groups)
        groups.append([row])
        while forks[-1][0] > next_depth:
            depth, first_row, first_group = forks.pop()
            if depth * (place + 1 - first_row) >= _LONG * (tokens_before[place + 1] - tokens_before[first_row]):
                *full, rest = _filled(groups[first_group:], size, draw)
                steps += full
                groups[first_group:] = [rest] if rest else []
        if forks[-1][0] < next_depth:
            forks.append((next_depth, first_row, first_group))
    *full, rest = _filled(groups, size, draw)
    steps += full
    draw.shuffle(steps)
    return np.fromiter(itertools.chain(*steps, rest), np.int64, len(order.rows))


def _filled(groups: list[Group], size: int, draw: random.Random) -> Iterator[Group]:
    """The full steps that the groups make, and last the rows that are left, which may be none."""
    draw.shuffle(groups)
    waiting, step = _Waiting(groups), Group()
    while waiting.sizes:
        step += waiting.take(size - len(step))
        if len(step) == size:
            yield step
            step = []
    yield step


class _Waiting:
    """Shuffled groups that wait for a step, kept by their sizes."""

    def __init__(self, groups: list[Group]) -> None:
        self._by_size: dict[int, list[Group]] = {}
        self.sizes: list[int] = []  # those that some group has, ascending
        self._by_chance = map(len, groups)
        for group in groups:
            self._add(group)

    def take(self, room: int) -> Group:
        """Rows for a step with this much room.

        They are any group while there is ample room, and then the largest that fits. If none does, the smallest is cut.
        """
        size = self.sizes[max(bisect.bisect(self.sizes, room) - 1, 0)]
        if len(self.sizes) > 1 and room >= 2 * self.sizes[-1]:
            size = next(filter(self._by_size.get, self._by_chance), size)
        group = self._by_size[size].pop()
        if not self._by_size[size]:
            self.sizes.remove(size)
        if size > room:
            self._add(group[room:])
        return group[:room]

    def _add(self, group: Group) -> None:
        alike = self._by_size.setdefault(len(group), [])
        if not alike:
            bisect.insort(self.sizes, len(group))
        alike.append(group)
