"""Finds what would make an online run learn nothing, or the wrong thing.

Before any weights load, the settings of the back end, the rewards and the agent are checked. On the first samples,
`LogpCheck` makes sure that the generator runs the policy. After that, `Alarms` watches each batch.
"""

import difflib
import importlib.util
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from framework.config import Config, registry
from framework.config.options import option_file
from framework.config.registry import HOOKS, check_hooks
from framework.config.section import bind_options
from framework.config.training import GenerationConfig
from framework.data.example import Continuation, Example, Logps
from framework.data.tokenize.grammar import BadConstraint, Constraint, Grammars
from framework.data.tokenize.vocabulary import Vocabulary
from framework.errors import UserError, agreed
from framework.model.runner import ModelRunner
from framework.online.episodes.agents import AgentSpec
from framework.online.episodes.chat import ChatFormat
from framework.online.generation import Generator, Sample, Unsuitable
from framework.online.rewards.function import RowId, reward_specs
from framework.online.rollouts import ENV_REWARD, TURNS_REWARD, RolloutGroup, Solved
from framework.system.libraries import install_command
from framework.system.terminal import printable, say

_OPTIONAL_METHODS = ("configure", "release", "wake", "device_bytes", "submit", "raise_fault", "end_episodes")
_OPTIONAL_VALUES = ("whole_groups", "max_logp_gap", "sampling_options", "reports_routing")
_OPTIONAL_MEMBERS = (*_OPTIONAL_METHODS, *_OPTIONAL_VALUES, "takes_pictures", "takes_grammars", *HOOKS)
_ENOUGH_TOKENS = 64  # over fewer, one unlucky rounding could decide a group's mean gap in log-probs
_IDLE_STEPS = 8


def check_online(config: Config, uses_reference: bool, uses_rewards: bool = True) -> None:
    """Raises UserError for a mistake in the settings of the back end, the rewards or the sampling."""
    configured_generator(config)
    specs = reward_specs(config.reward)
    compares = uses_rewards and config.task.name != "generate"
    if compares and not specs and not config.env.episodes:
        raise UserError(
            "reward.functions is empty, and this algorithm learns from rewards; set reward.functions=[name] to "
            f"one of {', '.join(registry.installed('rewards'))}, or to file.py:name"
        )
    for spec in specs:
        spec.check(config.env.episodes)
        if config.env.episodes and spec.name in (ENV_REWARD, TURNS_REWARD):
            raise UserError(f"a reward function is called `{spec.name}`, as what the agent gives is; rename it")
    Solved.of(config)
    check_hooks(config)
    if config.reference.name == "cached" and uses_reference:
        raise UserError("reference=cached cannot score rollouts, which do not exist ahead; use reference=live")


def check_agent(config: Config, vocabulary: Vocabulary) -> None:
    """Raises UserError for a constraint that cannot be met, or an agent that cannot be loaded or fails its `check`."""
    try:
        Grammars(vocabulary).of(Constraint.of(config.generation.constraint), vocabulary.stop_ids)
    except BadConstraint as error:
        raise UserError(f"generation.constraint: {error}; correct it, as docs/generation.md shows") from None
    spec = AgentSpec.of(config.env)
    if spec is not None and hasattr(spec.plugin, "check"):
        spec.plugin.check(ChatFormat(vocabulary, config.data), spec.options)


def start_generator(config: Config, policy: ModelRunner, longest: int, note: Callable[[str], None]) -> Generator:
    """Builds the run's back end. On GPUs, `generation=auto` takes vLLM if it can, and says so. Collective."""
    if config.generation.name == "auto" and policy.mesh.device.type == "cuda":
        try:
            generator = configured_generator(config, vllm_for_auto(config))(policy, longest)
        except Unsuitable as obstacle:
            note(
                "generation: local\nwarning: local decoding has no CUDA graphs, so each token waits for the host to "
                f"launch about 50 operators a layer (generation=local silences this). vLLM is not used: {obstacle}"
            )
        else:
            note("generation: vllm")
            return generator
    return configured_generator(config)(policy, longest)


def vllm_for_auto(config: Config) -> GenerationConfig:
    """The settings with which `generation=auto` tries vLLM. Raises Unsuitable if the run's own rule that out."""
    if importlib.util.find_spec("vllm") is None:
        raise Unsuitable(f"it is not installed; run `{install_command('vllm')}`")
    options = dict(config.generation.options)
    shared = {"max_logp_gap": options.pop("max_logp_gap", None)}
    for name, value in options.items():
        if value != option_file("generation", "local").get(f"generation.{name}"):
            raise Unsuitable(f"generation.{name} is set, which only local decoding has; remove it")
    return replace(config.generation, name="vllm", options=shared)


def configured_generator(
    config: Config, generation: GenerationConfig | None = None
) -> Callable[[ModelRunner, int], Generator]:
    """A function that builds a back end from `policy` and `longest`. Its options are checked at once.

    `generation` chooses another back end than the config's.
    """
    generation = generation or config.generation
    backend = registry.load("generation", generation.name, "generation")
    for name in ("top_k", "min_p"):
        if getattr(generation, name) and name not in getattr(backend, "sampling_options", ()):
            raise UserError(
                f"generation.{name} is set, but generation={generation.name} does not say that it applies that; "
                f"remove it, or list it in the back end's `sampling_options`"
            )
    options = bind_options(backend, generation.options, "generation", skip=2)
    if hasattr(backend, "configure"):
        options = backend.configure(config, options)

    def build(policy: ModelRunner, longest: int) -> Generator:
        generator: Generator = backend(policy, longest, **options)
        if policy.mesh.rank == 0:
            for found, meant in _misspelt_members(generator):
                say(f"warning: the generation back end's `{found}` is ignored; did you mean `{meant}`?")
        return generator

    return build


def _misspelt_members(generator: Generator) -> list[tuple[str, str]]:
    """Each public name that is nearly that of an optional member which the back end lacks, and that member's."""
    names = [name for name in dir(generator) if not name.startswith("_") and name not in _OPTIONAL_MEMBERS]
    return [
        (found, meant)
        for meant in _OPTIONAL_MEMBERS
        if not hasattr(generator, meant)
        for found in difflib.get_close_matches(meant, names, cutoff=0.85)
        if meant not in _OPTIONAL_METHODS or callable(getattr(generator, found, None))  # `released` may be a flag
    ]


@dataclass
class LogpCheck:
    """The comparison of a generator's log-probs with the trainer's, on the first weights that it is given.

    Those show nothing of how a new adapter arrives, which is zero, nor of an update that leaves frozen weights out. If
    any are frozen, the comparison is therefore made once more, on the first weights that differ.
    """

    logprobs: Callable[[Sequence[Example]], list[list[Logps]]]  # collective; the trainer's
    temperature: float  # of those
    limit: float
    policy: ModelRunner
    _compared: list[list[float]] = field(default_factory=list, init=False)  # the trained norms at each comparison

    def is_due(self) -> bool:
        """Whether to compare on the weights that the generator has just been given. Collective."""
        partly = len({part.requires_grad for part in self.policy.model.parameters()}) == 2
        again = partly or self.policy.adapter is not None
        if len(self._compared) > again:
            return False
        norms = _trained_norms(self.policy) if again else []
        if norms in self._compared:
            return False
        self._compared.append(norms)
        return True

    def run(self, examples: Sequence[Example], groups: Sequence[Sequence[Sample]]) -> None:
        """Raises UserError if the mean gap passes the limit. Collective.

        A single group's gap counts too, since it may have come from the one wrong engine among many.
        """
        if any(sample.logps is None for group in groups for sample in group):
            return  # a subclass of a built-in back end may inherit the limit, and give no log-probs
        sampled = [
            replace(example, continuations=tuple(Continuation(s.ids, np.ones(len(s.ids), bool)) for s in group))
            for example, group in zip(examples, groups, strict=True)
        ]
        gaps = [
            np.abs(np.concatenate(logps) - np.concatenate([np.asarray(sample.logps, float) for sample in group]))
            for logps, group in zip(self.logprobs(sampled), groups, strict=True)
        ]
        gap = np.max([np.concatenate(gaps).mean(), *(own.mean() for own in gaps if len(own) >= _ENOUGH_TOKENS)])
        if not gap <= self.limit:
            raise UserError(
                f"the generator's log-probs differ from the trainer's by {gap:.3g} a token, and rounding explains at "
                f"most {self.limit:g}, so it is not running the policy. An engine of its own may hold another "
                "model than model.path, or be unable to reload some of this family's weights: try generation=local. A "
                "model may also round too much in bfloat16: try model.dtype=float32. See docs/generation.md, or raise "
                "generation.max_logp_gap if you expect this, as after quantizing"
            )


def _trained_norms(policy: ModelRunner) -> list[float]:
    """The norm of each rank's share of each trained parameter. Collective."""
    shares = (getattr(part, "ds_tensor", part).detach() for part in policy.module.trained_parameters().values())
    norms = torch.stack([share.float().norm() for share in shares]).tolist()
    return [norm for theirs in policy.mesh.world.gather_objects(norms) for norm in theirs]


@dataclass
class Alarms:
    """Watches batches for what keeps a run from learning. A warning is repeated each time that its count doubles."""

    warn: Callable[[str], None]
    episodes: bool = False  # whether an agent plays them, so that any of its limits may cut one off
    counts: Counter[str] = field(default_factory=Counter)

    def observe_failures(self, groups: Sequence[RolloutGroup]) -> None:
        """Raises UserError if most of a batch's samples failed. Every rank calls it with the same groups."""
        samples = [(group.example, rollout.score.failure) for group in groups for rollout in group.rollouts]
        if failed := [(RowId(row.row, row.source_name), failure) for row, failure in samples if failure is not None]:
            found, cause = f"{len(failed)} of {len(samples)} samples failed", "first on {}: {}".format(*failed[0])
            if 2 * len(failed) > len(samples):
                raise agreed(UserError(f"{found}, which is too many to go on; {cause}"))
            self._count("failed", f"{found}, and are neither scored nor trained on; {cause}")

    def observe_first(self, groups: Sequence[RolloutGroup], needs_rewards: bool) -> None:
        """Raises UserError if the first step has no call of the model or no reward, and warns of an idle function."""
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        if not any(rollout.episode.calls for rollout in rollouts):
            remedy = "have the agent call `llm`, or give its client `llm.base_url`"
            if any(rollout.episode.ending == "context" for rollout in rollouts):
                remedy = "their first prompts do not fit, so raise data.max_length"
            raise UserError(
                f"the model answered in none of the {len(rollouts)} episodes of the first step, so nothing would be "
                f"learnt; {remedy}"
            )
        scores = [rollout.score for rollout in rollouts if needs_rewards]
        names = dict.fromkeys(name for score in scores for name in score.parts)
        idle = [f"`{name}`" for name in names if all(score.parts.get(name) is None for score in scores)]
        found = (
            f"{' and '.join(idle)} gave None for all {len(scores)} samples of the first step; check that the rows hold "
            "the answers where it looks, such as in the `column` of its reward.params"
            if idle
            else f"the agent returned no reward in any of the {len(scores)} episodes of the first step; return a "
            "number from it, or set reward.functions"
        )
        if needs_rewards and all(score.reward is None for score in scores):
            raise UserError(f"nothing was scored, so nothing would be learnt: {found}")
        if idle:
            self.warn(printable(f"warning: {found}"))

    def observe(self, step: int, has_signal: bool, clipped_ratio: float, max_new_tokens: int) -> None:
        if has_signal:
            del self.counts["idle"]
        else:
            idle = (
                f"step {step}: no trained sample has had an advantage for {self.counts['idle'] + 1} steps in a row, so "
                "the rewards teach nothing; read rollouts.jsonl for a broken reward, or a task too hard or too easy"
            )
            self._count("idle", idle, _IDLE_STEPS)
        if clipped_ratio > 0.5:
            found = f"samples were cut off at generation.max_new_tokens={max_new_tokens}"
            if self.episodes:
                found = "episodes were ended by a limit, which the metrics episodes/ending/* name"
            remedy = "raise it, or check that the model ends its turns"
            self._count("cut_off", f"step {step}: {clipped_ratio:.0%} of the {found}; {remedy}")

    def _count(self, kind: str, warning: str, least: int = 1) -> None:
        self.counts[kind] += 1
        if self.counts[kind] >= least and self.counts[kind].bit_count() == 1:
            self.warn(f"warning: {warning}")
