"""Importing this puts gloo where vLLM's weight transfer has NCCL. The routes and the engine behind them stay stock."""

from datetime import timedelta

import torch
import torch.distributed as dist
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer import nccl_common

from framework_plugins.generation.vllm_cpu import ReplaceableWeights

ABANDONED = []


class Communicator:
    def __init__(self, host, port, rank, world_size, device):
        self.meeting = StatelessProcessGroup.create(host, port, rank, world_size)
        self.group = dist.ProcessGroupGloo(self.meeting.store, rank, world_size, timedelta(seconds=60))

    def broadcast(self, tensor, src, stream=None):
        assert tensor.is_contiguous()
        self.group.broadcast(tensor, src).wait()

    def destroy(self):
        ABANDONED.append(self)  # gloo cannot abort, and its destructor would wait for a broadcast that is stuck


class Worker(ReplaceableWeights):
    pass


nccl_common.stateless_init_process_group = Communicator
torch.accelerator.current_device_index = lambda: 0
