"""What is planned: the packs of a run's steps, found by running the real packer on a sample of them, and the hardware.

`Setup` joins both with the models' shapes and a config, and is all that an estimate reads. `epoch_tokens` runs the
packer in the same way for `task=inspect`.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModel

from framework.config import Config, registry
from framework.config.further import about_further_loss, further_config
from framework.config.model import PeftConfig
from framework.config.plays import Plays
from framework.config.section import bind_options
from framework.data.dataset import Dataset
from framework.data.example import Continuation, Example
from framework.data.order import RowOrder
from framework.data.tokenize.lengths import sequence_length
from framework.errors import UserError
from framework.model.activations import chunk_tokens
from framework.model.source import ModelSource
from framework.online.checks import vllm_for_auto
from framework.online.generation import Unsuitable
from framework.packing.collator import PAD, Collator, with_prompts
from framework.packing.packer import Packer, pack_budget
from framework.parallel.forest import Forest, Segment
from framework.parallel.mesh import Mesh, RankGroup
from framework.planning.shape import LayerShape, ModelShape
from framework.training.job import Job, teacher_sources
from framework.training.kernel_choice import tiled_reasons
from framework.training.objective import Objective
from framework.training.teachers import TeacherPrompts, as_teacher_reads

_SAMPLED_STEPS, _SAMPLED_SEQUENCES = 4, 256  # whichever is reached first
# A large step is packed in proportion: to about this many groups, and with rows for at most this many packs each.
_SAMPLED_GROUPS, _SAMPLED_PACKS = 4, 8
MOST_ROWS, _MOST_TOKENS = 10_000, 200_000_000  # of a larger epoch, about this much is counted
USABLE_SHARE = 0.9  # of a GPU; the rest goes to CUDA's context, NCCL's buffers and the gaps in the allocator's pool


@dataclass(frozen=True, eq=False)
class PackSize:
    """One pack, over all ranks of its SP group."""

    tokens: int
    targets: int
    spans: NDArray[np.int64]  # [2, segments]: each one's first position, and the one past its last
    trees: NDArray[np.int64] | None  # [segments]: the number of each one's tree; None for padded rows
    forks: bool
    pictures: tuple[int, ...] = ()  # the placeholders of each that its busiest rank encodes, the largest first

    @classmethod
    def of(cls, forest: Forest, targets: int, rows: int = 1) -> "PackSize":
        start, end, parent, first = forest.table.numpy()
        trees, forks = forest.trees.numpy() if rows == 1 else None, int(forest.leaves.sum()) > int((parent < 0).sum())
        return cls(forest.size, targets, np.stack([first, first + end - start]), trees, forks)

    def pairs(self, window: int | None) -> NDArray[np.float64]:
        """Each segment's query-key pairs in one attention layer."""
        growing = np.minimum(self.spans, window or self.spans)
        before = growing * (self.spans - growing / 2)
        return before[1] - before[0]

    def fetched(self, window: int | None, degree: int, pairs_per_token: float) -> tuple[float, float]:
        """Under `sp=adaptive`, about how many keys the busiest rank is sent in a layer, and by how many ranks.

        A tree is taken to be spread until its parts cost half of a rank's work, so that the rest can even them out.
        Under a window, a rank needs only the keys before each of its two pieces of a segment.
        """
        if self.trees is None:  # they keep zigzag's layout
            return self.tokens * (1 - 1 / degree), degree - 1
        tokens = np.bincount(self.trees, self.spans[1] - self.spans[0])
        costs = pairs_per_token * tokens + np.bincount(self.trees, self.pairs(None))
        ranks = np.clip(2 ** np.ceil(np.log2(2 * degree * costs / costs.sum())), 1, degree)
        keys = np.minimum(tokens * (ranks - 1), 2 * ranks * np.bincount(self.trees) * (window or math.inf))
        return max(keys.sum() / degree, (keys / ranks).max()), ranks.max() - 1


@dataclass(frozen=True, eq=False)
class PackedStep:
    """The packs that one SP group runs in a step."""

    most_tokens: int  # that a pack of the run may have
    most_targets: int
    most_pictures: tuple[int, ...]
    packs: tuple[PackSize, ...]  # the slowest pack of each round, over the sampled steps
    repeats: float  # how many times those packs make one step
    one_round: bool  # is enough for any step, so a higher budget would change nothing
    _columns: dict[Hashable, NDArray[np.float64]] = field(default_factory=dict)

    @property
    def outline(self) -> Hashable:
        """What differs between two ways to pack the same steps."""
        return self.most_tokens, len(self.packs), self.repeats

    def each(self, key: Hashable, measure: Callable[[PackSize], Any]) -> NDArray[np.float64]:
        """A measure of every pack, [..., packs]. It is kept under `key`, since thousands of layouts ask for it."""
        if key not in self._columns:
            self._columns[key] = np.array([measure(pack) for pack in self.packs], float).T
        return self._columns[key]


class Sampled(NamedTuple):
    """What the generator is asked for at once, by all ranks."""

    prompts: int
    prompt_tokens: int  # of the longest
    samples: int  # for each prompt
    new_tokens: int

    @classmethod
    def in_evaluations(cls, plays: Plays, prompt_tokens: int) -> list["Sampled"]:
        """One for each evaluation set that is sampled."""
        found = []
        for config in (play.config for play in plays.sets.values()):
            own, new = config.eval, max(config.rollout_tokens, config.eval.max_new_tokens or 0)
            found.append(cls(own.batch_size or config.train.batch_size, prompt_tokens, own.num_generations or 1, new))
        return found


class OwnPrompts(NamedTuple):
    """What a teacher reads that has prompts of its own."""

    tokens: float  # for each of the policy's
    work: float  # of a pass, as a multiple of one over the policy's tokens
    longest: int  # sequence

    @classmethod
    def of(cls, job: Job, rows: Sequence[Example]) -> "OwnPrompts | None":
        """None if these rows give it none. Only `task=plan` calls `teacher.prompt`, as the samples are made up."""
        if not (job.objective.teacher and job.config.teacher.named):
            return None
        if job.config.task.name == "plan" or not job.config.teacher.prompt:
            with suppress(UserError):  # the function may need a real sample
                rows = TeacherPrompts(job, RankGroup(), lambda _: None).added(rows, job.objective)
        if not any(c.teacher_prompt for row in rows for c in row.continuations):
            return None
        packer = job.packer(Mesh(torch.device("cpu")))
        theirs = [as_teacher_reads(row, c) for row in rows for c in row.continuations if c.trained.any()]
        tokens, ours = (packer.collator.size(with_prompts(_keyed(own))) for own in (theirs, rows))
        longest, our_longest = (max(map(sequence_length, own)) for own in (theirs, rows))
        return cls(tokens / ours, packer.cost(tokens, longest) / packer.cost(ours, our_longest), longest)

    def pack_tokens(self, setup: "Setup") -> float:
        """Each of the policy's packs is packed anew, with room for two of the longest sequences."""
        return max(min(self.tokens * setup.step.most_tokens, max(setup.budget, 2 * self.longest)), self.longest)


@dataclass(frozen=True)
class Workload:
    """Some steps of one loss, as examples. Online, every sample is taken to be as long as it may be."""

    objective: Objective
    steps: Sequence[Sequence[Example]]
    heaviest: Sequence[Example]  # a step of the longest rows, which decides memory and not time
    longest_example: int  # as `pack_budget` takes it
    description: str
    collator: Callable[[int], Collator]
    streamed: bool  # its rows are not all known ahead
    uneven: bool  # its steps differ in size
    live_reference: bool  # a reference scores each step as it comes
    sampled: Sequence[Sampled]  # for training, and for each evaluation set
    further: Sequence["Workload"]  # the losses of `algo.also`
    sees: bool = False  # pictures may come, so a vision tower is trained
    own_prompts: OwnPrompts | None = None
    _packed: dict[tuple[int, ...], PackedStep] = field(default_factory=dict)

    @classmethod
    def of_data(cls, job: Job, sample_tokens: int | None = None) -> "Workload":
        """The job's own rows. Online, a sample has `sample_tokens`, or as many as a rollout may have."""
        config, train, order = job.plays.widest, job.splits.train, job.order()
        sequences = config.train.batch_size * (config.algo.num_generations if job.objective.online else 1)
        count = min(_SAMPLED_STEPS, order.batches_per_epoch, math.ceil(_SAMPLED_SEQUENCES / sequences))
        longest = np.argsort(-(sizes := train.measure("distinct")), kind="stable")[: config.train.batch_size]
        batches = [[train[int(index)] for index in longest], *(list(order.batch(n)) for n in range(count))]
        streamed, collator = bool(job.splits.streamed), job.plugin("collator", "collators", 1)
        rows = "the stream's first rows" if streamed else "the data's rows"
        description = f"{rows}, of which the largest has {train.longest:,} distinct tokens"
        sampled = Sampled.in_evaluations(job.plays, max((x.longest for x in job.splits.eval.values()), default=0))
        if job.objective.online:
            lengths = [sample_tokens or config.rollout_tokens] * config.algo.num_generations
            batches = [[replace(e, continuations=_continuations(lengths, n)) for n, e in enumerate(b)] for b in batches]
            description += f", each with {len(lengths)} samples of {lengths[0]:,}"
            sampled.append(_rollouts(config, max(len(example.prompt) for example in batches[0]), lengths))
        (heaviest, *steps), own_prompts = map(_keyed, batches), OwnPrompts.of(job, batches[0] + batches[1])
        uneven = streamed or job.objective.online or bool(sizes.min() < sizes.max())
        live = job.objective.reference and job.reference_is_live
        further = [replace(cls.of_data(own), live_reference=own.objective.reference) for own in job.further.values()]
        given = job.objective, steps, heaviest, train.longest, description, collator
        return cls(*given, streamed, uneven, live, sampled, further, job.trains_tower, own_prompts)

    @classmethod
    def of_length(cls, tokens: int, config: Config) -> "Workload":
        """Made-up rows, in which every sequence has `tokens` tokens."""
        objective, plugin = Objective.load(config.algo), registry.load("collators", config.collator.name, "collator")
        collator = partial(plugin, **bind_options(plugin, config.collator.options, "collator", skip=1))
        plays = Plays.of(config, objective.online)
        config, prompt, lengths = plays.widest, 1, [tokens - 1]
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
        further = []
        for name in config.algo.also:
            with about_further_loss(name):
                own = cls.of_length(tokens, further_config(config, name))
            further.append(replace(own, live_reference=own.objective.reference))
        streamed, compared = config.data.streaming is True, any(own.live_reference for own in further)
        live = objective.reference and config.reference_is_live(objective.online or streamed or compared)
        sampled = Sampled.in_evaluations(plays, tokens) + [_rollouts(config, prompt, lengths)] * objective.online
        given = objective, [rows], rows, prompt + sum(lengths) * (not objective.online), description, collator
        return cls(*given, streamed, objective.online, live, sampled, further)

    @cached_property
    def heaviest_tokens(self) -> list[int]:
        """The tokens of each row of the heaviest step, with its prompt counted once."""
        return [len(e.prompt) + sum(len(c.ids) for c in e.continuations) for e in self.heaviest]

    def packed(self, budget: int, degree: int, groups: int, hidden: int) -> PackedStep:
        """The work of one of `groups` SP groups of `degree` ranks."""
        if (key := (budget, degree, groups)) not in self._packed:
            rows = len(self.heaviest)
            sampled_groups = min(groups, max(_SAMPLED_GROUPS, min(math.ceil(groups / rows), 32)))
            packer = Packer(self.collator(degree), budget, sampled_groups, 6 * hidden)
            worst = self._rounds(self.heaviest, packer, degree, groups)
            sampled = [
                worst if step is self.heaviest else self._rounds(step, packer, degree, groups) for step in self.steps
            ]
            rounds = [packs for its_rounds, _ in sampled for packs in its_rounds]
            every = [pack for packs in (*worst[0], *rounds) for pack in packs]
            one_round = all(len(its_rounds) * repeats <= 1 for its_rounds, repeats in (worst, *sampled))
            tokens = max(pack.tokens for pack in every)
            # A step that is a little lighter than these may do with one round fewer, and fill its packs to the brim.
            most = max(tokens, budget) if self.uneven and not one_round else tokens
            self._packed[key] = PackedStep(
                most_tokens=most,
                most_targets=max(pack.targets for pack in every) * most // tokens,
                most_pictures=max((pack.pictures for pack in every), key=sum),
                packs=tuple(max(packs, key=lambda pack: pack.tokens) for packs in rounds),
                repeats=float(np.mean([repeats for _, repeats in sampled])) / len(sampled),
                one_round=one_round,
            )
        return self._packed[key]

    def _rounds(
        self, step: Sequence[Example], packer: Packer, degree: int, groups: int
    ) -> tuple[list[list[PackSize]], float]:
        """The rounds of a step's first rows, and how many times over the whole step has that work for a group."""
        share = step[: math.ceil(len(step) * packer.groups / groups)]
        sizes = itertools.accumulate(min(packer.collator.size([example]), packer.budget) for example in share)
        room = _SAMPLED_PACKS * packer.groups * packer.budget
        count = len(list(itertools.takewhile(lambda size: size <= room, sizes)))
        rounds = packer.packs(share[:count], self.objective.keep_whole, self.objective.prompt)
        sized = [
            [self._size(pack.examples, packer.collator, degree) for pack in packs if pack.pieces] for packs in rounds
        ]
        return sized, len(share) / len(share[:count])

    def _size(self, examples: Sequence[Example], collator: Collator, degree: int) -> PackSize:
        arranged = collator.arrange(with_prompts(examples))
        forest = Forest(tuple(Segment(*segment) for segment in arranged.segments))
        targets = sum(int(np.count_nonzero(c.trained)) for e in examples for c in e.continuations)
        targets += self.objective.prompt * sum(example.prompt_targets for example in examples)
        distinct = {key: picture.tokens for example in examples for key, picture in example.pictures.items()}
        dealt = tuple(sorted(distinct.values(), reverse=True)[::degree])
        return replace(PackSize.of(forest, targets, arranged.rows), pictures=dealt)


def _rollouts(config: Config, prompt_tokens: int, lengths: Sequence[int]) -> Sampled:
    return Sampled(config.train.batch_size * config.algo.steps_per_generation, prompt_tokens, len(lengths), lengths[0])


def _keyed(examples: Iterable[Example]) -> list[Example]:
    """The examples as a collator gets them, so that their streams are hashed once however often they are packed."""
    return [example.keyed() for example in examples]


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
    network_gbps: float  # from one node to the others
    usable_share: float = USABLE_SHARE

    def __str__(self) -> str:
        return f"{self.gpus} GPU{'s' * (self.gpus > 1)} of {self.gpu_bytes / 2**30:.3g} GiB"

    @property
    def usable_bytes(self) -> float:
        """What a rank's tensors may take."""
        return self.usable_share * self.gpu_bytes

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
    teachers: tuple[ModelShape, ...] = ()  # one that is the policy, or follows it, is `shape` itself
    least_budget: int = 0  # what the step's other losses need of a pack

    @classmethod
    def of_job(cls, job: Job, hardware: Hardware, dtype: torch.dtype, sample_tokens: int | None = None) -> "Setup":
        workload = Workload.of_data(job, sample_tokens)
        return cls.of(job.plays, hardware, workload, job.source, dtype, bool(job.vocabulary.added_ids))

    @classmethod
    def of(
        cls,
        plays: Plays,
        hardware: Hardware,
        workload: Workload,
        source: ModelSource,
        dtype: torch.dtype,
        added_tokens: bool,
    ) -> "Setup":
        """With `added_tokens`, an adapter trains the embeddings too."""
        config = plays.widest
        if workload.sampled and config.generation.name == "auto":
            with suppress(Unsuitable):
                config = replace(config, generation=vllm_for_auto(config))
        tiled, reference = tiled_reasons(source, config, dtype), None
        shape = ModelShape.of(source, config.peft, added_tokens, config.model.freeze, workload.sees, tiled)
        if any(own.live_reference for own in (workload, *workload.further)):
            if (path := config.reference.path) is not None:
                reference = ModelShape.of(ModelSource.describe(config.model, path, "reference.path"), PeftConfig())
            elif not (config.reference_in_policy or config.reference.moves):
                reference = shape
        loaded = {entry for play in plays.used for entry in registry.plugin_models(play.config).items()}
        others = sum(_parameters(path) for _, path in loaded)
        teachers = tuple(ModelShape.of(teacher, PeftConfig()) for teacher in teacher_sources(config).values())
        teachers += (shape,) * bool(config.teacher.from_policy)
        return cls(config, hardware, workload, shape, reference, others, dtype.itemsize, teachers)

    @property
    def parts(self) -> tuple["Setup", ...]:
        """One for each loss of a step. They run one after another, on the same models and with the same budget."""
        return self, *self._further

    @cached_property
    def _further(self) -> list["Setup"]:
        return [replace(self, workload=own, least_budget=self.budget) for own in self.workload.further]

    @property
    def taught_by(self) -> tuple[ModelShape, ...]:
        """The teachers, if this loss reads them."""
        return self.teachers if self.workload.objective.teacher else ()

    @property
    def fused(self) -> bool:
        return self.config.model.fused is not False

    @property
    def teacher_itemsize(self) -> int:
        dtype = self.config.teacher.dtype
        return self.itemsize if dtype == "auto" else int(getattr(torch, dtype).itemsize)

    @cached_property
    def degree(self) -> int:
        return self.config.sp.degrees(self.hardware.gpus)[0]

    @cached_property
    def ulysses_degree(self) -> int:
        return self.config.sp.degrees(self.hardware.gpus)[1]

    @cached_property
    def scoring_passes(self) -> float:
        """Forward passes without gradient over each step's rows: the reference's, the old policy's and a teacher's."""
        algo, objective = self.config.algo, self.workload.objective
        rescored = objective.online and (algo.steps_per_generation > 1 or objective.sample_kl)
        return self.workload.live_reference + rescored + self.teacher_size

    @property
    def teacher_size(self) -> float:
        """The largest teacher that this loss reads, as a multiple of the policy."""
        return max((teacher.parameters / self.shape.parameters for teacher in self.taught_by), default=0)

    @cached_property
    def replayed_routes(self) -> int:
        """The numbers that the routing stream has for each token, if the run may replay one."""
        replays = self.workload.objective.online and self.config.algo.routing_replay is not False
        return sum(layer.routes * count for layer, count in self.shape.kinds.items()) * replays

    @cached_property
    def budget(self) -> int:
        """The tokens that a pack may have."""
        losses = [(own.longest_example, own.objective.online) for own in (self.workload, *self.workload.further)]
        return max(self.least_budget, *(pack_budget(self.config, *own, self.degree, "cuda") for own in losses))

    @property
    def share(self) -> int:
        """A rank's share of the budget."""
        return self.budget // self.degree

    @cached_property
    def rank_tokens(self) -> int:
        """The most tokens that a rank holds. Under `sp=adaptive`, one with short rows may fill all of its share."""
        adapts = self.config.sp.name == "adaptive" and self.workload.uneven
        return max(-(-self.step.most_tokens // self.degree), min(self.share, self.step.most_tokens) * adapts)

    @property
    def rank_targets(self) -> int:
        return -(-self.step.most_targets * self.rank_tokens // self.step.most_tokens)

    def chunk_share(self, layer: LayerShape) -> float:
        """The share of a rank's tokens that is in a layer's MLP at a time."""
        share = max(self.share, self.rank_tokens)
        chunk = chunk_tokens(self.config.model.mlp_chunk_tokens, share, self.config.has_dropout)
        return min(chunk / self.rank_tokens, 1) if chunk and layer.chunkable else 1

    @cached_property
    def step(self) -> PackedStep:
        return self.workload.packed(self.budget, self.degree, self.hardware.gpus // self.degree, self.shape.hidden)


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
        for packs in packer.packs(_keyed(order.batch(step)), objective.keep_whole, objective.prompt):
            arranged = (packer.collator.arrange(with_prompts(pack.examples)) for pack in packs if pack.pieces)
            computed += sum(int(np.count_nonzero(arrangement.ids != PAD)) for arrangement in arranged)
    total = int(unshared.sum())
    return EpochTokens(computed * total // int(unshared[counted].sum()), total, steps, len(counted))
