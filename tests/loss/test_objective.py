"""Binding a loss to its options, and the mistakes that a loss's author can make."""

import inspect
import textwrap

import numpy as np
import pytest
import torch

from framework.cli.compose import compose
from framework.config import registry
from framework.config.options import option_file
from framework.config.training import AlgoConfig
from framework.data.example import Continuation, Example
from framework.errors import UserError
from framework.loss import Completions, Mean, Terms
from framework.parallel.mesh import Mesh
from framework.training.accumulator import LossAccumulator
from framework.training.loss_check import checked_loss
from framework.training.objective import Objective
from framework.training.records import build_record


def own_loss(folder, body, signature="rows: Completions", decorator=""):
    text = f"import torch\nfrom framework.loss import *\n{decorator}\ndef mine({signature}):\n"
    (folder / "loss.py").write_text(text + textwrap.indent(body, "    "))
    return f"algo.loss={folder / 'loss.py'}:mine"


def checked(*overrides):
    return checked_loss(Objective.of(compose(overrides)))


@pytest.mark.slow
def test_each_algorithms_file_lists_every_option_of_its_loss_with_the_same_default():
    for algo in (name for name in registry.installed("losses") if option_file("algo", name)):
        _, *parameters = inspect.signature(registry.load("losses", algo, "algo")).parameters.values()
        config, defaults = compose([f"algo={algo}"]).algo, {own.name: own.default for own in parameters}
        assert config.options.keys() >= defaults.keys(), algo
        assert Objective.load(config).loss.keywords.items() >= defaults.items(), algo


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return Terms(-rows.logp.mean())", "is a single number"),
        ("return Terms(Term(-rows.logp, per='words'))", "per='words'"),
        ("return Terms(-rows.logp)", 'Term(values, per="tokens")'),
        ("return -rows.mean_logp", "return Terms"),
        ("return Terms(Term(-rows.logp, per=Weight('w')))", "@needs(columns=['w'])"),
        ("return Terms(rows.sum_logp * rows.columns['w'])", "@needs(columns=['w'])"),
        ("return Terms(rows.sum_logp, {'lr': rows.logp})", "`lr`, and that name is taken"),
        ("return Terms(Term(-rows.sum_logp, per=len(rows)))", "differs from pack to pack"),
        ("return Terms(rows.sum_logp.detach())", "nothing would be learnt"),
    ],
)
def test_a_mistake_in_a_loss_is_named_before_training(tmp_path, body, message):
    with pytest.raises(UserError) as error:
        checked("algo=sft", own_loss(tmp_path, body))
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algo.params.scale=2", "algo.label_smoothing=0.1"], "algo.label_smoothing is set, but algo.loss="),
        (["algo.params.scale=2", "+algo.gamma=1"], "algo.gamma is not a known key"),
        (["algo.params.scale=2", "+algo.num_iterations=2"], "applies only to losses on rollouts"),
    ],
)
def test_an_option_that_would_be_ignored_or_misread_is_refused(tmp_path, overrides, message):
    loss = own_loss(tmp_path, "return Terms(pairs.chosen.sum_logp * scale)", "pairs: Pairs, scale: float, beta=1.0")
    with pytest.raises(UserError) as error:
        checked(loss, *overrides)
    assert message in str(error.value)
    assert checked(loss, "algo.params={scale:2}", "algo.beta=0.3").loss.keywords == {"scale": 2.0, "beta": 0.3}


def example(prompt, masks, **fields):
    continuations = tuple(Continuation(np.zeros(len(mask), np.int32), np.bool_(mask), **fields) for mask in masks)
    return Example(0, np.zeros(prompt, np.int32), continuations)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"mode": "token_mask", "clip_min": 0.5}, [0, 2, 0]), ({"mode": "sequence_truncate", "clip_max": 1.5}, [1.5] * 3)],
)
def test_the_importance_correction_is_the_trainers_probability_over_the_generators(settings, expected):
    algo = AlgoConfig(name="grpo", **{f"vllm_importance_sampling_{key}": value for key, value in settings.items()})
    rollout = example(2, [[1, 1, 1]], advantage=1.0, streams={"sampler_logp": np.log(np.float32([0.4, 0.05, 0.025]))})
    objective, values = Objective.load(algo), torch.full((3, 3), 0.1).log().requires_grad_()
    record = build_record(objective, [rollout], values, None)
    assert record.correction.tolist() == pytest.approx(expected)
    objective.loss(record).loss.sum().backward()
    assert (-3 * values.grad[:, 0]).tolist() == pytest.approx(expected)


def test_values_that_a_metric_leaves_out_may_be_anything():
    values, sums = (
        torch.tensor([1.0, torch.nan, 4.0, torch.inf]),
        LossAccumulator(Objective(Completions), [example(1, [[1]])]),
    )
    sums.add(Terms(torch.ones(1), {"kept": Mean(values, where=values.isfinite())}), rows=1)
    assert sums.reduce(Mesh(torch.device("cpu"))).means() == {"loss": 1.0, "kept": 2.5}
