"""What is known before any weights load: of a trainer, its `TrainerSpec`; and of a task, its `Job`, with the data."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

from framework.checkpoint.migrate import note_tokens_added_by_runs, reading_of
from framework.config import Config, registry
from framework.config.further import about_further_loss, further_config
from framework.config.plays import Plays
from framework.config.section import Choice, bind_options
from framework.data.dataset import STREAMED, DataNeeds, Splits, prepare_data
from framework.data.example import Example
from framework.data.order import AdaptiveOrder, EpochOrder, RowOrder
from framework.data.stream import StreamOrder
from framework.data.tokenize.vocabulary import Vocabulary, load_vocabulary, note_scoring
from framework.errors import UserError
from framework.loss import Rollouts
from framework.model.family import input_streams
from framework.model.source import ModelSource
from framework.packing.packer import Packer, pack_budget
from framework.parallel.mesh import Mesh
from framework.training.objective import Objective

_NO_LIMIT = 2**24  # tokens in a sequence, for a model that states no limit


@dataclass(frozen=True)
class TrainerSpec:
    """What a trainer is built from: the settings, the policy's description and its tokenizer. It knows no data."""

    config: Config
    source: ModelSource
    vocabulary: Vocabulary

    @classmethod
    def load(cls, config: Config, classifier: bool) -> "TrainerSpec":
        if config.model.revision and config.model.pinned_path == config.model.path:
            raise UserError(
                f"model.revision is set, but model.path={config.model.path} is a folder, which has none; remove it"
            )
        vocabulary, source = load_vocabulary(config.model.pinned_path, config.data), policy_source(config, classifier)
        note_tokens_added_by_runs(vocabulary, config.model.path)
        if source.adapter_vocabulary is not None:
            vocabulary = replace(vocabulary, embeddings=source.adapter_vocabulary)
        return cls(config, source, vocabulary)

    def plugin(self, group: str, kind: str, given: int) -> Callable[..., Any]:
        """The plugin that a config group chooses, with its options bound. The caller gives `given` arguments."""
        choice: Choice = getattr(self.config, group)
        plugin = registry.load(kind, choice.name, group)
        return partial(plugin, **bind_options(plugin, choice.options, group, skip=given))

    @cached_property
    def plays(self) -> Plays:
        """How each source and evaluation set is sampled and rewarded."""
        return Plays.of(self.config, online=True)

    def reference_source(self) -> ModelSource:
        path = self.config.reference.path
        return self.source if path is None else ModelSource.describe(self.config.model, path, "reference.path")

    def teacher_sources(self) -> dict[str | None, ModelSource]:
        return teacher_sources(self.config)

    def needs(self, objective: Objective) -> DataNeeds:
        """What the objective and the model ask of each row."""
        teacher = self.config.teacher
        several = objective.teacher and isinstance(teacher.path, dict)
        return DataNeeds(
            kind=objective.kind,
            context=self.source.context,
            numeric_columns=tuple(objective.columns),
            scored=objective.scores,
            defaults={name: default for name, default in objective.columns.items() if default is not None},
            choices={teacher.column: tuple(teacher.path or ())} if several else {},
            streams={name: default is None for name, default in objective.streams.items()},
            inputs=self.input_streams,
            keeps_row=objective.teacher and (teacher.prompt is not None or "teacher_prompt"),
            env=self.config.env,
        )

    def pack_budget(self, mesh: Mesh, examples: Sequence[Example] = ()) -> int:
        """The tokens in a pack. It has room for any prompt's continuations, up to twice its longest sequence."""
        tokens, longest = Counter[bytes](), Counter[bytes]()
        for example in examples:
            prompt = example.prompt.tobytes() + repr(sorted(example.pictures)).encode()
            lengths = [len(c.ids) for c in example.continuations]
            tokens[prompt] += sum(lengths) + len(example.prompt) * (prompt not in tokens)
            longest[prompt] = max(longest[prompt], len(example.prompt) + max(lengths, default=0))
        needed = max((min(count, 2 * longest[prompt]) for prompt, count in tokens.items()), default=0)
        return pack_budget(self.config, needed, False, mesh.sp.size, mesh.device.type)

    def packer(self, mesh: Mesh) -> Packer:
        collator, hidden = self.plugin("collator", "collators", 1)(mesh.sp.size), self.source.text_config.hidden_size
        return Packer(collator, self.pack_budget(mesh), mesh.dp_size, pairs_per_token=6 * hidden)

    def largest_pack(self, mesh: Mesh) -> int:
        """The most tokens that a pack is expected to have."""
        return self.max_length

    @property
    def input_streams(self) -> tuple[str, ...]:
        return input_streams(self.source.family)

    @property
    def may_see(self) -> bool:
        """Whether pictures may come. Only then is a vision tower run."""
        return self.vocabulary.pictures is not None

    @property
    def trains_tower(self) -> bool:
        """Whether they may come in training, and not in evaluations alone."""
        return self.may_see

    @property
    def has_pictures(self) -> bool:
        """Whether pictures are known to come."""
        return False

    @property
    def keeps_start(self) -> bool:
        """Whether an adapter that is continued keeps a copy of its start, to be the reference."""
        return False

    @property
    def longest_sequence(self) -> int:
        """The most tokens in one sequence, counting those that generation may add."""
        return self.max_length

    @property
    def longest_sample(self) -> int:
        """The most tokens in a prompt and its sample, for which the generator is started."""
        return self.max_length

    @property
    def max_length(self) -> int:
        """The longest sequence that may be taken, or made up as KTO does from mismatched rows."""
        return self.length_limit(self.source) or _NO_LIMIT

    def length_limit(self, *sources: ModelSource) -> int | None:
        """The most tokens that all of these models take in one sequence, if there is a limit."""
        own = self.config.data.max_length
        limits = (limit for s in sources for limit in (own or s.context, s.family.exact_length, s.position_limit))
        return min(filter(None, limits), default=None)


@dataclass(frozen=True)
class Job(TrainerSpec):
    """A task before it has weights or ranks. With its objective and its prepared data, it knows its sizes."""

    objective: Objective
    splits: Splits
    callbacks: tuple[Any, ...] = ()  # objects to call beside those that the config names
    further: Mapping[str, "Job"] = field(default_factory=dict)  # for each loss of `algo.also`, with its own rows

    @property
    def parts(self) -> list["Job"]:
        """A job for each loss of a step."""
        return [self, *self.further.values()]

    @cached_property
    def plays(self) -> Plays:
        return Plays.of(self.config, self.objective.online)

    @property
    def samples(self) -> bool:
        """Whether the task draws samples, if only to evaluate."""
        return bool(self.plays.used)

    def order(self, note: Callable[[str], None] = lambda text: None) -> RowOrder:
        """The rows of each batch. A stream tells `note` of those that it drops."""
        train = self.config.train
        if self.splits.streamed:
            sampler: Any = self.plugin("sampler", "samplers", 3)
            shuffle, weights = sampler.func.on_stream(self.splits.train, **sampler.keywords)
            sizes = train.batch_size, train.steps or 1
            return StreamOrder(
                self.splits, self.config.data, self.vocabulary, train.seed, *sizes, shuffle, weights, note
            )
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

    @property
    def reference_is_live(self) -> bool:
        """Whether the reference scores each step as it comes, as it must where the rows are not known ahead."""
        further = any(own.objective.reference for own in self.further.values())
        return self.config.reference_is_live(self.objective.online or bool(self.splits.streamed) or further)

    def frozen_sources(self) -> list[ModelSource]:
        """The models that the config names beside the policy: a reference of its own, and teachers."""
        compared = any(own.objective.reference for own in self.parts)
        taught = any(own.objective.teacher for own in self.parts)
        reference = [self.reference_source()] if compared and self.config.reference.path else []
        return [*reference, *(self.teacher_sources().values() if taught else ())]

    def pack_budget(self, mesh: Mesh, examples: Sequence[Example] = ()) -> int:
        longest, online = self.splits.train.longest, self.objective.online
        own = pack_budget(self.plays.widest, longest, online, mesh.sp.size, mesh.device.type)
        return max([own, *(job.pack_budget(mesh) for job in self.further.values())])

    def largest_pack(self, mesh: Mesh) -> int:
        longest = max(job.splits.train.longest for job in self.parts)
        return max(self.pack_budget(mesh), longest, self.max_length * bool(self.splits.streamed))

    @property
    def may_see(self) -> bool:
        return super().may_see and (self.has_pictures or self._has_agent or bool(self.splits.streamed))

    @property
    def trains_tower(self) -> bool:
        shown = any(summary.pictures for job in self.parts for summary in job.splits.train.summaries)
        return self.may_see and (shown or self.plays.widest.env.episodes or bool(self.splits.streamed))

    @property
    def has_pictures(self) -> bool:
        return any(job.splits.has_pictures for job in self.parts)

    @property
    def keeps_start(self) -> bool:
        reference = self.config.reference
        return any(job.objective.reference for job in self.parts) and reference.path is None and not reference.moves

    @property
    def longest_sequence(self) -> int:
        if self._has_agent:  # nothing else bounds what tools may add
            return self.max_length
        if self.splits.streamed:  # nor the rows that are yet to come
            return self.config.data.max_length or self.source.context or self.max_length
        return self._longest_turn

    @property
    def longest_sample(self) -> int:
        return self.longest_sequence if self.samples else self.max_length  # or else only a callback may sample

    @property
    def max_length(self) -> int:
        room = max((play.config.rollout_tokens for play in self.plays.used if play.config.env.episodes), default=0)
        return self.length_limit(self.source) or 2 * (self._longest_turn + room)

    @property
    def _has_agent(self) -> bool:
        return any(play.config.env.episodes for play in self.plays.used)

    @property
    def _longest_turn(self) -> int:
        """The most tokens in a row's sequence, with the sample that may follow it."""
        sets = [(None, self.splits.train), *self.splits.eval.items()]
        return max(rows.longest_sequence + _reserve(self.plays, name) for name, rows in sets)


def load_job(config: Config, quiet: bool = False, resumed: str | None = None) -> Job:
    """Loads the loss, the tokenizer and the model's config, and prepares the data.

    `resumed` is the digest of the training set of a run that is carried on, and keeps the tokens that it began with.
    """
    objective = Objective(Rollouts) if config.task.name == "generate" else Objective.of(config)
    spec = TrainerSpec.load(config, objective.scores)
    plays, data, vocabulary = Plays.of(config, objective.online), config.data, spec.vocabulary
    if plays.used and (spec.input_streams or objective.scores):
        obstacle = "is a classifier" if objective.scores else "reads input streams, which no generator is given"
        raise UserError(f"this model {obstacle}; use an offline algo, and no eval.sets with rewards")
    needs = _needs(spec, objective, plays)
    if config.algo.soft_punish_cache and len({play.config.rollout_tokens for play in plays.sources}) > 1:
        raise UserError(
            "algo.soft_punish_cache counts back from one limit, and the sources' rollouts have several; give all the "
            "same env.max_tokens, which beside single turns is generation.max_new_tokens"
        )
    if plays.sources:
        objective = replace(objective, max_new_tokens=plays.widest.rollout_tokens)
    if data.path is None and data.eval_path:
        if config.task.name not in ("eval", "inspect", "prepare"):
            raise UserError("data.eval_path is set, but data.path is not; set it, or use task=eval")
        name, first = ("", data.eval_path) if isinstance(data.eval_path, str) else next(iter(data.eval_path.items()))
        data = replace(data, path=[first], split=data.eval_split)  # in place of the generated task
        needs = replace(needs, own={**needs.own, 0: needs.own.get(name, needs)})
        if config.task.name == "inspect" and name in plays.sets and not objective.online:
            objective = Objective(Rollouts)
    streaming = _streaming(spec, resumed)
    prepared = None if streaming or str(resumed).startswith(STREAMED) else resumed
    splits = prepare_data(*reading_of(prepared, data, vocabulary, needs), needs, quiet, streaming)
    if objective.scores:
        shapes = [shape for summary in splits.train.summaries for shape in summary.shapes]
        note_scoring(vocabulary.tokenizer, data, shapes)
    further = {}
    for name in config.algo.also if config.task.name not in ("generate", "eval") else ():
        with about_further_loss(name):
            if Objective.of(own := further_config(config, name)).online:
                raise UserError("only the loss of `algo` gets rollouts; choose one on given rows, such as sft or dpo")
            further[name] = load_job(own, quiet)
            if further[name].objective.scores != objective.scores:
                raise UserError("a loss on a classifier's scores does not mix with one on log-probs; remove it")
    return Job(config, spec.source, vocabulary, objective, splits, further=further)


def _needs(spec: TrainerSpec, objective: Objective, plays: Plays) -> DataNeeds:
    """What is asked of the rows. Those that are sampled are prompts, whatever the objective trains on."""
    trained = spec.needs(objective)
    prompts = replace(trained, streams={}) if objective.online else spec.needs(Objective(Rollouts))
    prompts = replace(prompts, reserve=_reserve(plays))
    own: dict[int | str, DataNeeds] = {}
    for place, play in enumerate(plays.sources):
        own[place] = replace(prompts, env=play.config.env)
    for name, play in plays.sets.items():
        own[name] = replace(prompts, env=play.config.env, reserve=_reserve(plays, name))
    return replace(prompts if objective.online else trained, own=own)


def _streaming(spec: TrainerSpec, resumed: str | None) -> Literal["auto"] | bool:
    """Whether the training rows stream, or "auto" if their size decides. A run that has begun keeps its way."""
    config, data = spec.config, spec.config.data
    if data.streaming is False:
        return False
    whole = config.task.name == "generate" or (config.task.name == "eval" and not (data.eval_path or data.eval_split))
    sampler = registry.load("samplers", config.sampler.name, "sampler")
    obstacles = {
        f"task={config.task.name} takes every row; limit them with data.max_rows": whole,
        "a stream's length is not known; set train.steps": config.train.steps is None,
        "data.eval_share needs all the rows; give data.eval_path in its place": data.eval_share,
        f"sampler={config.sampler.name} needs all the rows; use shuffled, sequential or weighted": not hasattr(
            sampler, "on_stream"
        ),
        "reference=cached scores all the rows first; use reference=live": config.reference.name == "cached",
        "the model states no limit to a row's length; set data.max_length": not (
            data.max_length or spec.source.context
        ),
    }
    if (obstacle := next(filter(obstacles.get, obstacles), None)) and data.streaming is True:
        raise UserError(f"data.streaming is true, but {obstacle}, or remove data.streaming")
    return not obstacle and (data.streaming is True or (resumed.startswith(STREAMED) if resumed else "auto"))


def policy_source(config: Config, classifier: bool) -> ModelSource:
    source = ModelSource.describe(config.model)
    return source.as_classifier() if classifier else source


def teacher_sources(config: Config) -> dict[str | None, ModelSource]:
    """Each teacher under its name, which a lone one does not have."""
    settings = config.teacher.settings(config.model)
    return {
        name: ModelSource.describe(settings, path, "teacher.path" + ("" if name is None else f".{name}"), "teacher")
        for name, path in config.teacher.paths.items()
    }


def _reserve(plays: Plays, name: str | None = None) -> int:
    """The tokens that generation may add to a prompt of this evaluation set, or else of the sources."""
    if name is not None and name in plays.sets:
        config = plays.sets[name].config
        return config.eval.max_new_tokens or config.generation.max_new_tokens
    config = plays.run.config
    return max(config.generation.max_new_tokens, config.eval.max_new_tokens or 0) if plays.sources else 0
