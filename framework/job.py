"""All of a run that can be loaded and checked without weights or ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from framework import registry
from framework.config import Config
from framework.config.section import Choice, bind_options
from framework.data.dataset import Demand, Splits, prepare_data
from framework.data.example import Continuation, Example
from framework.data.tokenizer import Vocabulary, load_vocabulary
from framework.errors import UserError
from framework.model.loading import require_bitsandbytes
from framework.model.source import Source
from framework.online.checks import check_online
from framework.packing.order import Order
from framework.training.objective import Objective
from framework.training.records import RecordBuilder
from framework.training.tally import Tally
from framework.training.totals import Totals


@dataclass(frozen=True)
class Job:
    config: Config
    objective: Objective
    source: Source
    vocabulary: Vocabulary
    splits: Splits

    def plugin(self, group: str, kind: str, given: int) -> Callable[..., Any]:
        """The plugin that a config group chooses, with its options bound. The caller gives `given` arguments."""
        choice: Choice = getattr(self.config, group)
        plugin = registry.load(kind, choice.name, group)
        return partial(plugin, **bind_options(plugin, choice.options, group, skip=given))

    def order(self) -> Order:
        train = self.config.train
        return Order(self.splits.train, self.plugin("sampler", "samplers", 3), train.seed, train.batch_size)

    def steps(self, order: Order) -> int:
        train = self.config.train
        return train.steps or math.ceil(train.epochs * order.batches_per_epoch) * self.config.algo.num_iterations

    def reference_source(self) -> Source:
        path = self.config.reference.path
        return self.source if path is None else Source.describe(self.config.model, path, "reference.path")

    @property
    def longest_sequence(self) -> int:
        sets = [self.splits.train, *self.splits.eval.values()]
        return max(dataset.longest_sequence for dataset in sets) + _reserve(self.config, self.objective)

    @property
    def max_length(self) -> int:
        limits = self.config.data.max_length or self.source.context, self.source.family.exact_length
        return min((limit for limit in limits if limit), default=2 * self.longest_sequence)

    def check(self) -> None:
        """Raises UserError for all that would stop training and can be known now."""
        config, objective = self.config, self.objective
        self.order()
        self.plugin("collator", "collators", 1)
        self._check_model(self.source)
        if config.peft.name == "qlora":
            require_bitsandbytes()
        if objective.statistic is not None and config.train.batch_size < objective.statistic.min_rows:
            raise UserError(
                f"train.batch_size={config.train.batch_size} is too small: algo={config.algo.name} compares the rows "
                f"of a step with one another; use {objective.statistic.min_rows} or more"
            )
        if objective.online:
            check_online(config, objective.reference)
        if config.reference.path is not None:
            self._check_reference()
        _try_loss(RecordBuilder(objective, config.algo, config.generation.max_new_tokens))

    def _check_model(self, source: Source) -> None:
        source.skeleton()
        limit = source.family.exact_length
        if limit is not None and self.longest_sequence > limit:
            raise UserError(
                f"{source.key}: past {limit} tokens this model's RoPE depends on what else is in a pack, and the data "
                f"has {self.longest_sequence}; set data.max_length={limit}, or change to YaRN in model.config_overrides"
            )

    def _check_reference(self) -> None:
        config = self.config
        if not self.objective.reference:
            raise UserError(f"reference.path is set, but algo={config.algo.name} uses no reference with these settings")
        assert config.reference.path is not None
        self._check_model(self.reference_source())
        theirs = load_vocabulary(config.reference.path, config.data).tokenizer.get_vocab()
        if not theirs.items() <= self.vocabulary.tokenizer.get_vocab().items():
            raise UserError(f"reference.path={config.reference.path} has another vocabulary than model.path")


def load_job(config: Config, quiet: bool = False) -> Job:
    objective = Objective.load(config.algo)
    vocabulary = load_vocabulary(config.model.path, config.data)
    source = Source.describe(config.model)
    demand = Demand(objective.kind, source.context, _reserve(config, objective), objective.columns)
    return Job(config, objective, source, vocabulary, prepare_data(config.data, vocabulary, demand, quiet))


def _reserve(config: Config, objective: Objective) -> int:
    return max(config.generation.max_new_tokens, config.eval.max_new_tokens or 0) if objective.online else 0


def _try_loss(records: RecordBuilder) -> None:
    """Calls the loss on made-up rows, for the mistakes that the loop has a message for. Others show in the run."""
    objective = records.objective

    def continuation(length: int, label: bool) -> Continuation:
        logps = np.full(length, -1, dtype=np.float32)
        return Continuation(np.zeros(length, np.int32), np.ones(length, bool), label, 1.0, logps, logps, logps)

    both = continuation(2, True), continuation(3, False)
    examples = [Example(row, np.zeros(2, np.int32), both, dict.fromkeys(objective.columns, 1.0)) for row in range(3)]
    values = torch.full((len(examples) * 6, 3), -1.0, requires_grad=True)
    record = records.build(examples, values, None if objective.statistic is None else torch.zeros(()))
    try:
        terms = objective.loss(record)
    except UserError:
        raise
    except Exception:
        return
    if not Tally(Totals(examples, objective.paired), objective.paired).add(terms, len(record)).requires_grad:
        raise UserError("the loss does not depend on the policy's log-probs, so nothing would be learnt")
