"""The mistakes in a trainer's settings that can be found before any weights load."""

from collections.abc import Callable, Collection
from itertools import islice

import numpy as np
import torch

from framework.config import Config
from framework.data.example import Continuation, Example
from framework.data.tokenize.vocabulary import load_vocabulary
from framework.errors import UserError
from framework.model.activations import checkpointable, gated_mlps
from framework.model.loading import matching, trained_names
from framework.model.routers import TURN_OFF, balancing_weight
from framework.model.source import ModelSource
from framework.model.stored import check_fit
from framework.online.checks import check_agent, check_online
from framework.packing.collator import Collator, collate
from framework.parallel import ring_flash_attn
from framework.parallel.exchanges import NO_SELECTIONS
from framework.system import libraries
from framework.training.job import Job, TrainerSpec
from framework.training.objective import Objective
from framework.training.optimizer import configured_optimizer
from framework.training.teachers import prompt_function, require_lesson

_ROWS_LOOKED_AT = 100  # for a teacher's prompt; a later row without one is found when it comes


def check_trainer(spec: TrainerSpec) -> None:
    """Raises UserError for a model, a layout or an optimizer that cannot be trained exactly."""
    config = spec.config
    skeleton = check_model(spec.source, spec.longest_sequence)
    if config.model.gradient_checkpointing:
        checkpointable(spec.source.family.body(skeleton))
    if config.model.mlp_chunk_tokens and not gated_mlps(spec.source.family.body(skeleton)):
        raise UserError("model.mlp_chunk_tokens is set, but this model has no dense gated MLP to cut; remove it")
    if balancing_weight(spec.source.text_config) and spec.source.classifier:
        raise UserError(f"model.path asks for the routers' loss, which a classifier does not have; {TURN_OFF}")
    if config.sp.name in ("ulysses", "hybrid") and getattr(spec.source.family, "selects_keys", False):
        raise UserError(f"model.path: {NO_SELECTIONS}")
    check_backend(config, spec.plugin("collator", "collators", 1))
    if config.peft.name == "qlora":
        libraries.require("bitsandbytes", "qlora", "peft=qlora")
    configured_optimizer(config.optim)
    for pattern in config.model.freeze if config.peft.name == "none" else ():
        matching(trained_names(skeleton), pattern, "model.freeze")


def check_objective(
    spec: TrainerSpec, objective: Objective, rows: int, key: str = "len(rows)", loaded: Collection[str] = ()
) -> None:
    """Raises UserError unless the objective can be computed on so many rows. Errors call that number `key`.

    A `reference` or `teachers` that are `loaded` have been checked before.
    """
    config, name = spec.config, objective.algo.loss or objective.algo.name
    if objective.scores != spec.source.classifier:
        wanted = "a classifier; open the trainer with algo=reward" if objective.scores else "a language model"
        raise UserError(f"the loss `{name}` needs {wanted}")
    if objective.statistic is not None and rows < objective.statistic.min_rows:
        raise UserError(
            f"{key}={rows} is too small: the loss `{name}` compares the rows of a step with one another; use "
            f"{objective.statistic.min_rows} or more"
        )
    if objective.reference and (path := config.reference.path) is not None and "reference" not in loaded:
        check_model(spec.reference_source(), spec.longest_sequence)
        theirs = load_vocabulary(path, config.data, "reference.path").tokenizer.get_vocab()
        if not theirs.items() <= spec.vocabulary.tokenizer.get_vocab().items():
            raise UserError(f"reference.path={path} has another vocabulary than model.path; use a model of its family")
    if objective.teacher and "teachers" not in loaded:
        _check_teachers(spec, name)


def check_rollouts(spec: TrainerSpec, uses_reference: bool = False, uses_rewards: bool = False) -> None:
    """Raises UserError for a mistake in the settings of the generator, the rewards or the agent."""
    check_online(spec.config, uses_reference, uses_rewards)
    check_agent(spec.config, spec.vocabulary)


def check_model(source: ModelSource, longest_sequence: int) -> torch.nn.Module:
    """Gives the model's skeleton, or raises UserError if it cannot be trained exactly on sequences of this length."""
    skeleton = source.skeleton()
    check_fit(source.key, source.path, source.base_skeleton() if source.adapter_vocabulary else skeleton)
    limit = source.family.exact_length
    if limit is not None and longest_sequence > limit:
        raise UserError(
            f"{source.key}: past {limit} tokens this model's RoPE depends on what else is in a pack, and the data "
            f"has {longest_sequence}; set data.max_length={limit}, or change to YaRN in model.config_overrides"
        )
    if (limit := source.position_limit) is not None and longest_sequence > limit:
        raise UserError(
            f"{source.key}: this model has embeddings for {limit} positions, and the data has sequences of "
            f"{longest_sequence} tokens; set data.max_length={limit}"
        )
    return skeleton


def _check_teachers(spec: TrainerSpec, loss: str) -> None:
    config, sources = spec.config, spec.teacher_sources()
    if not config.teacher.named:
        raise UserError(f"the loss `{loss}` learns from a teacher; set teacher.path")
    prompt_function(config)
    for example in islice(spec.splits.train, _ROWS_LOOKED_AT) if isinstance(spec, Job) else ():
        require_lesson(config, example)
    ours, rows = spec.vocabulary.tokenizer.get_vocab(), spec.source.text_config.vocab_size
    for source in sources.values():
        check_model(source, spec.longest_sequence)
        path = source.adapter or source.path
        if load_vocabulary(path, config.data, source.key).tokenizer.get_vocab() != ours:
            raise UserError(
                f"{source.key}={path} has another vocabulary than model.path, so their distributions cannot be "
                "compared; use a teacher with the same tokenizer, or fine-tune on its samples from task=generate"
            )
        if (theirs := source.text_config.vocab_size) < rows:
            raise UserError(
                f"{source.key}={path} has {theirs} logits, and the policy has {rows}, of which the teacher would give "
                "the rest no chance; use a teacher with as many or more"
            )


def check_backend(config: Config, collator: Callable[[int], Collator]) -> None:
    """Raises UserError for settings that `sp.backend=ring_flash_attn` cannot run."""
    if config.sp.backend == "native":
        return
    setting = "sp.backend=ring_flash_attn"
    if config.sp.name not in ring_flash_attn.VARIANTS:
        raise UserError(f"{setting} has no sp={config.sp.name}; use one of {', '.join(ring_flash_attn.VARIANTS)}")
    # Two made-up rows of unequal length show what kind of pack the collator makes.
    rows = [Example(0, np.zeros(n, np.int32), (Continuation(np.zeros(n, np.int32), np.ones(n, bool)),)) for n in (2, 9)]
    ring_flash_attn.check_forest(config.sp.name, collate(rows, collator(2)).forest, f"collator={config.collator.name}")
    ring_flash_attn.library()
    if config.model.dtype == "float32":
        raise UserError(f"{setting} needs 16-bit attention; use model.dtype=bfloat16, or sp.backend=native")
