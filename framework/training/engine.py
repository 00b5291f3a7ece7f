"""DeepSpeed, behind the few things that the trainer asks of it."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.checkpoint.tensors import Partition
from framework.config.model import ZeroConfig
from framework.config.training import OptimConfig
from framework.model.adapter import is_classifier
from framework.model.loss_parameters import OF_LOSS, LossParameters
from framework.model.runner import ModelRunner
from framework.model.zero3 import full_shape, resting, settle, settle_with
from framework.system.libraries import quiet_prints, show_needed_warnings
from framework.training.lockstep import Lockstep
from framework.training.optimizer import OWN_LR, WHOLE, build_optimizer

_BUCKETS = 20
_MOST_ELEMENTS = 1_000_000_000  # DeepSpeed's default, which is 20 buckets of the default size


def working_elements(zero: ZeroConfig) -> int:
    """How many elements ZeRO-3 keeps gathered for reuse, and how many of a rank's it updates at a time."""
    return min(_BUCKETS * zero.bucket_size, _MOST_ELEMENTS)


def manage_fetching(policy: ModelRunner, fetcher: Any) -> None:
    """Gives each kind of pass its own trace, and lets `gathered` end the fetches of this `DeepSpeedZeRoOffload`.

    ZeRO-3 records the order in which a pass enters modules, and prefetches by that trace. With DeepSpeed's one trace, a
    pass with the adapter off would discard it, and a pass without gradient would end by prefetching backward's weights.
    """
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

    @cache
    def coordinator(_gradient: bool, _starting: bool) -> Any:
        return PartitionedParameterCoordinator(
            prefetch_bucket_sz=fetcher._prefetch_bucket_sz,
            max_reuse_distance_in_numel=fetcher._max_reuse_distance_in_numel,
            max_available_parameters_in_numel=fetcher._max_available_parameters_in_numel,
            allgather_stream=fetcher._DeepSpeedZeRoOffload__allgather_stream,
            # Shared, so that a pass of any kind starts by ending what the last one left under way.
            inflight_param_registry=fetcher.module.ds_inflight_param_registry,
        )

    def choose(module: Any, inputs: tuple[Any, ...]) -> None:
        fetcher.param_coordinator = chosen = coordinator(torch.is_grad_enabled(), policy.starting)
        # A stock classifier's pass starts as ours does, and would follow its trace. But it reads a convolution's weight
        # without entering the module, and there DeepSpeed does not wait for a prefetch.
        no_mixer = inputs[2:3] == (None,)
        if no_mixer and is_classifier(module.model) and not chosen.is_invalid_trace():
            chosen._invalidate_trace()

    fetcher.forward_hooks.append(policy.module.register_forward_pre_hook(choose, prepend=True))
    settle_with(policy.module.parameters(), fetcher.partition_all_parameters)


def start_deepspeed() -> None:
    """Joins DeepSpeed to the process group that exists. From then on, rank 0 shows the warnings that a user needs."""
    import deepspeed

    if torch.distributed.get_rank() == 0:
        show_needed_warnings()
    # On CPU it would spend a minute compiling a shared-memory collective, under a lock that a killed build leaves
    # behind. The module is taken from sys.modules because the attribute `deepspeed.comm.torch` is torch itself.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # type: ignore[attr-defined]
    deepspeed.init_distributed(dist_backend=torch.distributed.get_backend(), dist_init_required=False, verbose=False)
    # Its own copy of the group would ignore run.timeout_seconds, and be kept for a later job in this process.
    deepspeed.utils.groups._WORLD_GROUP = torch.distributed.group.WORLD


def deepspeed_config(zero: ZeroConfig, dtype: torch.dtype, max_grad_norm: float = 0.0) -> dict[str, Any]:
    """DeepSpeed's own config for these settings. Gradients are always summed and sent in float32."""
    if dtype == torch.bfloat16:
        zero.check_bfloat16()
    cuda = torch.cuda.is_available()
    sharding: dict[str, Any] = {
        "stage": zero.stage,
        "overlap_comm": cuda and zero.stage >= 2 and zero.overlap_comm,
        "reduce_bucket_size": zero.bucket_size,
        "allgather_bucket_size": zero.bucket_size,
        # A prefetch is under way while attention communicates, whatever DeepSpeed's own `overlap_comm` says.
        "stage3_prefetch_bucket_size": zero.bucket_size if zero.overlap_comm else 0,
        "stage3_param_persistence_threshold": zero.persistence_threshold,
        "stage3_max_reuse_distance": working_elements(zero),
        "stage3_max_live_parameters": working_elements(zero),
        "sub_group_size": working_elements(zero),
    }
    for key, wanted in (("offload_optimizer", zero.offload_optimizer), ("offload_param", zero.offload_params)):
        if wanted:
            sharding[key] = {"device": "cpu", "pin_memory": cuda}
    return {
        # The loop decides how many packs make a step, and scales the loss itself.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": max_grad_norm if zero.stage else 0.0,
        "zero_optimization": sharding,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # Stage 1 then frees each bfloat16 gradient as it adds it to the float32 sum, and never holds a whole model's.
        "bf16": {"enabled": dtype == torch.bfloat16, "immediate_grad_update": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        # This timer would wait for the device before every forward pass.
        "timers": {"throughput": {"enabled": False}},
    }


class Engine:
    """Trains a model under DeepSpeed. ZeRO shards over all ranks, those of an SP group included."""

    def __init__(
        self, policy: ModelRunner, zero: ZeroConfig, optim: OptimConfig, critic_lr: float | None = None
    ) -> None:
        import deepspeed

        self._ranks, self._max_grad_norm = policy.mesh.world.size, optim.max_grad_norm
        if self._ranks == 1 and policy.dtype == torch.float32 and zero.stage < 3 and not zero.offload_optimizer:
            zero = replace(zero, stage=0)  # nothing can be sharded, and the others would copy weights and gradients
        self._loss: LossParameters | None = getattr(policy.module, "loss", None)
        of_loss = {} if self._loss is None else self._loss.named
        self.optimizer = build_optimizer(policy, optim, of_loss, critic_lr)
        trained = policy.module.trained_parameters() | of_loss
        # DeepSpeed is about to put its flat buffers in the place of each group's parameters.
        whole = {own: group for group in self.optimizer.param_groups if group[WHOLE] for own in group["params"]}
        self._whole = {name: whole[parameter] for name, parameter in trained.items() if parameter in whole}
        self._device, self._dtype = policy.mesh.device, policy.dtype
        self._norm: Tensor | None = None
        if zero.stage == 0:
            self.optimizer.register_step_pre_hook(self._clip)
        self.lockstep = Lockstep(policy.module, zero.stage, policy.mesh.world)
        config = deepspeed_config(zero, policy.dtype, optim.max_grad_norm)
        with quiet_prints():
            self._engine, *_ = deepspeed.initialize(model=policy.module, optimizer=self.optimizer, config=config)
        self._engine.enable_backward_allreduce = self._ranks > 1 or zero.stage > 0
        # Stages 0 and 1 copy gradients together to send them, by default 500 million at a time.
        self._engine.allreduce_gradients = partial(self._engine.allreduce_gradients, bucket_size=zero.bucket_size)
        if zero.stage == 3:
            manage_fetching(policy, self._engine.optimizer.parameter_offload)
        self.partition = Partition(trained, self.optimizer, self._engine.optimizer, zero.stage, policy.mesh.world)
        policy.forward = self._engine
        policy.module.train()

    @property
    def warming_up(self) -> bool:
        """Whether the next step updates the loss's own parameters alone."""
        return self._loss is not None and self._loss.warming_up

    def backward(self, loss: Tensor) -> None:
        """Adds a pack's gradient to the step's, which is the sum over all calls on all ranks."""
        # DeepSpeed averages over the ranks, which this scale undoes.
        # A loss that is not finite spoils its gradient, and so all ranks skip the step with no further exchange.
        scale = torch.where(loss.detach().isfinite(), float(self._ranks), math.nan)
        self._engine.backward(loss * scale, scale_wrt_gas=False)

    def step(self, lr: float, schedule: float = 1.0) -> float:
        """Gives the gradient's norm before clipping, and updates the weights if that is finite.

        `schedule` is the factor on `lr`, or on a group's own learning rate.
        """
        self.lockstep.compare()
        for group in self.optimizer.param_groups:
            group["lr"] = schedule * (lr if group[OWN_LR] is None else group[OWN_LR])
        alone = self.warming_up
        self._step_only(lambda group: group[OF_LOSS]) if alone else self._engine.step()
        if self._loss is not None:
            self._loss.steps += 1
        if getattr(self._engine.optimizer, "overflow", False):
            return math.nan
        norm = float(self._engine.get_global_grad_norm() if self._norm is None else self._norm)
        if self._whole and math.isfinite(norm) and not alone:
            self._update_whole_matrices()
        return norm

    def drop_gradient(self) -> None:
        """Clears the gradient. Each stage keeps it in buffers of its own, which only the end of a step resets."""
        self._step_only(lambda group: False)

    def close(self) -> None:
        self._engine.destroy()

    def _step_only(self, chosen: Callable[[Mapping[str, Any]], bool]) -> None:
        """Ends a step in which the optimizer sees only some groups. The others keep their weights and their state."""
        optimizer: Any = self.optimizer
        whole_step = optimizer.step

        def step(*arguments: Any, **keywords: Any) -> None:
            groups = optimizer.param_groups  # DeepSpeed has just put here those that it wants stepped
            optimizer.param_groups = list(filter(chosen, groups))
            try:
                if optimizer.param_groups:
                    whole_step(*arguments, **keywords)
            finally:
                optimizer.param_groups = groups

        optimizer.step = step
        try:
            self._engine.step()
        finally:
            optimizer.step = whole_step

    @torch.no_grad()
    def _update_whole_matrices(self) -> None:
        """Finishes the step of an optimizer such as Muon, which has left a direction for each flat shard. Collective.

        Each matrix's direction is put together on one rank, in turn, so the ranks share the work. That rank calls
        `whole_update`, and every rank then takes its own elements of the result from the master weights.
        """
        partition, device, names = self.partition, self._device, list(self._whole)
        optimizer, world = partition.optimizer, partition.world
        given, held = ({part.name: part for part in parts} for parts in (partition.to_write(), partition.held()))
        for first in range(0, len(names), world.size):
            shapes = {name: full_shape(partition.parameters[name]) for name in names[first : first + world.size]}
            mine = None
            for owner, (name, shape) in enumerate(shapes.items()):
                direction = torch.zeros(shape, device=device)
                if (part := given.get(name)) is not None and part.master in optimizer.directions:
                    direction.view(-1)[part.start : part.stop] = part.of(optimizer.directions[part.master])
                if world.size > 1:
                    dist.reduce(direction, owner)
                mine = direction if owner == world.index else mine
            if mine is not None:
                mine = optimizer.whole_update(mine.to(self._dtype)).float().contiguous()
            for owner, (name, shape) in enumerate(shapes.items()):
                update = mine if mine is not None and owner == world.index else torch.empty(shape, device=device)
                if world.size > 1:
                    dist.broadcast(update, owner)
                if (part := held.get(name)) is not None:
                    own = update.view(-1)[part.start : part.stop].to(part.master.device)
                    part.of(part.master).sub_(own, alpha=self._whole[name]["lr"])
        optimizer.directions.clear()
        partition.publish()

    def _clip(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Measures and clips the gradient at stage 0, where DeepSpeed reports no norm."""
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        self._norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        if not self._norm.isfinite():
            optimizer.zero_grad()  # it passes over parameters that have no gradient
        elif self._max_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, self._max_grad_norm, self._norm)


def serve_frozen(policy: ModelRunner, zero: ZeroConfig) -> None:
    """Makes a model that is never trained ready to run. Sharded weights need an engine to fetch them."""
    policy.module.requires_grad_(False).eval()
    if not policy.sharded:
        policy.module.to(policy.mesh.device)
        return
    import deepspeed

    with quiet_prints():
        engine, *_ = deepspeed.initialize(model=policy.module, config=deepspeed_config(zero, policy.dtype))
    manage_fetching(policy, engine.optimizer)
    policy.forward = engine
    policy.module.eval()


def release_frozen(policy: ModelRunner) -> None:
    """Frees a frozen model's weights at once. DeepSpeed's hooks would keep the model itself alive."""
    settle(policy.module.parameters())
    for parameter in policy.module.parameters():
        resting(parameter).data = resting(parameter).new_empty(0)
