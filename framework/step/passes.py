"""Runs a list of examples through a model: deal, collate, shard, forward, and then a loss or just the log-probs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from framework.data.example import Example, Logps
from framework.distributed.mesh import Mesh
from framework.loss import Rollouts
from framework.model.head import COLUMNS, ENTROPY, LOGP, ReadOut
from framework.model.routers import balancing_loss
from framework.model.runner import ModelRunner
from framework.packing.collator import collate
from framework.packing.dealer import Dealer, Hand, PackContents
from framework.packing.deals import Deals
from framework.parallel.shard import Pack, Shard
from framework.parallel.variant import Variant
from framework.step.records import RecordBuilder
from framework.step.tally import Tally
from framework.step.totals import Totals

_UP_TO_ENTROPY = slice(ENTROPY + 1)


@dataclass(frozen=True)
class Batch:
    """A step's examples, with all that the objective asked for."""

    examples: Sequence[Example]
    statistic: Tensor | None = None


@dataclass(frozen=True)
class Teachers:
    """The frozen models that a loss imitates, by name. With several, a column of each row names its own."""

    models: Mapping[str | None, ModelRunner]
    column: str

    def of(self, example: Example) -> ModelRunner:
        return self.models[None if None in self.models else example.columns[self.column]]


@dataclass(frozen=True)
class Passes:
    """Runs batches through a model, to train, to evaluate or to score.

    Every method is collective over the same examples.
    """

    mesh: Mesh
    variant: Variant
    dealer: Dealer
    records: RecordBuilder
    temperature: float
    teachers: Teachers | None = None
    balancing: float = 0.0  # the weight of the routers' load-balancing loss in training
    check: Callable[[Batch], None] | None = None  # of each batch, for a loss that start-up could not check
    _deals: Deals = field(default_factory=Deals, init=False, repr=False, compare=False)

    def score(self, policy: ModelRunner, examples: Sequence[Example], starting: bool = False) -> list[list[Logps]]:
        """The log-probs of each continuation's trained tokens, on every rank."""
        return self._read(policy, examples, ReadOut(self.temperature), LOGP, starting)

    def read(self, policy: ModelRunner, examples: Sequence[Example]) -> Tensor:
        """The head's columns up to the entropy, for all trained tokens in order: on the host, and on every rank."""
        tables = self._read(policy, examples, ReadOut(self.temperature, self.records.objective.entropy), _UP_TO_ENTROPY)
        empty = np.zeros((0, _UP_TO_ENTROPY.stop), np.float32)
        return torch.from_numpy(np.concatenate([empty, *(table for own in tables for table in own)]))

    def _read(
        self,
        policy: ModelRunner,
        examples: Sequence[Example],
        read_out: ReadOut,
        columns: int | slice,
        starting: bool = False,
    ) -> list[list[Logps]]:
        mine = []
        with policy.frozen(starting):
            for contents, _, shard in self._shards(examples, prompts=False):
                mine.append((contents, policy.read(shard, read_out)[:, columns]))
        found: dict[tuple[int, int], Logps] = {}
        for contents, values in mine if self.mesh.sp.index == 0 else ():
            origins = [origin for piece in contents.pieces for origin in piece.origins]
            ends = np.cumsum([examples[e].continuations[c].trained.sum() for e, c in origins], dtype=int)
            found |= dict(zip(origins, np.split(values.cpu().numpy(), ends)[:-1], strict=True))
        for theirs in self.mesh.world.gather_objects(found):
            found |= theirs
        nothing = np.zeros((0, len(COLUMNS)), np.float32)[:, columns]
        return [[found.get((e, c), nothing) for c in range(len(x.continuations))] for e, x in enumerate(examples)]

    def train(self, policy: ModelRunner, batch: Batch, backward: Callable[[Tensor], None]) -> Tally:
        """Runs forward and backward. The gradient of the step's loss is left spread over the ranks, to be summed."""
        if self.check is not None:
            self.check(batch)
        tally = self._tally(batch)
        routed = self._routed(policy, batch, tally) if self.balancing else None
        idle = self.records.objective.zero_without_advantage and routed is None
        moving = [not idle or any(c.has_advantage for c in example.continuations) for example in batch.examples]
        with policy.frozen():  # these have metrics, but no gradient
            for _ in self._losses(policy, _those(batch, moving, False), tally):
                pass
        trained = _those(batch, moving, True)
        tally.unshared_tokens = sum(len(e.prompt) + len(c.ids) for e in trained.examples for c in e.continuations)
        for pack, loss in self._losses(policy, trained, tally, at_least_one=True, routed=routed):
            backward(loss)
            tally.tokens += pack.real_tokens
            tally.packs += [(pack.forest, len(pack.labels))] * bool(pack.real_tokens)
        return tally

    def measure(self, policy: ModelRunner, batch: Batch) -> Tally:
        """The loss and its metrics, without gradient."""
        tally = self._tally(batch)
        with policy.frozen():
            for _ in self._losses(policy, batch, tally):
                pass
        return tally

    def _tally(self, batch: Batch) -> Tally:
        objective = self.records.objective
        return Tally(Totals(batch.examples, objective.paired, objective.groups), objective.paired)

    def _routed(self, policy: ModelRunner, batch: Batch, tally: Tally) -> Tensor:
        """The routers' sums over the whole step. The first pack's gradient needs them, so they take a pass."""
        shards = self._shards(batch.examples, self.records.objective.prompt, at_least_one=True)
        mine = torch.stack([policy.router_sums(shard, shard.repeats(pack)) for _, pack, shard in shards]).sum(0)
        whole = self.mesh.summed(mine)
        tally.add_whole("aux_loss", balancing_loss(whole, whole), self.balancing, self.mesh.dp_size)
        return whole

    def _losses(
        self, policy: ModelRunner, batch: Batch, tally: Tally, at_least_one: bool = False, routed: Tensor | None = None
    ) -> Iterator[tuple[Pack, Tensor]]:
        """Each of this rank's packs, with its share of the step's loss; given `routed`, of the routers' too."""
        objective = self.records.objective
        shards = (
            (teacher, *dealt)
            for teacher, examples in self._by_teacher(batch.examples)
            for dealt in self._shards(examples, objective.prompt, at_least_one)
        )
        for teacher, contents, pack, shard in shards:
            if routed is None:
                values = policy.read(shard, self._read_out(teacher, shard))
            else:
                values, own = policy.read_with_routers(shard, self._read_out(teacher, shard), shard.repeats(pack))
            loss = values[:0].sum()  # zero, but it takes backward through the whole model, as on the other ranks
            if routed is not None:
                loss = loss + self.balancing * balancing_loss(routed, own)
            if contents.pieces:
                record = self.records.build(contents.examples, values, batch.statistic)
                loss = loss + tally.add(objective.loss(record), len(record))
                if isinstance(record, Rollouts) and contents.examples[0].continuations[0].sampler_logp is not None:
                    gap = torch.abs(record.old_logp - record.sampler_logp)
                    tally.observe("sampling/sampling_logp_difference/mean", gap)
            yield pack, loss

    def _by_teacher(self, examples: Sequence[Example]) -> list[tuple[ModelRunner | None, Sequence[Example]]]:
        """Each teacher's examples. They are dealt apart, so all ranks run the same teacher at once."""
        if (teachers := self.teachers) is None:
            return [(None, examples)]
        parts = [(model, [e for e in examples if teachers.of(e) is model]) for model in teachers.models.values()]
        return [(model, own) for model, own in parts if own] or [parts[0]]

    def _read_out(self, teacher: ModelRunner | None, shard: Shard) -> ReadOut:
        objective, theirs = self.records.objective, None if teacher is None else teacher.deferred_logits(shard)
        return ReadOut(self.temperature, objective.entropy, theirs, objective.divergence)

    def _shards(
        self, examples: Sequence[Example], prompts: bool, at_least_one: bool = False
    ) -> Iterator[tuple[PackContents, Pack, Shard]]:
        objective = self.records.objective
        whole = [objective.keeps_whole(example) for example in examples]
        rounds = self._deals.of(examples, lambda: self.dealer.hands(examples, whole, objective.prompt))
        for hand in [hands[self.mesh.dp_index] for hands in rounds] or [Hand()] * at_least_one:
            contents = hand.contents(examples)
            alignment = self.variant.alignment(self.mesh)
            pack = collate(contents.examples, self.dealer.collator, prompts, alignment, objective.scores)
            yield contents, pack, Shard.of(pack, self.variant, self.mesh)


def with_logps(examples: Sequence[Example], name: str, logps: Sequence[Sequence[Logps]]) -> list[Example]:
    """The examples with the field `name` of each continuation filled in."""
    return [
        replace(e, continuations=tuple(replace(c, **{name: x}) for c, x in zip(e.continuations, mine, strict=True)))  # type: ignore[arg-type]
        for e, mine in zip(examples, logps, strict=True)
    ]


def _those(batch: Batch, flags: Sequence[bool], wanted: bool) -> Batch:
    return replace(batch, examples=[e for e, flag in zip(batch.examples, flags, strict=True) if flag == wanted])
