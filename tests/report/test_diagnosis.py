"""The verdict and the findings, on curves whose truth is known."""

import random
import re
from pathlib import Path

import pytest

from framework.config.options import option_file
from framework.report.html import diagnosis
from framework.report.html.diagnosis import Diagnosis, trend
from framework.report.intervals import interval
from framework.report.metrics_log import MetricNames

DOWN, UP, FLAT = [1 - n / 20 for n in range(20)], [n / 20 for n in range(20)], [0.4, 0.6] * 10


def diagnosed(training, *evaluations, **settings):
    curves = {name: list(enumerate(values, 1)) for name, values in training.items()}
    for number, line in enumerate(evaluations):
        for name, value in line.items():
            curves.setdefault(name, []).append((20 * number, value))
    return Diagnosis.of(curves, MetricNames.of(settings))


def right(count, rows, name="eval/reward"):
    return {name: count / rows} | interval(name, [[row < count] for row in range(rows)])


def test_noise_alone_is_seldom_taken_for_learning():
    steps, repeats = 1600, 4
    draw, claims = random.Random(0), []
    for _ in range(300):
        rewards = [reward for _ in range(steps // repeats) for reward in [draw.gauss(0.3, 0.1)] * repeats]
        held = (right(sum(draw.random() < 0.3 for _ in range(50)), 50) for _ in range(2))
        claims.append(diagnosed({"reward": rewards}, *held).verdict)
    assert claims.count("flat") >= 0.85 * 300  # two tests, each at 95%
    assert max(claims.count("learning"), claims.count("unconfirmed")) <= 0.05 * 300


def test_the_noise_of_a_trend_is_students():
    change = trend("reward", list(enumerate([1, 2, 3, 5, 6, 7])))
    assert (change.before, change.after) == (2, 6)
    assert change.noise == pytest.approx(2.776 * (2 / 3) ** 0.5, abs=0.01)  # from a table, at 4 degrees of freedom


PAIRS, TIED = "eval/rewards/accuracies", {"rewards/accuracies": [0, *FLAT[1:]], "rewards/chosen": UP}


@pytest.mark.parametrize(
    ("verdict", "training", "evaluations"),
    [
        ("learning", {"reward": FLAT}, [right(20, 100), right(40, 100)]),
        ("worse", {"reward": UP}, [right(40, 100), right(20, 100)]),
        ("unconfirmed", {"reward": UP}, [right(20, 100), right(22, 100)]),
        ("mixed", {"loss": DOWN}, [{"eval/loss": 2} | right(40, 100), {"eval/loss": 1} | right(10, 100)]),
        ("flat", TIED, [right(0, 108, PAIRS), right(61, 108, PAIRS)]),
        ("learning", TIED, [{}, right(88, 108, PAIRS)]),
    ],
)
def test_the_verdict(verdict, training, evaluations):
    assert diagnosed(training, *evaluations).verdict == verdict


def test_only_the_findings_that_apply_are_made():
    healthy = dict.fromkeys(("reward", "entropy", "grad_norm", "frac_reward_zero_std", "completions/mean_length"), FLAT)
    healthy |= dict.fromkeys(("frac_failed", "frac_unscored", "skipped_steps", "completions/clipped_ratio"), [0] * 20)
    assert diagnosed(healthy).findings == {}
    sick = {"frac_failed": FLAT, "frac_unscored": FLAT, "entropy": [1] + [5] * 19}
    sick |= {"rewards/format/mean": [1] * 20, "rewards/format/std": [0] * 20}
    sick |= {"rewards/chosen": DOWN, "rewards/rejected": DOWN}
    assert list(diagnosed(healthy | sick).findings) == ["failed", "constant_reward", "blow_up", "both_fall"]


def test_the_advice_names_only_settings_that_exist():
    files = "algo/grpo algo/dpo generation/local reward/default data/default checkpoint/default"
    keys = {key for name in files.split() for key in option_file(*name.split("/"))}
    words = Path(diagnosis.__file__).with_suffix(".html.jinja").read_text()
    assert set(re.findall(r"\b(?:algo|optim|generation|reward|data|checkpoint)\.\w+", words)) <= keys
