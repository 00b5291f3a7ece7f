"""How ZeRO-3 fetches weights: how far ahead, how many it keeps, and by which trace.

ZeRO-3 records the order in which a pass enters modules, and then prefetches by that trace. DeepSpeed keeps one trace
for a model. A pass with the adapter off would discard it, and a pass without gradient would end by prefetching
backward's weights. So each kind of pass gets a trace of its own here.
"""

import functools
from typing import Any

import torch

from framework.config.parallel import ZeroConfig
from framework.model.merging import is_classifier
from framework.model.runner import ModelRunner
from framework.model.zero3 import settle_with

_BUCKETS = 20
_MOST_ELEMENTS = 1_000_000_000  # DeepSpeed's default, which is 20 buckets of the default size


def working_elements(zero: ZeroConfig) -> int:
    """How many elements ZeRO-3 keeps gathered for reuse, and how many of a rank's it updates at a time."""
    return min(_BUCKETS * zero.bucket_size, _MOST_ELEMENTS)


def fetching_config(zero: ZeroConfig) -> dict[str, int]:
    """ZeRO-3's size limits, in DeepSpeed's terms."""
    return {
        # A prefetch is under way while attention communicates, whatever DeepSpeed's own `overlap_comm` says.
        "stage3_prefetch_bucket_size": zero.bucket_size if zero.overlap_comm else 0,
        "stage3_param_persistence_threshold": zero.persistence_threshold,
        "stage3_max_reuse_distance": working_elements(zero),
        "stage3_max_live_parameters": working_elements(zero),
        "sub_group_size": working_elements(zero),
    }


def manage_fetching(policy: ModelRunner, fetcher: Any) -> None:
    """Gives each kind of pass its own trace, and lets `gathered` end the fetches of this `DeepSpeedZeRoOffload`."""
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

    @functools.cache
    def coordinator(_gradient: bool, _starting: bool) -> Any:
        return PartitionedParameterCoordinator(
            prefetch_bucket_sz=fetcher._prefetch_bucket_sz,
            max_reuse_distance_in_numel=fetcher._max_reuse_distance_in_numel,
            max_available_parameters_in_numel=fetcher._max_available_parameters_in_numel,
            allgather_stream=fetcher._DeepSpeedZeRoOffload__allgather_stream,
            # Shared, so that a pass of any kind starts by ending what the last one left under way.
            inflight_param_registry=fetcher.module.ds_inflight_param_registry,
        )

    def choose(scorer: Any, inputs: tuple[Any, ...]) -> None:
        fetcher.param_coordinator = chosen = coordinator(torch.is_grad_enabled(), policy.starting)
        # A stock classifier's pass starts as ours does, and would follow its trace. But it reads a convolution's weight
        # without entering the module, and there DeepSpeed does not wait for a prefetch.
        no_mixer = inputs[2:3] == (None,)
        if no_mixer and is_classifier(scorer.model) and not chosen.is_invalid_trace():
            chosen._invalidate_trace()

    fetcher.forward_hooks.append(policy.scorer.register_forward_pre_hook(choose, prepend=True))
    settle_with(policy.scorer.parameters(), fetcher.partition_all_parameters)
