"""What is planned: the packs of a run's steps, found by running the real packer on a sample of them, and the hardware.

`Setup` joins both with the models' shapes and a config, and is all that an estimate reads. `epoch_tokens` runs the
packer in the same way for `task=inspect`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, AutoModel

from framework.config import Config
from framework.config.model import PeftConfig
from framework.config.registry import plugin_models
from framework.data.dataset import Dataset
from framework.data.example import Continuation, Example
from framework.data.order import RowOrder
from framework.errors import UserError
from framework.model.source import ModelSource
from framework.packing.collator import PAD, Collator, with_prompts
from framework.packing.packer import Packer, pack_budget
from framework.parallel.forest import Forest, Segment
from framework.planning.shape import ModelShape
from framework.training.job import Job, teacher_sources
from framework.training.objective import Objective

_SAMPLED_STEPS = 4
# A large step is packed in proportion: to about this many groups, and with rows for at most this many packs each.
_SAMPLED_GROUPS, _SAMPLED_PACKS = 4, 8
MOST_ROWS, _MOST_TOKENS = 10_000, 200_000_000  # of a larger epoch, about this much is counted
USABLE_SHARE = 0.9  # of a GPU; the rest goes to CUDA's context, NCCL's buffers and the gaps in the allocator's pool


@dataclass(frozen=True)
class PackSize:
    """One pack, over all ranks of its SP group."""

    tokens: int
    targets: int
    spans: tuple[tuple[int, int], ...]  # for each segment, its first position and the one past its last

    @classmethod
    def of(cls, forest: Forest, targets: int) -> "PackSize":
        start, end, _, first = forest.table
        return cls(forest.size, targets, tuple(zip(first.tolist(), (first + end - start).tolist(), strict=True)))

    def pairs(self, window: int | None) -> float:
        """The query-key pairs of one attention layer."""

        def before(position: int) -> float:
            growing = min(position, window or position)
            return growing * growing / 2 + (position - growing) * growing

        return sum(before(end) - before(start) for start, end in self.spans)


@dataclass(frozen=True)
class PackedStep:
    """The packs that one SP group runs in a step."""

    largest: PackSize  # the most tokens, and the most targets, of any pack
    packs: tuple[PackSize, ...]  # the slowest pack of each round, over the sampled steps
    repeats: float  # how many times those packs make one step


@dataclass(frozen=True)
class Workload:
    """Some of a run's steps, as examples. Online, every sample is taken to be as long as it may be."""

    objective: Objective
    steps: Sequence[Sequence[Example]]
    heaviest: Sequence[Example]  # a step of the longest rows, which decides memory and not time
    longest_example: int  # as `pack_budget` takes it
    description: str
    collator: Callable[[int], Collator]
    streamed: bool  # its rows are not all known ahead
    _packed: dict[tuple[int, ...], PackedStep] = field(default_factory=dict)

    @classmethod
    def of_data(cls, job: Job, sample_tokens: int | None = None) -> "Workload":
        """The job's own rows. Online, a sample has `sample_tokens`, or as many as a rollout may have."""
        config, train, order = job.config, job.splits.train, job.order()
        steps = [order.batch(number) for number in range(min(_SAMPLED_STEPS, order.batches_per_epoch))]
        longest = np.argsort(-train.measure("distinct"), kind="stable")[: config.train.batch_size]
        heaviest = [train[int(index)] for index in longest]
        streamed, collator = bool(job.splits.streamed), job.plugin("collator", "collators", 1)
        rows = "the stream's first rows" if streamed else "the data's rows"
        description = f"{rows}, of which the largest has {train.longest:,} distinct tokens"
        if job.objective.online:
            lengths = [sample_tokens or config.rollout_tokens] * config.algo.num_generations
            heaviest, *steps = (
                [replace(e, continuations=_continuations(lengths, n)) for n, e in enumerate(step)]
                for step in (heaviest, *steps)
            )
            description += f", each with {len(lengths)} samples of {lengths[0]:,}"
        return cls(job.objective, steps, heaviest, train.longest, description, collator, streamed)

    @classmethod
    def of_length(
        cls, tokens: int, config: Config, objective: Objective, collator: Callable[[int], Collator]
    ) -> "Workload":
        """Made-up rows, in which every sequence has `tokens` tokens."""
        prompt, lengths = 1, [tokens - 1]
        description = f"sequences of {tokens:,} tokens, all trained"
        if objective.paired:
            prompt, lengths = tokens // 2, [tokens - tokens // 2] * 2
            description = f"pairs of {tokens:,} tokens a side, of which half are the shared prompt"
        elif objective.online and config.env.episodes:
            lengths *= config.algo.num_generations
            description = f"groups of {len(lengths)} episodes of {tokens:,} tokens, which share nothing"
        elif objective.online:
            prompt, lengths = tokens - config.rollout_tokens, [config.rollout_tokens] * config.algo.num_generations
            description = f"prompts of {prompt:,} tokens, each with {len(lengths)} samples of {lengths[0]:,}"
        if min(prompt, *lengths) < 1:
            room = f"generation.max_new_tokens={lengths[0]}" if prompt < 1 and objective.online else "a completion"
            raise UserError(f"task.tokens={tokens} leaves no room for a prompt beside {room}; raise it")
        rows = [Example(n, _filled(n, prompt), _continuations(lengths, n)) for n in range(config.train.batch_size)]
        longest = prompt + sum(lengths) * (not objective.online)
        return cls(objective, [rows], rows, longest, description, collator, config.data.streaming is True)

    def has_live_reference(self, config: Config) -> bool:
        """Whether a reference scores each step as it comes."""
        return self.objective.reference and config.reference_is_live(self.objective.online or self.streamed)

    def packed(self, config: Config, degree: int, groups: int, hidden: int) -> PackedStep:
        """The work of one of `groups` SP groups of `degree` ranks."""
        budget = pack_budget(config, self.longest_example, self.objective.online, degree, "cuda")
        if (key := (budget, degree, groups)) not in self._packed:
            rows = len(self.heaviest)
            sampled_groups = min(groups, max(_SAMPLED_GROUPS, min(math.ceil(groups / rows), 32)))
            packer = Packer(self.collator(degree), budget, sampled_groups, 6 * hidden)
            (worst, _), *sampled = (self._rounds(step, packer, groups) for step in (self.heaviest, *self.steps))
            rounds = [packs for its_rounds, _ in sampled for packs in its_rounds]
            every = [pack for packs in (*worst, *rounds) for pack in packs]
            self._packed[key] = PackedStep(
                largest=PackSize(max(pack.tokens for pack in every), max(pack.targets for pack in every), ()),
                packs=tuple(max(packs, key=lambda pack: pack.tokens) for packs in rounds),
                repeats=float(np.mean([repeats for _, repeats in sampled])) / len(sampled),
            )
        return self._packed[key]

    def _rounds(self, step: Sequence[Example], packer: Packer, groups: int) -> tuple[list[list[PackSize]], float]:
        """The rounds of a step's first rows, and how many times over the whole step has that work for a group."""
        share = step[: math.ceil(len(step) * packer.groups / groups)]
        sizes = itertools.accumulate(packer.collator.size([example]) for example in share)
        count = 1 + sum(size < _SAMPLED_PACKS * packer.groups * packer.budget for size in sizes)
        rounds = packer.packs(share[:count], self.objective.keep_whole, self.objective.prompt)
        sized = [[self._size(pack.examples, packer.collator) for pack in packs if pack.pieces] for packs in rounds]
        return sized, len(share) / len(share[:count])

    def _size(self, examples: Sequence[Example], collator: Collator) -> PackSize:
        forest = Forest(tuple(Segment(*segment) for segment in collator.arrange(with_prompts(examples)).segments))
        targets = sum(int(np.count_nonzero(c.trained)) for e in examples for c in e.continuations)
        targets += self.objective.prompt * sum(example.prompt_targets for example in examples)
        return PackSize.of(forest, targets)


def _continuations(lengths: Sequence[int], row: int) -> tuple[Continuation, ...]:
    """Made-up continuations, which share nothing with each other or with those of another row."""
    trained = np.ones(max(lengths), bool)
    return tuple(
        Continuation(_filled(number, length), trained[:length])
        for number, length in enumerate(lengths, row * len(lengths))
    )


def _filled(token: int, length: int) -> np.ndarray:
    """Ids that take no memory, and that differ from those of another `token`."""
    return np.broadcast_to(np.int32(token), length)


@dataclass(frozen=True)
class Hardware:
    """The GPUs of a run, with one rank on each."""

    gpus: int
    gpus_per_node: int
    gpu_bytes: float

    def __str__(self) -> str:
        return f"{self.gpus} GPU{'s' * (self.gpus > 1)} of {self.gpu_bytes / 2**30:.3g} GiB"

    @property
    def usable_bytes(self) -> float:
        """What a rank's tensors may take."""
        return USABLE_SHARE * self.gpu_bytes

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.gpus_per_node)


@dataclass(frozen=True)
class Setup:
    """One run in one layout."""

    config: Config
    hardware: Hardware
    workload: Workload
    shape: ModelShape
    reference: ModelShape | None  # a second model that stays in memory to score with, if there is one
    plugin_parameters: int  # of the models that rewards and the back end load
    itemsize: int  # bytes of one number in the model's dtype
    teachers: tuple[ModelShape, ...] = ()

    @classmethod
    def of(
        cls,
        config: Config,
        hardware: Hardware,
        workload: Workload,
        source: ModelSource,
        dtype: torch.dtype,
        added_tokens: bool,
    ) -> "Setup":
        """With `added_tokens`, an adapter trains the embeddings too."""
        objective, path = workload.objective, config.reference.path
        shape, reference = ModelShape.of(source, config.peft, added_tokens), None
        if workload.has_live_reference(config) and path is not None:
            reference = ModelShape.of(ModelSource.describe(config.model, path, "reference.path"), PeftConfig())
        elif workload.has_live_reference(config) and not config.reference_in_policy:
            reference = shape
        others = sum(map(_parameters, plugin_models(config).values())) if objective.online else 0
        teachers = tuple(ModelShape.of(teacher, PeftConfig()) for teacher in teacher_sources(config).values())
        return cls(config, hardware, workload, shape, reference, others, dtype.itemsize, teachers)

    @property
    def teacher_itemsize(self) -> int:
        dtype = self.config.teacher.dtype
        return self.itemsize if dtype == "auto" else int(getattr(torch, dtype).itemsize)

    @property
    def degree(self) -> int:
        return self.config.sp.degrees(self.hardware.gpus)[0]

    @property
    def ulysses_degree(self) -> int:
        return self.config.sp.degrees(self.hardware.gpus)[1]

    @property
    def scoring_passes(self) -> float:
        """Forward passes without gradient over each step's rows: the reference's, the old policy's and a teacher's."""
        algo, objective = self.config.algo, self.workload.objective
        rescored = objective.online and (algo.steps_per_generation > 1 or objective.sample_kl)
        taught = max((teacher.parameters / self.shape.parameters for teacher in self.teachers), default=0)
        return self.workload.has_live_reference(self.config) + rescored + taught

    @property
    def rank_tokens(self) -> int:
        """A rank's share of the largest pack's tokens."""
        return -(-self.step.largest.tokens // self.degree)

    @property
    def rank_targets(self) -> int:
        return -(-self.step.largest.targets // self.degree)

    @cached_property
    def step(self) -> PackedStep:
        return self.workload.packed(self.config, self.degree, self.hardware.gpus // self.degree, self.shape.hidden)


def _parameters(path: str) -> int:
    with torch.device("meta"):
        return int(AutoModel.from_config(AutoConfig.from_pretrained(path)).num_parameters())


class EpochTokens(NamedTuple):
    """The tokens of a run's first epoch."""

    computed: int  # the sum of the metric `tokens`
    unshared: int  # with every sequence on its own
    steps: int
    counted: int  # steps. If these are not all, `computed` is scaled up from them

    @property
    def share(self) -> float:
        return self.computed / self.unshared


def epoch_tokens(dataset: Dataset, order: RowOrder, packer: Packer, objective: Objective) -> EpochTokens:
    """Counts the first epoch of an offline run: all of its steps, or a random sample of them if it is large."""
    rows, steps = order.indices(0), order.batches_per_epoch
    prompts, sides, tokens = (dataset.measure(n)[rows].astype(np.int64) for n in ("prompt", "continuations", "tokens"))
    unshared = np.add.reduceat(tokens + prompts * (sides - 1), np.arange(0, len(rows), order.batch_size))
    wanted = math.ceil(steps * min(MOST_ROWS / len(rows), _MOST_TOKENS / unshared.sum()))
    counted = np.random.default_rng(0).permutation(steps)[: max(wanted, _SAMPLED_STEPS)]

    computed = 0
    for step in counted.tolist():
        for packs in packer.packs(order.batch(step), objective.keep_whole, objective.prompt):
            arranged = (packer.collator.arrange(with_prompts(pack.examples)) for pack in packs if pack.pieces)
            computed += sum(int(np.count_nonzero(arrangement.ids != PAD)) for arrangement in arranged)
    total = int(unshared.sum())
    return EpochTokens(computed * total // int(unshared[counted].sum()), total, steps, len(counted))
