"""ZeRO-3 with its size limits shrunk, so that a tiny model's weights are released and prefetched like a large one's."""

from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch

from framework.parallel.mesh import Mesh
from framework.system.terminal import Display
from framework.tasks.rank import checked_job
from framework.tasks.session import open_session
from framework.training.engine import release_frozen
from tests import reference
from tests.runs import Run

ZERO3 = ("zero=stage3", "zero.persistence_threshold=0", "model.gradient_checkpointing=true")


@contextmanager
def _session(config):
    ranks = torch.distributed.get_world_size()
    mesh = Mesh.build(torch.device("cpu"), *config.sp.degrees(ranks), timedelta(seconds=60))
    job = checked_job(config, ranks, quiet=True)
    with open_session(job, mesh, Display(False)) as session:
        yield session, job.order().batch(0)
    mesh.close()


def _in_flight(policy):
    return sum(parameter.ds_status.name == "INFLIGHT" for parameter in policy.module.parameters())


def _train(session, examples, backward=None):
    session.trainer.passes(session.objective).train(examples, None, backward or session.trainer.engine.backward, 0.0)
    session.trainer.engine.step(0.01)


def _gather_in_mid_prefetch(config):
    """Each way of gathering follows a forward pass that expects a backward pass, and so leaves prefetches under way."""

    def decoded():
        with policy.decoding():
            return {name: value.clone() for name, value in policy.module.named_parameters()}

    def merged():
        return {name: value for bucket in policy.weights() for name, value in bucket.items()}

    with _session(config) as (session, examples):
        policy, flying = session.trainer.policy, []
        _train(session, examples)
        for gather in (merged, decoded, policy.adapter.weights):
            expected = gather()
            session.trainer.passes(session.objective).train(examples, None, lambda _: None, 0.0)
            flying.append(_in_flight(policy))
            torch.testing.assert_close(gather(), expected, rtol=0, atol=0)
        session.trainer.passes(session.objective).train(examples, None, lambda _: None, 0.0)
        release_frozen(policy)
        return flying, sum(p.numel() + p.ds_tensor.numel() for p in policy.module.parameters())


@pytest.mark.slow
def test_any_gather_first_ends_the_prefetches_and_a_release_leaves_nothing(ranks, llama, tmp_path):
    config = Run(llama, tmp_path / "run", ZERO3).config("algo=sft", "peft=lora")
    for flying, left in ranks(2).run(_gather_in_mid_prefetch, config):
        assert all(flying)
        assert left == 0


def _traces(config):
    """For each step: whether the reference's pass, a scoring pass and the training pass each ran on a whole trace."""
    with _session(config) as (session, examples):
        policy, steps = session.trainer.policy, []
        fetcher = policy.forward.optimizer.parameter_offload
        for _ in range(4):
            steps.append([])
            for starting in (True, False):
                session.trainer.passes(session.objective).logprobs(examples, policy if starting else None)
                steps[-1].append(fetcher.get_param_coordinator().is_complete_trace())
                assert not any(parameter.numel() for parameter in policy.module.parameters())
            _train(session, session.trainer.scorer.with_reference(examples, session.objective))
            steps[-1].append(fetcher.get_param_coordinator().is_complete_trace())
        return steps


@pytest.mark.slow
def test_prefetching_survives_passes_with_the_starting_adapter(ranks, llama, tmp_path):
    reference.with_lora(reference.load(llama)).save_pretrained(tmp_path / "adapter")
    run = Run(tmp_path / "adapter", tmp_path / "run", ZERO3)
    [steps] = ranks(1).run(_traces, run.config("algo=dpo", "peft=lora", "reference=live"))
    assert steps[1:] == [[True] * 3] * 3


def _fetches_beside_the_ring(config):
    """How many weights are being fetched as each of the ring's messages starts."""
    counts, send = [], torch.distributed.batch_isend_irecv

    def counting(operations):
        counts.append(_in_flight(session.trainer.policy))
        return send(operations)

    with _session(config) as (session, examples), mock.patch("torch.distributed.batch_isend_irecv", counting):
        for _ in range(2):
            _train(session, examples)
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [True, False])
def test_without_overlap_no_fetch_is_under_way_while_the_ring_sends(ranks, llama, tmp_path, overlap):
    config = Run(llama, tmp_path / "run", ZERO3).config("algo=sft", "sp=zigzag", f"zero.overlap_comm={overlap}")
    for counts in ranks(2).run(_fetches_beside_the_ring, config):
        assert counts
        assert any(counts) == overlap
