"""Binding a loss to its options, and the mistakes that a loss's author can make."""

import inspect
import textwrap

import numpy as np
import pytest
import torch

from framework.cli.compose import compose
from framework.config import registry
from framework.config.training import AlgoConfig
from framework.data.example import Continuation, Example
from framework.errors import UserError
from framework.loss import Completions, Groups, Mean, Pairs, Terms, Weight
from framework.parallel.mesh import Mesh
from framework.training.accumulator import Denominators, LossAccumulator
from framework.training.loss_check import check_loss
from framework.training.objective import Objective
from framework.training.records import build_record
from tests import reference


def own_loss(folder, body, signature="rows: Completions", decorator=""):
    text = f"import torch\nfrom framework.loss import *\n{decorator}\ndef mine({signature}):\n"
    (folder / "loss.py").write_text(text + textwrap.indent(body, "    "))
    return f"algo.loss={folder / 'loss.py'}:mine"


def checked(*overrides):
    check_loss(objective := Objective.of(compose(overrides)))
    return objective


@pytest.mark.parametrize("algo", [*reference.OFFLINE, *reference.ONLINE])
def test_an_algorithms_file_lists_every_option_of_its_loss_with_the_same_default(algo):
    loss, options = registry.load("losses", algo, "algo"), compose([f"algo={algo}"]).algo.options
    for name, parameter in list(inspect.signature(loss).parameters.items())[1:]:
        assert options[name] in (None, parameter.default)  # null stands for the loss's own default
    assert Objective.load(compose([f"algo={algo}"]).algo).loss.keywords.items() >= {
        (name, parameter.default) for name, parameter in list(inspect.signature(loss).parameters.items())[1:]
    }


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return Terms(-rows.logp.mean())", "is a single number"),
        ("return Terms(-rows.mean_logp, {'m': rows.logp.mean()})", "`m` is a single number"),
        ("return Terms(-rows.logp)", 'Term(values, per="tokens")'),
        ("return -rows.mean_logp", "return Terms"),
        ("return Terms(Term(-rows.logp, per='words'))", "per='words'"),
        ("return Terms(Term(-rows.logp, per='pairs'))", "per='pairs'"),
        ("return Terms(Term(-rows.logp, per=rows.lengths.sum()))", "no total of this step"),
        ("return Terms(Term(-rows.logp, per=Weight('w')))", "@needs(columns=['w'])"),
        ("return Terms(rows.sum(rows.ref_logp))", "@needs(reference=True)"),
        ("return Terms(rows.sum(rows.entropy))", "@needs(entropy=True)"),
        ("return Terms(rows.prompt.sum_logp)", "@needs(prompt=True)"),
        ("return Terms(rows.sum_logp * rows.columns['w'])", "@needs(columns=['w'])"),
        ("return Terms(-rows.sum_logp / len(rows))", "how the rows are cut into packs"),
        ("return Terms((rows.sum_logp - rows.sum_logp.mean()) ** 2)", "how the rows are cut into packs"),
        ("return Terms(Term(-rows.sum_logp, per=len(rows)))", "differs from pack to pack"),
        ("return Terms(rows.sum_logp.detach())", "nothing would be learnt"),
        ("return Terms(rows.sum_logp, {'lr': rows.logp})", "`lr`, and that name is taken"),
    ],
)
def test_a_mistake_in_a_loss_is_named_before_training(tmp_path, body, message):
    with pytest.raises(UserError) as error:
        checked("algo=sft", own_loss(tmp_path, body))
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algo.params.scale=big"], "algo.params.scale='big' is not allowed"),
        (["algo.params.scal=2"], "did you mean algo.params.scale?"),
        ([], "algo.params.scale is missing"),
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


def test_a_loss_must_say_what_it_trains_on(tmp_path):
    with pytest.raises(UserError, match="annotate it as Pairs"):
        checked(own_loss(tmp_path, "pass", "rows"))


def test_an_option_out_of_its_range_names_its_key():
    with pytest.raises(UserError, match=r"algo\.beta=0 is not allowed: it should be greater than 0"):
        checked("algo=ipo", "algo.beta=0")


@pytest.mark.parametrize(("algo", "beta", "needed"), [("grpo", 0, False), ("grpo", 0.1, True), ("rloo", 0, False)])
def test_online_a_reference_is_needed_only_if_the_kl_has_weight(algo, beta, needed):
    assert checked(f"algo={algo}", f"algo.beta={beta}").reference == needed


def example(prompt, masks, **fields):
    continuations = tuple(Continuation(np.zeros(len(mask), np.int32), np.bool_(mask), **fields) for mask in masks)
    return Example(0, np.zeros(prompt, np.int32), continuations, {"w": float(prompt)})


@pytest.mark.parametrize(
    ("paired", "per", "total"),
    [
        (True, "pairs", 2),
        (True, "chosen_tokens", 3),
        (True, "rejected_tokens", 4),
        (True, ("prompt_tokens", "chosen_tokens"), 9),
        (True, Weight("w"), 8),
        (False, "sequences", 4),
        (False, "tokens", 7),
        (False, "prompt_tokens", 12),
        (False, Weight("w"), 16),
        (False, Weight("w", tokens=True), 3 * 3 + 5 * 4),
        (False, 2.5, 2.5),
    ],
)
def test_the_totals_of_a_step(paired, per, total):
    assert (
        Denominators(
            Objective(Pairs if paired else Completions), [example(3, [[1, 0, 1], [1]]), example(5, [[1], [1, 1, 1]])]
        ).of(per)
        == total
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.25, 2, 3]),
        ({"correction": False}, [1, 1, 1]),
        ({"clip_min": 0.5, "clip_max": None}, [0.5, 2, 4]),
        ({"mode": "token_mask", "clip_min": 0.5}, [0, 2, 0]),
        ({"mode": "sequence_truncate", "clip_max": 1.5}, [1.5] * 3),
        ({"mode": "sequence_mask"}, [2] * 3),
    ],
)
def test_the_importance_correction_is_the_trainers_probability_over_the_generators(settings, expected):
    algo = AlgoConfig(name="grpo", **{f"vllm_importance_sampling_{key}": value for key, value in settings.items()})
    rollout = example(2, [[1, 1, 1]], advantage=1.0, streams={"sampler_logp": np.log(np.float32([0.4, 0.05, 0.025]))})
    objective, values = Objective.load(algo), torch.full((3, 3), 0.1).log().requires_grad_()
    record = build_record(objective, [rollout], values, None)
    assert record.correction.tolist() == pytest.approx(expected)
    objective.loss(record).loss.sum().backward()
    assert (-3 * values.grad[:, 0]).tolist() == pytest.approx(expected)


def loss_on_fixed_rows(*overrides):
    objective, draw = Objective.of(compose(overrides)), np.random.default_rng(0)
    values = -torch.from_numpy(draw.random((8 * 6, 3), dtype=np.float32))
    rewards, kl = torch.from_numpy(draw.random((2, 8, 2)))
    advantages = objective.advantages(Groups(rewards, kl)) if objective.online else rewards

    def continuation(length, advantage):
        streams = dict(zip(("ref_logp", "old_logp"), -draw.random((2, length), dtype=np.float32), strict=True))
        return Continuation(np.zeros(length, np.int32), np.ones(length, bool), length == 2, advantage, streams=streams)

    rows = [Example(0, np.zeros(2, np.int32), tuple(map(continuation, (2, 3), pair))) for pair in advantages.tolist()]
    record = build_record(objective, rows, values, torch.zeros(()))
    return LossAccumulator(objective, rows).add(objective.loss(record), len(record)).item()


@pytest.mark.slow
@pytest.mark.parametrize("algo", [*reference.OFFLINE, *reference.ONLINE])
def test_changing_any_option_on_the_command_line_changes_the_loss(algo):
    base = [f"algo={algo}", *["algo.beta=0.1"] * (algo in reference.ONLINE)]  # so that the KL's options count
    special = {"loss_type": "hinge", "loss_weights": "[2]", "discopop_tau": 0.5}
    for name, value in compose(base).algo.options.items():
        own = [*base, *["algo.loss_type=discopop"] * (name == "discopop_tau")]
        other = "batch" if isinstance(value, str) else not value if isinstance(value, bool) else (value or 0) + 0.05
        changed = loss_on_fixed_rows(*own, f"algo.{name}={special.get(name, other)}")
        assert changed != pytest.approx(loss_on_fixed_rows(*own), rel=1e-5), name


@pytest.mark.parametrize("name", ["grpo", "gspo", "dr_grpo", "rloo"])
def test_a_built_in_loss_that_others_wrap_gives_a_value_for_each_sequence(name):
    rollout = example(2, [[1, 1, 1]], advantage=1.0, streams={"ref_logp": np.zeros(3, np.float32)})
    objective = Objective.of(compose([f"algo={name}"]))
    record = build_record(objective, [rollout], -torch.ones(3, 3), None)
    assert objective.loss(record).loss.shape == (1,)


def test_values_that_a_metric_leaves_out_may_be_anything():
    values, sums = (
        torch.tensor([1.0, torch.nan, 4.0, torch.inf]),
        LossAccumulator(Objective(Completions), [example(1, [[1]])]),
    )
    sums.add(Terms(torch.ones(1), {"kept": Mean(values, where=values.isfinite())}), rows=1)
    assert sums.reduce(Mesh(torch.device("cpu"))).means() == {"loss": 1.0, "kept": 2.5}
