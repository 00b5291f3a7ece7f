"""Loads the policy, the reference and the teachers for a job."""

import functools
import hashlib
import json
from collections.abc import Collection, Container, Iterable, Sequence
from typing import Any

import torch

from framework.config.model import ModelConfig, PeftConfig
from framework.data.example import Example
from framework.distributed.agreement import on_first
from framework.distributed.mesh import Mesh
from framework.engine.deepspeed import deepspeed_config, release_frozen, serve_frozen
from framework.errors import UserError
from framework.job import Job
from framework.model.adapter import Adapter
from framework.model.loading import draw_score_layer, frozen_names, grow_vocabulary, load_model, resolve_dtype
from framework.model.merging import head_of, lora_layers, stock_parameters
from framework.model.mlp_chunks import chunk_mlps, chunk_tokens
from framework.model.patterns import matching, trained_names
from framework.model.recompute import recompute_layers
from framework.model.runner import ModelRunner
from framework.model.scorer import Scorer
from framework.model.selfcheck import check_against_stock
from framework.model.source import ModelSource
from framework.model.zero3 import fetch_as_one, loading_sharded
from framework.packing.budget import pack_budget
from framework.step.logp_cache import LogpCache
from framework.step.passes import Passes, Teachers
from framework.step.reference import CachedReference, LiveReference, Reference
from framework.system.cache import cache_dir


def load_policy(
    job: Job, mesh: Mesh, already_trained: Collection[str] = (), keeping: Container[int] = ()
) -> ModelRunner:
    """Loads the model to train. An engine then moves it to the device, and makes it able to run if it is sharded.

    `already_trained` names a checkpoint's parameters. They go on training even if the family freezes them, which the
    first release passed over; frozen now, they would be missing from the next checkpoint. `keeping` has the numbers
    of the layers that keep their attention's result across checkpointing.
    """
    config = job.config
    policy = _load(job, job.source, config.model, config.peft, mesh, already_trained)
    named = trained_names(policy.scorer.model)
    for pattern in config.model.freeze:
        for parameter in matching(named, pattern, "model.freeze"):
            parameter.requires_grad_(False)
    if config.model.freeze and not policy.scorer.trained_parameters():
        raise UserError("model.freeze leaves nothing to train; take some patterns out")
    if not policy.scorer.trained_parameters():
        raise UserError("the model's family freezes all that this run would train; leave some layers out in `prepare`")
    if config.model.gradient_checkpointing:
        offload = config.model.offload_activations and mesh.device.type != "cpu"
        recompute_layers(job.source.family.body(policy.scorer.model), offload, keeping)
        policy.scorer.model.enable_input_require_grads()  # as transformers' own checkpointing does
    if policy.adapter is not None and config.peft.merge:
        policy.adapter.check_mergeable()
    return policy


def load_reference(job: Job, policy: ModelRunner, passes: Passes, batches: Iterable[Sequence[Example]]) -> Reference:
    """The reference that `reference=` asks for.

    Call it before the policy moves; `batches` are all that it will score.
    """
    config = job.config
    other = functools.cache(lambda: _frozen(job, policy, job.reference_source(), config.model))
    if config.reference_is_live(job.objective.online):
        return LiveReference(policy if config.reference_in_policy else other(), passes)

    reference = CachedReference(_cache(job, policy))
    if config.reference.path is None:
        reference.fill(batches, lambda: policy, passes)
        return reference
    reference.fill(batches, other, passes)  # it is loaded only if the cache lacks something
    if other.cache_info().currsize:
        release_frozen(other())
    return reference


def load_teachers(job: Job, policy: ModelRunner) -> Teachers:
    """The teachers, which ZeRO-3 shards as it does the policy."""
    teacher, sources = job.config.teacher, job.teacher_sources()
    models = {
        name: _frozen(job, policy, source, teacher.settings(job.config.model)) for name, source in sources.items()
    }
    return Teachers(models, teacher.column)


def _frozen(job: Job, policy: ModelRunner, source: ModelSource, settings: ModelConfig) -> ModelRunner:
    frozen = _load(job, source, settings, PeftConfig(), policy.mesh)
    frozen.kernel = policy.kernel
    serve_frozen(frozen, job.config.zero)
    if job.config.model.startup_check:
        check_against_stock(frozen)
    return frozen


def _cache(job: Job, policy: ModelRunner) -> LogpCache:
    def key() -> str:
        quantized = job.config.reference.path is None and job.config.peft.name == "qlora"
        tokens = len(job.vocabulary.tokenizer), job.vocabulary.added_ids, job.vocabulary.embeddings
        described = [job.reference_source().fingerprint(), str(policy.dtype), quantized, tokens]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32]

    return LogpCache(cache_dir("reference") / on_first(policy.mesh.world, key))  # one reader of the weights is enough


def _load(
    job: Job,
    source: ModelSource,
    settings: ModelConfig,
    peft: PeftConfig,
    mesh: Mesh,
    already_trained: Collection[str] = (),
) -> ModelRunner:
    config = job.config
    dtype = resolve_dtype(settings, mesh.device)
    keep_start = job.objective.reference and config.reference.path is None
    if source.stored_adapter is not None:
        source.stored_adapter.check(
            continued=peft.name != "none", keep_start=keep_start, sharded=config.zero.stage == 3
        )
    # These are found on a skeleton, which cannot be built while parameters are being sharded.
    _ = source.adapter_vocabulary, source.names_as_stored
    sharding = functools.partial(
        loading_sharded, deepspeed_config(config.zero, dtype) if config.zero.stage == 3 else None
    )
    with sharding():
        model = load_model(source, settings, job.vocabulary, mesh.device, quantize=peft.name == "qlora")
    if source.classifier and not source.stores_classifier:
        draw_score_layer(model, config.train.seed)
    frozen, adapter = frozen_names(model, source), None
    if peft.name != "none":
        torch.manual_seed(config.train.seed)  # a new adapter is the same on every rank, in every layout
        adapter = Adapter.attach(model, source, peft, bool(job.vocabulary.added_ids), keep_start)
    else:
        if source.adapter is not None:
            Adapter.attach(model, source, peft, train_embeddings=False, keep_start=False).fold_in()
            with sharding():
                grow_vocabulary(model, job.vocabulary)
        model.requires_grad_(False)  # a vision tower is kept, but never run
        source.family.body(model).requires_grad_(True)
        head_of(model).requires_grad_(True)
    for buffer in model.buffers():  # DeepSpeed leaves a model that was loaded in shards where it is
        buffer.data = buffer.data.to(mesh.device)
    scorer = Scorer(model, source.family, adapter, config.model.head_chunk_tokens, not config.model.disable_dropout)
    kept = [parameter for name, parameter in scorer.trained_parameters().items() if name in already_trained]
    _freeze(model, frozen)
    for parameter in kept:
        parameter.requires_grad_(True)
    if chunk := _mlp_chunk(job, mesh):
        chunk_mlps(source.family.body(model), chunk)
    # A LoRA on a bare parameter, as on stacked experts, reads weights without entering the modules that own them.
    on_parameters = [layer for layer in lora_layers(model) if hasattr(layer, "parameter_name")]
    for layer in on_parameters:
        fetch_as_one(layer)
    if chunk or on_parameters:
        model.enable_input_require_grads()  # such a module's gradients are reduced on the way to its input
    return ModelRunner(scorer, source, adapter, mesh, dtype)


def _mlp_chunk(job: Job, mesh: Mesh) -> int:
    config, degree = job.config, mesh.sp.size
    if not len(job.splits.train):  # as in an export
        return 0
    budget = pack_budget(config, job.splits.train.longest, job.objective.online, degree, mesh.device.type)
    return chunk_tokens(
        config.model.mlp_chunk_tokens, max(budget, job.splits.train.longest) // degree, config.has_dropout
    )


def _freeze(model: Any, names: frozenset[str]) -> None:
    """Freezes these stock parameters, and the adapter's layers on them."""
    for name, parameter, layers in stock_parameters(model):
        if name in names:
            for part in (parameter, *layers):
                part.requires_grad_(False)
