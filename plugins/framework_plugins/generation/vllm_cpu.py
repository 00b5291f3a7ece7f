"""For a CPU build of vLLM. Importing this module makes the weights of engines that load afterwards replaceable.

Such an engine repacks its weights as it loads them, and an update then succeeds but leaves the model wrong.
"""

import os
from typing import Any

import vllm._custom_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

_set_up_experts = UnquantizedFusedMoEMethod._setup_kernel
_agree_on_shared_memory = CpuCommunicator._all_group_ranks_share_shm_group_name


class ReplaceableWeights:
    """Name this as `--worker-extension-cls`, and each worker imports this module before it loads the model."""


def _set_up_and_repack(method: Any, layer: Any, **weights: Any) -> None:
    is_update = method.moe_kernel is not None
    _set_up_experts(method, layer, **weights)
    if is_update:
        method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _may_share_memory(communicator: Any) -> bool:
    """Inside training ranks every run would give it the same name, and stumble on what the last one left."""
    return os.environ["VLLM_DIST_IDENT"] != "//" and _agree_on_shared_memory(communicator)


CpuCommunicator._all_group_ranks_share_shm_group_name = _may_share_memory
# Linear layers are left unpacked. The kernel for experts needs them packed, which vLLM does only the first time.
vllm._custom_ops._supports_onednn = False
UnquantizedFusedMoEMethod._setup_kernel = _set_up_and_repack
