"""Pretended ranks for the helpers that were written for `Ranks`, with the rule that no layer waits for the host."""

from collections import Counter
from dataclasses import dataclass
from unittest import mock

from tests.pretend.ranks import PretendedRanks

# Stock transformers, whose masks make the host wait: our checks against it, and models that are not the policy.
_STOCK = {"check_against_stock", "check_balancing_loss", "StockStep.train", "RewardModel.__call__", "Sampler.sample"}
# DeepSpeed's own waits, by the function that has them. docs/gpu.md lists them for users.
_DEEPSPEED = {
    "assert_ints_same_as_other_ranks",  # stage 3, until it has recorded the order of the modules
    "DeepSpeedZeroOptimizer.independent_gradient_partition_epilogue",  # stage 2, once at the end of backward
    "DeepSpeedZeroOptimizer_Stage3.independent_gradient_partition_epilogue",
    "DeepSpeedZeroOptimizer._wait_for_offload_copies",  # zero.offload_optimizer
    "NoGatherHandle.wait",  # stage 3 on one GPU, for each weight
    "NoGatherCoalescedHandle.wait",
}
# Under zero.offload_params, each weight's piece comes to the device by a blocking copy.
_FETCHING = "PartitionedParameterCoordinator.fetch_sub_module", "a blocking copy to the device"


@dataclass(frozen=True)
class Watched:
    """Has `Ranks.run`, but a job that is given the CPU runs on the rank's pretended device."""

    ranks: PretendedRanks

    def run(self, function, *arguments):
        seen = self.ranks.observe(_on_the_device, function, arguments)
        for rank in seen:
            assert rank.peak_bytes, "nothing was on the device"
            waits = Counter(f"{wait.cause} at {wait.place}, in {wait.during}" for wait in unexcused(rank.waits))
            assert not waits, f"the host waits for the device: {dict(waits)}"
        return [rank.result for rank in seen]


def unexcused(waits):
    """The waits inside any forward or backward pass, or between the packs of a step, but for the known ones."""
    inside = [wait for wait in waits if wait.during or "ForwardBackward.train" in wait.callers]
    return [wait for wait in inside if not _known(wait)]


def _known(wait):
    fetching = _FETCHING[0] in wait.callers and wait.cause == _FETCHING[1]
    return fetching or bool(wait.callers & (_STOCK | _DEEPSPEED))


def _on_the_device(function, arguments):
    from framework.tasks import rank

    run_connected = rank.run_connected
    with mock.patch.object(rank, "run_connected", lambda job, _: run_connected(job, rank.local_device())):
        return function(*arguments)
