"""Loads the policy and the frozen models beside it."""

import functools
from collections.abc import Collection, Container
from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from framework.config.model import ModelConfig, PeftConfig
from framework.data.tokenize.grammar import Grammars
from framework.errors import UserError
from framework.model.activations import chunk_mlps, chunk_tokens, recompute_layers
from framework.model.adapter import Adapter, head_of, lora_layers, stock_parameters
from framework.model.fused import fuse
from framework.model.loading import (
    draw_score_layer,
    frozen_names,
    grow_vocabulary,
    load_model,
    matching,
    resolve_dtype,
    trained_names,
)
from framework.model.runner import ModelRunner, ModelWithHead
from framework.model.selfcheck import check_against_stock, check_pictures
from framework.model.source import ModelSource
from framework.model.tower import Remembered, Tower, tower_parameters
from framework.model.zero3 import fetch_as_one, loading_sharded
from framework.parallel.mesh import Mesh
from framework.training.engine import deepspeed_config, serve_frozen
from framework.training.job import TrainerSpec
from framework.training.kernel_choice import fuses


def load_policy(
    spec: TrainerSpec, mesh: Mesh, already_trained: Collection[str] = (), keeping: Container[int] = ()
) -> ModelRunner:
    """Loads the model to train. An engine then moves it to the device, and makes it able to run if it is sharded.

    `already_trained` names a checkpoint's parameters. They go on training even if the family freezes them, which the
    first release passed over; frozen now, they would be missing from the next checkpoint. `keeping` has the numbers
    of the layers that keep their attention's result across checkpointing.
    """
    config = spec.config
    policy = _load(spec, spec.source, config.model, config.peft, mesh, already_trained)
    policy.grammars = Grammars(spec.vocabulary)
    named = trained_names(policy.model)
    for pattern in config.model.freeze:
        for parameter in matching(named, pattern, "model.freeze"):
            parameter.requires_grad_(False)
    if not policy.module.trained_parameters():
        culprit = "model.freeze" if config.model.freeze else "the `prepare` of the model's family"
        raise UserError(f"{culprit} leaves nothing to train; freeze less")
    if policy.tower is not None and not any(weight.requires_grad for weight in policy.tower.weights):
        policy.remember_pictures(Remembered())
    if config.model.gradient_checkpointing:
        offload = config.model.offload_activations and mesh.device.type != "cpu"
        recompute_layers(spec.source.family.body(policy.model), offload, keeping)
        _ask_for_input_gradients(policy.model)  # as transformers' own checkpointing does
        for part in policy.tower.parts if policy.tower else ():
            if any(isinstance(module, GradientCheckpointingLayer) for module in part.modules()):
                recompute_layers(part, offload=False)
    if policy.adapter is not None and config.peft.merge:
        policy.adapter.check_mergeable()
    return policy


def load_frozen(spec: TrainerSpec, policy: ModelRunner, source: ModelSource, settings: ModelConfig) -> ModelRunner:
    """A reference or a teacher, ready to run beside the policy."""
    frozen = _load(spec, source, settings, PeftConfig(), policy.mesh)
    frozen.kernel = policy.kernel
    if policy.tower is not None and source is spec.source and frozen.dtype == policy.dtype:
        frozen.remember_pictures(policy.tower.remembered)
    serve_frozen(frozen, spec.config.zero)
    if spec.config.model.startup_check:
        check_against_stock(frozen)
    if spec.has_pictures:
        check_pictures(frozen, policy)
    return frozen


def _load(
    spec: TrainerSpec,
    source: ModelSource,
    settings: ModelConfig,
    peft: PeftConfig,
    mesh: Mesh,
    already_trained: Collection[str] = (),
) -> ModelRunner:
    config = spec.config
    dtype = resolve_dtype(settings, mesh.device)
    if source.stored_adapter is not None:
        source.stored_adapter.check(continued=peft.name != "none", sharded=config.zero.stage == 3)
    # These are found on a skeleton, which cannot be built while parameters are being sharded.
    _ = source.adapter_vocabulary, source.names_as_stored
    sharding = functools.partial(
        loading_sharded, deepspeed_config(config.zero, dtype) if config.zero.stage == 3 else None
    )
    with sharding():
        model = load_model(source, settings, spec.vocabulary, mesh.device, quantize=peft.name == "qlora")
    if source.classifier and not source.stores_classifier:
        draw_score_layer(model, config.train.seed)
    frozen, adapter = frozen_names(model, source), None
    if peft.name != "none":
        with torch.random.fork_rng([mesh.device] if mesh.device.type == "cuda" else []):
            torch.manual_seed(config.train.seed)  # a new adapter is the same on every rank, in every layout
            new_tokens = bool(spec.vocabulary.added_ids)
            adapter = Adapter.attach(model, source, peft, new_tokens, already_trained, settings.freeze)
    else:
        if source.adapter is not None:
            Adapter.attach(model, source, peft, train_embeddings=False).fold_in()
            with sharding():
                grow_vocabulary(model, spec.vocabulary)
        model.requires_grad_(False)  # a tower for sound is kept, but never run
        source.family.body(model).requires_grad_(True)
        head_of(model).requires_grad_(True)
        for parameter in tower_parameters(model, source.family):
            parameter.requires_grad_(True)
    for buffer in model.buffers():  # DeepSpeed leaves a model that was loaded in shards where it is
        buffer.data = buffer.data.to(mesh.device)
    module = ModelWithHead(
        model, source.family, adapter, config.model.head_chunk_tokens, not config.model.disable_dropout
    )
    if fuses(spec, mesh):
        fuse(source.family.body(model))
        for head in filter(None, (module.head, module.starting_head)):
            head.logits = replace(head.logits, fused=True)
    tower = set(tower_parameters(model, source.family))
    if tower and spec.may_see and spec.vocabulary.pictures:
        module.tower = Tower(model, source.family, spec.vocabulary.pictures, dtype)
        module.tower.checked = not config.model.startup_check
    kept = [parameter for name, parameter in module.trained_parameters().items() if name in already_trained]
    for parameter in tower if already_trained or not spec.trains_tower else ():  # a checkpoint's goes on as it was
        parameter.requires_grad_(False)
    _freeze(model, frozen)
    for parameter in kept:
        parameter.requires_grad_(True)
    share = spec.largest_pack(mesh) // mesh.sp.size
    if chunk := chunk_tokens(config.model.mlp_chunk_tokens, share, config.has_dropout):
        chunk_mlps(source.family.body(model), chunk)
    # A LoRA on a bare parameter, as on stacked experts, reads weights without entering the modules that own them.
    on_parameters = [layer for layer in lora_layers(model) if hasattr(layer, "parameter_name")]
    for layer in on_parameters:
        fetch_as_one(layer)
    if chunk or on_parameters:
        _ask_for_input_gradients(model)  # such a module's gradients are reduced on the way to its input
    return ModelRunner(module, source, adapter, mesh, dtype)


def _ask_for_input_gradients(model: Any) -> None:
    """transformers' own method would also have a frozen tower keep its activations."""
    model.get_input_embeddings().register_forward_hook(lambda _, __, embeddings: embeddings.requires_grad_())


def _freeze(model: Any, names: frozenset[str]) -> None:
    """Freezes these stock parameters, and the adapter's layers on them."""
    for name, parameter, layers in stock_parameters(model):
        if name in names:
            for part in (parameter, *layers):
                part.requires_grad_(False)
