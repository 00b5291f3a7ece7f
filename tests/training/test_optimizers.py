"""Optimizer plugins, frozen layers and groups of parameters."""

from unittest import mock

import pytest
import torch

from framework.checkpoint.tensors import Partition, StoredTensors
from framework.config.training import OptimConfig
from framework.errors import UserError
from framework.tasks import export
from framework.testing import assert_close, tiny_rows, train
from framework.training.optimizer import check_optimizer
from framework_plugins.optimizers import Bytes, Muon
from tests import reference
from tests.runs import Run, assert_identical, on_rank
from tests.training.test_memory import LiveBytes

ROWS = tiny_rows("completions")


@pytest.mark.parametrize("signed", [True, False])
def test_a_moment_that_is_encoded_again_has_the_same_values(signed):
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0)) * torch.logspace(-30, 3, 1000)
    values[256:512] = 0
    once, twice = Bytes(values, signed), Bytes(values, signed)
    once.encode(0, values if signed else values.abs())
    twice.encode(0, once.decoded(0, 1000))
    assert torch.equal(twice.decoded(0, 1000), once.decoded(0, 1000))
    assert torch.equal(once.decoded(300, 777), once.decoded(0, 1000)[300:777])
    assert signed or torch.equal(once.decoded(0, 1000) > 0, values != 0)


def test_muon_treats_each_expert_as_a_matrix_of_its_own():
    experts = torch.randn(3, 6, 4) * torch.tensor([1e-3, 0, 1e3]).view(3, 1, 1)
    torch.testing.assert_close(Muon.whole_update(experts), torch.stack([Muon.whole_update(one) for one in experts]))


def bytes_for_restoring(config):
    """The most bytes that restoring has allocated at a time, and those that it leaves, for each parameter."""
    restore, counted = StoredTensors.restore, []

    def counting(self, partition, *arguments):
        with LiveBytes() as live:
            for master in partition.masters():  # a view of one would count its whole storage as new
                master.detach()
            before = live.now()
            with mock.patch.object(Partition, "publish"):
                restore(self, partition, *arguments)
        size = sum(master.numel() for master in partition.masters())
        counted.extend([(live.peak - before) / size, (live.now() - before) / size])
        partition.publish()

    with (
        mock.patch.object(StoredTensors, "restore", counting),
        mock.patch("framework.checkpoint.tensors._CHUNK", 256, create=True),
    ):
        on_rank(config, {})
    return counted


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), [("muon", "zero=stage1"), ("adamw_8bit", "zero=stage3")])
def test_resuming_holds_no_more_state_than_an_unbroken_run(ranks, llama, tmp_path, name, layout):
    own = f"optim={name}", "algo=sft", "train.steps=2", layout
    unbroken, run = (Run(llama, tmp_path / folder, own) for folder in ("unbroken", "run"))
    unbroken.train(ranks(1))
    run.stop(ranks(1), 1)
    ((peak, left),) = ranks(1).run(bytes_for_restoring, run.config())
    named = dict(reference.load(llama).named_parameters())
    hidden = sum(p.numel() for key, p in named.items() if p.ndim == 2 and "embed" not in key)
    expected = 8 - 4 * hidden / sum(p.numel() for p in named.values()) if name == "muon" else 2 + 8 / 256
    assert left == pytest.approx(expected, abs=0.1)
    assert peak < expected + 1  # which is room for one stored parameter, or one chunk
    assert_identical(run, unbroken)


@pytest.mark.slow
def test_frozen_layers_stay_and_groups_follow_the_schedule_at_their_own_rates(ranks, llama, tmp_path):
    groups = "optim.groups=[{pattern:'*_proj.weight',lr:0.2,weight_decay:0.5},{pattern:'layers.1',lr:0.01}]"
    own = "algo=sft", "model.freeze=[lm_head,'layers.0']", groups, "schedule.warmup=2", "optim.lr=0.05"
    actual = train(ranks(2), llama, ROWS, tmp_path, *own, "zero=stage3", "model.gradient_checkpointing=true")
    model = reference.load(llama)
    body = model.model
    for frozen in (body.embed_tokens, body.layers[0]):  # the embeddings are the head
        frozen.requires_grad_(False)
    matrices, norms = reference.adam_groups(body.layers[1].parameters())
    rates = [
        matrices | {"lr": 0.2, "weight_decay": 0.5},
        norms | {"lr": 0.01},
        {"params": [body.norm.weight], "lr": 0.05},
    ]
    optimizer, factors = torch.optim.SGD(rates), iter(step["lr"] / 0.05 for step in actual.metrics)

    def follow_the_schedule(*_):
        factor = next(factors)
        for group, peak in zip(optimizer.param_groups, (0.2, 0.01, 0.05), strict=True):
            group["lr"] = peak * factor

    optimizer.register_step_pre_hook(follow_the_schedule)
    assert actual.metrics[0]["lr"] < actual.metrics[1]["lr"]
    assert_close(actual, reference.train(model, reference.sft, [ROWS[:4], ROWS[4:]], optimizer=optimizer))
    assert not actual.change["model.embed_tokens.weight"].any()


@pytest.mark.slow
def test_a_run_with_frozen_layers_exports_whole_and_a_wrong_pattern_is_refused(ranks, llama, tmp_path):
    run = Run(llama, tmp_path / "run", ("algo=sft", "train.steps=1", "model.freeze=['layers.[0]']"))
    for setting, message in (
        ("model.freeze=[layer.0]", "'layer.0', which matches no parameter"),
        ("optim.groups=[{pattern:mpl,lr:1}]", "optim.groups has the pattern 'mpl'"),
        ("model.freeze=['*']", "leaves nothing to train"),
    ):
        with pytest.raises(UserError, match=message):
            run.train(ranks(1), setting)
    run.train(ranks(1))
    export.run(run.config("task=export"))
    torch.testing.assert_close(run.weights("exports/step-000001"), run.weights())


class Normalised(torch.optim.SGD):
    def __init__(self, groups):
        super().__init__(groups)

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad /= weight.grad.norm()
        super().step()


def nadam(groups):
    return torch.optim.NAdam(groups)


@pytest.mark.parametrize(("name", "reason"), [("Normalised", "cut into shards"), ("nadam", "`mu_product`")])
def test_an_optimizer_that_shards_or_a_checkpoint_would_change_is_refused(name, reason):
    with pytest.raises(UserError, match=reason):
        check_optimizer(OptimConfig(name=f"{__file__}:{name}"), torch.device("cpu"))


class Packing(torch.optim.Optimizer):
    """Keeps its momentum in bytes. It has no `empty_state`, so a checkpoint gives it tensors to pack again."""

    layout_tolerance = 0.02

    def __init__(self, groups):
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            packed = self.state[weight].setdefault("mean", Bytes(weight, True))
            packed.encode(0, mean := packed.decoded(0, weight.numel()).lerp(weight.grad.flatten(), 0.5))
            weight -= mean.view_as(weight)

    def after_restore(self):
        for weight, state in self.state.items():
            mean, state["mean"] = state["mean"], Bytes(weight, True)
            state["mean"].encode(0, mean.flatten())


def test_an_optimizer_that_packs_its_state_again_after_a_restore_is_accepted():
    check_optimizer(OptimConfig(name=f"{__file__}:Packing"), torch.device("cpu"))
