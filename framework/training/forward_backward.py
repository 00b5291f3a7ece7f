"""Runs examples through a model: pack, collate, shard, forward, and then a loss and backward, or just the log-probs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, islice

import numpy as np
import torch
from torch import Tensor

from framework.data.example import Example, Logps
from framework.data.picture import PICTURE
from framework.data.tokenize.lengths import sequence_length
from framework.errors import UserError
from framework.loss import Mean, Rollouts
from framework.model.head import COLUMNS, LOGP, DeferredLogits, ReadOut
from framework.model.routers import balancing_loss
from framework.model.runner import ModelRunner
from framework.model.selfcheck import check_pictures
from framework.packing.collator import collate
from framework.packing.packer import PackContents, Packer, PackingCache
from framework.parallel.exchanges import trade
from framework.parallel.mesh import to_device
from framework.parallel.shard import Pack, Shard, Variant
from framework.system.process import in_background
from framework.training.accumulator import LossAccumulator
from framework.training.objective import Objective
from framework.training.records import build_record
from framework.training.teachers import Teachers, as_teacher_reads

# Runs the teacher for the pack that is due, whose shard it is given. Collective.
Teach = Callable[[Shard], DeferredLogits]
Prepared = tuple[PackContents, Pack, Shard]


@dataclass(frozen=True)
class ForwardBackward:
    """The passes of one objective in one layout. Every method is collective over the same examples.

    All passes over a batch use the same packs, so that a reference which equals the policy gives the same rounding.
    """

    policy: ModelRunner
    objective: Objective
    variant: Variant
    packer: Packer
    cache: PackingCache
    teachers: Teachers | None = None

    def logprobs(self, examples: Sequence[Example], reference: ModelRunner | None = None) -> list[list[Logps]]:
        """The log-probs of each continuation's trained tokens, on every rank.

        They are the policy's, or those of `reference` under the adapter that it began with.
        """
        model, read_out = reference or self.policy, ReadOut(self.objective.temperature)
        self._check_sight(model, examples)
        with model.frozen(starting=reference is not None):
            shards = self._shards(self.policy, self._contents(examples), prompts=False)
            mine = [(contents, model.read(shard, read_out)[:, LOGP]) for contents, _, shard in shards]
        return self._gathered(examples, mine, LOGP)

    def read_outs(self, examples: Sequence[Example]) -> list[list[Logps]]:
        """All the columns that the loss would get, for each continuation's trained tokens, on every rank."""
        with self.policy.frozen():
            packs = self._packs(examples)
            mine = [(own, self.policy.read(shard, self._read_out(teacher, shard))) for teacher, own, _, shard in packs]
        return self._gathered(examples, mine, slice(None))

    def train(
        self,
        examples: Sequence[Example],
        statistic: Tensor | None,
        backward: Callable[[Tensor], None],
        balancing: float,
    ) -> LossAccumulator:
        """Runs forward and backward, and leaves the gradient spread over the ranks, to be summed.

        `balancing` is the weight of the routers' load-balancing loss.
        """
        idle, routed = self.objective.zero_without_advantage and not balancing, None
        moving = [not idle or any(c.has_advantage for c in example.continuations) for example in examples]
        sums = self.measure(examples, statistic, [not moves for moves in moving])
        trained = list(compress(examples, moving))
        sums.unshared_tokens = sum(len(e.prompt) + len(c.ids) for e in trained for c in e.continuations)
        # The first pack's gradient needs the routers' sums over the whole step, so any later packs take a pass ahead.
        ahead = islice(self._packs(trained), 1, None) if balancing else ()
        later = sum(self.policy.router_sums(shard, shard.repeats(pack)) for *_, pack, shard in ahead)
        for teacher, contents, pack, shard in self._packs(trained, at_least_one=True):
            read_out = self._read_out(teacher, shard)
            with sums.routing.counting(self.policy.routers, partial(shard.repeats, pack)):
                if balancing:
                    values, own = self.policy.read_with_routers(shard, read_out, shard.repeats(pack))
                else:
                    values = self.policy.read(shard, read_out)
            loss = self._loss(contents, values, statistic, sums)
            if balancing:
                if routed is None:
                    routed = self.policy.mesh.summed(own.detach() + later)
                    sums.add_whole("aux_loss", balancing_loss(routed, routed), balancing, self.policy.mesh.dp_size)
                loss = loss + balancing * balancing_loss(routed, own)
            backward(loss)
            sums.tokens += pack.real_tokens
            sums.packs += [(pack.forest, len(pack.labels))] * bool(pack.real_tokens)
        return sums

    def measure(
        self, examples: Sequence[Example], statistic: Tensor | None, only: Sequence[bool] | None = None
    ) -> LossAccumulator:
        """The loss and its metrics, without gradient. With `only`, it is those examples' share of them."""
        sums = LossAccumulator(self.objective, examples)
        if self.teachers is not None and self.teachers.prompts.are_for(examples):
            prompted = [any(c.teacher_prompt for c in entry) for example in examples for entry in example.entries]
            sums.observe("teacher/frac_prompted", to_device(torch.tensor(prompted), self.policy.mesh.device))
        with self.policy.frozen():
            for teacher, contents, _, shard in self._packs(examples if only is None else [*compress(examples, only)]):
                self._loss(contents, self.policy.read(shard, self._read_out(teacher, shard)), statistic, sums)
        return sums

    def _loss(self, contents: PackContents, values: Tensor, statistic: Tensor | None, sums: LossAccumulator) -> Tensor:
        """A pack's share of the step's loss."""
        loss = values[:0].sum()  # zero, but it takes backward through the whole model, as on the other ranks
        if not contents.pieces:
            return loss
        owned = self.policy.module.loss
        record = build_record(self.objective, contents.examples, values, statistic, owned and owned.module())
        try:
            loss = loss + sums.add(self.objective.terms(record), len(record))
        except Exception as error:
            if not self.objective.of_call or isinstance(error, torch.OutOfMemoryError):
                raise
            sums.failure = sums.failure or error  # and this rank still goes through the pass with the others
        if isinstance(record, Rollouts):
            own = (c for example in contents.examples for c in example.continuations)
            given = np.concatenate([np.full(c.trained.sum(), "sampler_logp" in c.streams) for c in own])
            gap = torch.abs(record.old_logp - record.sampler_logp)
            sums.observe(
                "sampling/sampling_logp_difference/mean", Mean(gap, to_device(torch.from_numpy(given), gap.device))
            )
        return loss

    def _gathered(
        self, examples: Sequence[Example], mine: Sequence[tuple[PackContents, Tensor]], columns: int | slice
    ) -> list[list[Logps]]:
        """All ranks' values for each continuation, on the host. `mine` has those `columns` of this rank's packs."""
        mesh, found = self.policy.mesh, dict[tuple[int, int], Logps]()
        for contents, values in mine if mesh.sp.index == 0 else ():
            origins = [origin for piece in contents.pieces for origin in piece.origins]
            ends = np.cumsum([examples[e].continuations[c].trained.sum() for e, c in origins], dtype=int)
            found |= dict(zip(origins, np.split(values.cpu().numpy(), ends)[:-1], strict=True))
        for theirs in mesh.world.gather_objects(found):
            found |= theirs
        nothing = np.zeros((0, len(COLUMNS) + self.objective.value_columns), np.float32)[:, columns]
        return [[found.get((e, c), nothing) for c in range(len(x.continuations))] for e, x in enumerate(examples)]

    def _check_sight(self, model: ModelRunner, examples: Sequence[Example]) -> None:
        """Raises UserError unless these examples' pictures will be seen as the stock model would see them."""
        tower = self.policy.tower
        for example in examples:
            shown = PICTURE in example.inputs and example.pictures
            if tower is not None and not shown and tower.processor.placeholder_id in example.prompt:
                raise UserError(
                    f"row {example.row} has a picture's placeholders, but no picture; give the row its `images`, and "
                    "make one Example from another with dataclasses.replace, which keeps its `inputs` and `pictures`"
                )
        if any(example.pictures for example in examples):
            for own in (self.policy, model):
                check_pictures(own, self.policy)

    def _read_out(self, teacher: Teach | None, shard: Shard) -> ReadOut:
        objective, theirs = self.objective, None if teacher is None else teacher(shard)
        return ReadOut(objective.temperature, objective.entropy, theirs, objective.divergence)

    def _packs(
        self, examples: Sequence[Example], at_least_one: bool = False
    ) -> Iterator[tuple[Teach | None, PackContents, Pack, Shard]]:
        """This rank's packs for the loss. Each teacher's are packed apart, so all ranks run the same one at once."""
        parts: list[tuple[ModelRunner | None, Sequence[Example]]] = [(None, examples)]
        if (teachers := self.teachers) is not None:
            parts = [(model, [e for e in examples if teachers.of(e) is model]) for model in teachers.models.values()]
        for teacher, own in [part for part in parts if part[1]] or parts[:1]:
            self._check_sight(teacher or self.policy, own)
            mine = self._contents(own, at_least_one)
            teach: Teach | None = None if teacher is None else teacher.deferred_logits
            if teacher is not None and any(c.teacher_prompt for e in own for c in e.continuations):
                teach = self._on_own_packs(teacher, own, mine)
            yield from ((teach, *packed) for packed in self._shards(self.policy, mine, self.objective.prompt))

    def _on_own_packs(self, teacher: ModelRunner, examples: Sequence[Example], ours: Sequence[PackContents]) -> Teach:
        """A teacher that reads prompts of its own. The sequences of each of `ours` are packed anew for it."""
        mesh, views = self.policy.mesh, [[as_teacher_reads(e, c) for c in e.continuations] for e in examples]
        self._check_sight(teacher, [view for own in views for view in own])
        sequences = [[views[e][c] for piece in pack.pieces for e, c in piece.origins] for pack in ours]
        # Its prompts may be far longer than the policy's, and are shared only where a pack has room beside them.
        longest = max((sequence_length(view) for own in sequences for view in own), default=0)
        packer = replace(self.packer, groups=1, budget=max(self.packer.budget, 2 * longest))
        packs = [[pack for (pack,) in packer.packs(own)] for own in sequences]
        counts = [max(len(own), 1) for own in packs]
        if teacher.sharded:  # all ranks gather its weights together, so some run fillers
            counts = [max(each) for each in zip(*mesh.world.gather_objects(counts), strict=True)]
        every = [pack for own, n in zip(packs, counts, strict=True) for pack in own + [PackContents()] * (n - len(own))]
        roomy = replace(self, variant=replace(self.variant, room=packer.budget // mesh.sp.size))
        shards, due = roomy._shards(teacher, every, prompts=False), zip(sequences, counts, strict=True)

        def teach(shard: Shard) -> DeferredLogits:
            own, count = next(due)
            sizes = [int(view.continuations[0].trained.sum()) for view in own]
            places, hidden = torch.arange(sum(sizes)).split(sizes), None
            for contents, _, theirs in islice(shards, count):
                found = teacher.deferred_logits(theirs)
                if hidden is None:
                    hidden = found.hidden.new_empty(len(shard.labels), found.hidden.shape[1])
                if wanted := [places[piece.origins[0][0]] for piece in contents.pieces]:
                    hidden.index_copy_(0, *_delivered(found.hidden, theirs, shard, torch.cat(wanted)))
            assert hidden is not None
            return replace(found, hidden=hidden)

        return teach

    def _contents(self, examples: Sequence[Example], at_least_one: bool = False) -> list[PackContents]:
        """What each of this rank's packs holds."""
        whole = tuple(self.objective.keeps_whole(example) for example in examples)
        rounds = self.cache.micro_batches(self.packer, examples, whole, self.objective.prompt)
        mine = [batches[self.policy.mesh.dp_index].contents(examples) for batches in rounds]
        return mine or [PackContents()] * at_least_one

    def _shards(self, model: ModelRunner, packs: Sequence[PackContents], prompts: bool) -> Iterator[Prepared]:
        """These packs, ready to run. While one does, a thread collates and plans the next, and decodes its pictures."""
        mesh = self.policy.mesh

        def prepared(contents: PackContents) -> Prepared:
            alignment = self.variant.alignment(mesh)
            pack = collate(contents.examples, self.packer.collator, prompts, alignment, self.objective.scores)
            with torch.cuda.device(mesh.device) if mesh.device.type == "cuda" else nullcontext():  # a thread's is 0
                shard = model.shard(pack, self.variant, mesh)
                if (earlier := model.last_mixer) is not None:
                    shard.mixer.plan_like(earlier)
            return contents, pack, shard

        ready = None
        for number, contents in enumerate(packs):
            current = prepared(contents) if ready is None else ready.result()
            ready = in_background(partial(prepared, packs[number + 1])) if number + 1 < len(packs) else None
            yield current
            model.last_mixer = current[2].mixer


def _delivered(values: Tensor, source: Shard, destination: Shard, places: Tensor) -> tuple[Tensor, Tensor]:
    """Sends rows for one pack's targets to the ranks that hold them in another, where they are at `places`.

    `values` has this rank's rows of `source`. Gives places among its own targets of `destination`, and their rows.
    """
    group, senders, receivers = source.group, source.targets.owner, destination.targets.owner[places]
    given, taken = receivers[senders == group.index], receivers == group.index
    values = values.index_select(0, to_device(given.argsort(stable=True), values.device))
    rows = destination.targets.local_index[places[taken]][senders[taken].argsort(stable=True)]
    if group.size > 1:
        sent, received = (ranks.bincount(minlength=group.size).tolist() for ranks in (given, senders[taken]))
        values = trade(values, sent, received, group)
    return to_device(rows, values.device), values
