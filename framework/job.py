"""All of a run that can be loaded and checked without weights or ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from framework import registry
from framework.config import Config
from framework.config.section import Choice, bind_options
from framework.data.dataset import DataNeeds, Splits, prepare_data
from framework.data.order import AdaptiveOrder, EpochOrder, RowOrder
from framework.data.tokenize.scoring import note_scoring
from framework.data.tokenize.vocabulary import Vocabulary, load_vocabulary
from framework.errors import UserError
from framework.model.source import ModelSource
from framework.step.objective import Objective


@dataclass(frozen=True)
class Job:
    """A run before it has weights or ranks: its config, objective, model description, tokenizer and prepared data."""

    config: Config
    objective: Objective
    source: ModelSource
    vocabulary: Vocabulary
    splits: Splits
    callbacks: tuple[Any, ...] = ()  # objects to call beside those that the config names

    def plugin(self, group: str, kind: str, given: int) -> Callable[..., Any]:
        """The plugin that a config group chooses, with its options bound. The caller gives `given` arguments."""
        choice: Choice = getattr(self.config, group)
        plugin = registry.load(kind, choice.name, group)
        return partial(plugin, **bind_options(plugin, choice.options, group, skip=given))

    def order(self) -> RowOrder:
        train = self.config.train
        if not hasattr(registry.load("samplers", self.config.sampler.name, "sampler"), "next_batch"):
            return EpochOrder(self.splits.train, self.plugin("sampler", "samplers", 3), train.seed, train.batch_size)
        if not self.objective.online:
            raise UserError(
                f"sampler={self.config.sampler.name} goes by rewards, and algo={self.config.algo.name} has none; use "
                "another sampler"
            )
        return AdaptiveOrder(self.splits.train, self.plugin("sampler", "samplers", 2), train.seed, train.batch_size)

    def steps(self, order: RowOrder) -> int:
        """The run's length in optimizer steps."""
        train = self.config.train
        return train.steps or math.ceil(train.epochs * order.batches_per_epoch) * self.config.algo.num_iterations

    def reference_source(self) -> ModelSource:
        path = self.config.reference.path
        return self.source if path is None else ModelSource.describe(self.config.model, path, "reference.path")

    def teacher_sources(self) -> dict[str | None, ModelSource]:
        return teacher_sources(self.config)

    def frozen_sources(self) -> list[ModelSource]:
        """The models that the config names beside the policy: a reference of its own, and teachers."""
        reference = [self.reference_source()] if self.objective.reference and self.config.reference.path else []
        return [*reference, *(self.teacher_sources().values() if self.objective.teacher else ())]

    @property
    def longest_sequence(self) -> int:
        """The most tokens in one sequence of any split, counting those that generation may add."""
        if self.config.env.episodes:  # nothing else bounds what tools may add
            return self.max_length
        return self._longest_row + _reserve(self.config, self.objective)

    @property
    def max_length(self) -> int:
        """The longest sequence that the run may make up, in an episode or as KTO does from mismatched rows."""
        source = self.source
        limits = self.config.data.max_length or source.context, source.family.exact_length, source.position_limit
        room = max(_reserve(self.config, self.objective), self.config.rollout_tokens * self.config.env.episodes)
        return min((limit for limit in limits if limit), default=2 * (self._longest_row + room))

    @property
    def _longest_row(self) -> int:
        return max(dataset.longest_sequence for dataset in (self.splits.train, *self.splits.eval.values()))


def load_job(config: Config, quiet: bool = False, resumed: str | None = None) -> Job:
    """Loads the loss, the tokenizer and the model's config, and prepares the data. `resumed` is `prepare_data`'s."""
    objective = Objective.load(config.algo)
    if config.model.revision and config.model.pinned_path == config.model.path:
        raise UserError(
            f"model.revision is set, but model.path={config.model.path} is a folder, which has none; remove it"
        )
    vocabulary = load_vocabulary(config.model.pinned_path, config.data)
    source = policy_source(config, objective)
    if source.adapter_vocabulary is not None:
        vocabulary = replace(vocabulary, embeddings=source.adapter_vocabulary)
    teacher = config.teacher
    choices = {teacher.column: tuple(teacher.path)} if objective.teacher and isinstance(teacher.path, dict) else {}
    wanted = objective.columns, objective.scores, objective.column_defaults, choices
    needs = DataNeeds(objective.kind, source.context, _reserve(config, objective), *wanted)
    data = config.data
    if data.path is None and data.eval_path:
        if config.task.name not in ("eval", "inspect", "prepare"):
            raise UserError("data.eval_path is set, but data.path is not; set it, or use task=eval")
        first = data.eval_path if isinstance(data.eval_path, str) else next(iter(data.eval_path.values()))
        data = replace(data, path=[first], split=data.eval_split)  # in place of the generated task
    splits = prepare_data(data, vocabulary, needs, quiet, resumed)
    if objective.scores:
        shapes = [shape for summary in splits.train.summaries for shape in summary.shapes]
        note_scoring(vocabulary.tokenizer, data, shapes)
    return Job(config, objective, source, vocabulary, splits)


def policy_source(config: Config, objective: Objective) -> ModelSource:
    source = ModelSource.describe(config.model)
    return source.as_classifier() if objective.scores else source


def teacher_sources(config: Config) -> dict[str | None, ModelSource]:
    """Each teacher under its name, which a lone one does not have."""
    settings = config.teacher.settings(config.model)
    return {
        name: ModelSource.describe(settings, path, "teacher.path" + ("" if name is None else f".{name}"), "teacher")
        for name, path in config.teacher.paths.items()
    }


def _reserve(config: Config, objective: Objective) -> int:
    """The tokens that generation may add to a prompt."""
    return max(config.generation.max_new_tokens, config.eval.max_new_tokens or 0) if objective.online else 0
