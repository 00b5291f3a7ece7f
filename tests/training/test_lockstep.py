"""Ranks with very unlike work run the same hooks and collectives in the same order, or the run stops.

The drawn tests compare both in every case. Here are the fault that they were made for, and the comparison itself.
"""

import random

import pytest
import torch
import torch.distributed as dist

from framework.errors import RankError
from framework.parallel.mesh import RankGroup
from framework.testing import train
from framework.training.lockstep import Lockstep
from tests.parity import check

DRAW = random.Random(0)
LONG_AND_SHORT = [
    {"prompt_ids": [5, 6], "completion_ids": DRAW.choices(range(4, 44), k=length)} for length in (42, 1, 1, 1, 42, 8)
]
# Its MLP enters two projections in one order on a few tokens, and in the other on many.
FICKLE = """
from types import MethodType
from framework_plugins.models.decoder import Decoder

def forward(mlp, hidden):
    order = ("gate_proj", "up_proj")[:: 1 if hidden.shape[1] > 20 else -1]
    parts = {name: getattr(mlp, name)(hidden) for name in order}
    return mlp.down_proj(mlp.act_fn(parts["gate_proj"]) * parts["up_proj"])

class Fickle(Decoder):
    def prepare(self, model):
        mlp = model.model.layers[0].mlp
        mlp.forward = MethodType(forward, mlp)
"""


def test_under_zero2_a_rank_with_several_chunks_and_one_with_few_tokens_make_one_processs_update(
    ranks, llama, tmp_path
):
    layout = "zero=stage2 zero.bucket_size=1000000 train.micro_tokens=48 model.mlp_chunk_tokens=16"
    check(ranks(2), llama, tmp_path, "sft", layout, rows=LONG_AND_SHORT)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "what"), [(2, "has the gradient of"), (3, "enters")])
def test_a_model_whose_order_depends_on_a_ranks_tokens_is_stopped_before_its_update(
    ranks, llama, tmp_path, stage, what
):
    (tmp_path / "fickle.py").write_text(FICKLE)
    own = (
        "algo=sft",
        f"model.family='{tmp_path / 'fickle.py'}:Fickle'",
        f"zero=stage{stage}",
        "zero.bucket_size=1000000",
    )
    with pytest.raises(RankError, match=rf"out of step.*where rank 0 {what} \S+(gate|up)_proj\S*, rank 1 {what}"):
        train(ranks(2), llama, LONG_AND_SHORT, tmp_path, *own, "model.startup_check=false")
    assert not (tmp_path / "run/final").exists()


def _reducing_two_tensors(swapped):
    world = RankGroup((0, 1), dist.get_rank(), dist.group.WORLD)
    lockstep = Lockstep(torch.nn.Module(), 0, world)
    tensors = [torch.zeros(4), torch.zeros(2, 2)]
    with lockstep.with_collectives():
        for tensor in tensors[:: -1 if swapped and world.index else 1]:
            dist.all_reduce(tensor)
    try:
        return lockstep.compare()
    except RankError as error:
        return str(error)


def test_collectives_that_pair_unlike_tensors_of_one_size_are_noticed_on_every_rank(ranks):
    assert ranks(2).run(_reducing_two_tensors, False) == [None, None]
    for said in ranks(2).run(_reducing_two_tensors, True):
        assert (
            "rank 0 calls allreduce on [(torch.float32, [4])], rank 1 calls allreduce on [(torch.float32, [2, 2])]"
            in said
        )
