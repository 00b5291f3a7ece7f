"""The mistakes that would stop training and can be found before any weights load."""

import os
from collections.abc import Callable

import numpy as np
import torch

from framework.config import Config
from framework.config.model import ModelConfig
from framework.data.example import Continuation, Example
from framework.data.tokenize.vocabulary import Vocabulary, load_vocabulary
from framework.engine.optimizer import configured_optimizer
from framework.errors import UserError
from framework.job import Job
from framework.model import liger
from framework.model.mlp_chunks import gated_mlps
from framework.model.patterns import matching, trained_names
from framework.model.recompute import checkpointable
from framework.model.routers import TURN_OFF, balancing_weight
from framework.model.source import ModelSource
from framework.model.stored_weights import check_fit
from framework.online.checks import check_agent, check_online
from framework.packing.collator import Collator, collate
from framework.parallel.exchanges import ring_flash_attn
from framework.parallel.exchanges.ulysses import NO_SELECTIONS
from framework.step.records import RecordBuilder
from framework.system import extras
from framework.training.loss_check import check_loss
from framework.training.size_check import check_size
from framework.training.unread_keys import check_settings


def check_job(job: Job) -> None:
    """Raises UserError for all that would stop training and can be known now."""
    config, objective = job.config, job.objective
    check_size(job)
    skeleton = check_model(job.source, config.model, job.longest_sequence)
    if config.model.gradient_checkpointing:
        checkpointable(job.source.family.body(skeleton))
    if config.model.mlp_chunk_tokens and not gated_mlps(job.source.family.body(skeleton)):
        raise UserError("model.mlp_chunk_tokens is set, but this model has no dense gated MLP to cut; remove it")
    if balancing_weight(job.source.text_config) and job.source.classifier:
        raise UserError(f"model.path asks for the routers' loss, which a classifier does not have; {TURN_OFF}")
    if config.sp.name in ("ulysses", "hybrid") and getattr(job.source.family, "selects_keys", False):
        raise UserError(f"model.path: {NO_SELECTIONS}")
    check_backend(config, job.plugin("collator", "collators", 1))
    if config.peft.name == "qlora":
        extras.require("bitsandbytes", "qlora", "peft=qlora")
    if objective.statistic is not None and config.train.batch_size < objective.statistic.min_rows:
        raise UserError(
            f"train.batch_size={config.train.batch_size} is too small: algo={config.algo.name} compares the rows "
            f"of a step with one another; use {objective.statistic.min_rows} or more"
        )
    if objective.online:
        check_online(config, objective.reference, objective.rewards)
        check_agent(config, job.vocabulary)
    elif config.env.episodes:
        raise UserError(f"env={config.env.name} is set, but algo={config.algo.name} generates nothing; use algo=grpo")
    if objective.reference and config.reference.path is not None:
        check_model(job.reference_source(), config.model, job.longest_sequence)
        check_reference_vocabulary(config, config.reference.path, job.vocabulary)
    if objective.teacher:
        _check_teachers(job)
    configured_optimizer(config.optim)
    for pattern in config.model.freeze if config.peft.name == "none" else ():
        matching(trained_names(skeleton), pattern, "model.freeze")
    records = RecordBuilder(objective, config.algo, config.rollout_tokens)
    check_loss(records, across_packs=config.task.name != "verify")  # which is there to measure that
    check_settings(job)


def check_model(source: ModelSource, settings: ModelConfig, longest_sequence: int) -> torch.nn.Module:
    """Gives the model's skeleton, or raises UserError if it cannot be trained exactly on sequences of this length."""
    skeleton = source.skeleton()
    check_fit(source.key, source.path, source.base_skeleton() if source.adapter_vocabulary else skeleton)
    if settings.liger:
        _check_liger(source.family.body(skeleton))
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


def _check_liger(body: torch.nn.Module) -> None:
    extras.require("liger_kernel", "liger", "model.liger=true")
    if not torch.cuda.is_available() and not os.environ.get("TRITON_INTERPRET"):
        raise UserError("model.liger=true needs a GPU; remove it")
    liger.fusable(body)


def check_reference_vocabulary(config: Config, path: str, vocabulary: Vocabulary) -> None:
    theirs = load_vocabulary(path, config.data, "reference.path").tokenizer.get_vocab()
    if not theirs.items() <= vocabulary.tokenizer.get_vocab().items():
        raise UserError(f"reference.path={path} has another vocabulary than model.path; use a model of its family")


def _check_teachers(job: Job) -> None:
    config, sources = job.config, job.teacher_sources()
    if not sources:
        raise UserError(f"algo={config.algo.loss or config.algo.name} learns from a teacher; set teacher.path")
    ours, rows = job.vocabulary.tokenizer.get_vocab(), job.source.text_config.vocab_size
    for source in sources.values():
        check_model(source, config.teacher.settings(config.model), job.longest_sequence)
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
