import math
import os
import re
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from framework.cli.compose import compose
from framework.errors import UserError
from framework.online.checks import check_online
from framework.online.event_loop import EventLoop
from framework.online.rewards import Rewards
from framework.online.rewards.function import RewardInputs, RowId
from framework.online.rewards.runner import Judges

FILE = Path(__file__).with_name("functions.py")
TEXTS, ROWS = ["a", "bb", "bad", "dddd"], [40, 40, 17, 5]


def config(functions, *overrides):
    entries = [name if ":" in name or not is_in_file(name) else f"{FILE}:{name}" for name in functions.split()]
    return compose(["algo=grpo", f"reward.functions={entries}", *overrides])


def is_in_file(name):
    return f"def {name}(" in FILE.read_text() or f"class {name}:" in FILE.read_text()


def call(rewards, texts=TEXTS, **columns):
    lists = {"completions": texts, "completion_ids": [list(range(len(text))) for text in texts], **columns}
    return rewards.score(RewardInputs(list(map(RowId, ROWS * 4))[: len(texts)], lists, None, "environments" in lists))


@contextmanager
def opened(functions, *overrides, apart=False):
    with closing(EventLoop()) as loop, closing(Judges(loop, apart)) as judges:
        yield Rewards(config(functions, *overrides).reward, judges)


def scores(functions, *overrides, **inputs):
    with opened(functions, *overrides) as rewards:
        return call(rewards, **inputs)[0]


def test_the_reward_is_the_weighted_sum_of_what_was_scored():
    found = scores("size given", "reward.weights=[0.5,2]", value=[1, None, 0, None])
    assert [score.reward for score in found] == [2.5, 1, 1.5, 2]
    assert found[1].parts == {"size": 2, "given": None}
    assert [score.reward for score in scores("given", value=[1, None, 0, 1])] == [1, None, 0, 1]
    with pytest.raises(UserError, match=r"`given` gave '1' for row 17"):
        scores("given", value=[1, 1, "1", 1])


def test_options_reach_functions_classes_and_factories_from_the_command_line():
    options = ["only_what_it_needs.factor=10", "Counting.start=6", "make.offset=100"]
    options += ["renamed={function: format, pattern: '^bb$'}"]
    found = scores("only_what_it_needs Counting make renamed", *(f"reward.params.{o}" for o in options), factor=[0] * 4)
    assert found[1].parts == {"only_what_it_needs": 20, "Counting": 7, "make": 102, "renamed": 1}


def test_trls_rewards_work_unchanged():
    punishing = "reward.params.get_soft_overlong_punishment={max_completion_len: 20, soft_punish_cache: 4}"
    texts = ["<think>a</think>bc", "no"]
    said = [[{"role": "assistant", "content": text}] for text in texts]
    functions = "trl.rewards:think_format_reward trl.rewards:get_soft_overlong_punishment"
    found = scores(functions, punishing, texts=texts, completions=said)
    assert [list(score.parts.values()) for score in found] == [[1, -0.5], [0, 0]]


def test_beside_the_trainer_a_function_gets_a_process_and_may_log_but_environments_keep_it_in_the_rank():
    with opened("logging", apart=True) as rewards:
        found, logged = call(rewards, texts=["a", "bb"])
        _, bound = call(rewards, texts=["a"], environments=[threading.Lock()])
        assert (rewards.needs_main_thread(False), rewards.needs_main_thread(True)) == (False, True)
    assert (logged["on_main_thread"], bound["process"]) == ([1], [os.getpid()])
    assert logged["process"] != bound["process"]
    assert [score.extras for score in found] == [{"sizes": 1}, {"sizes": 2}]


def test_async_functions_run_together_on_one_loop():
    with opened("Meeting size Meeting", "reward.timeout_seconds=20") as rewards:
        for _ in range(2):
            assert call(rewards)[0][1].parts == {"Meeting": 1, "size": 2, "Meeting_2": 1}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("drops", "`drops` gave 0 values for 1 samples of row 17"),
        ("sleeps", "`sleeps` did not finish row 17 within reward.timeout_seconds=0.3"),
        ("given", "`given` takes `value`, which is no column of row 40"),
    ],
)
def test_what_ends_the_run_names_the_function_and_the_row(function, message):
    slow = function == "sleeps"
    with pytest.raises(UserError, match=message):
        scores(function, f"reward.timeout_seconds={0.3 if slow else 60}")


@pytest.mark.slow
def test_a_slow_sample_gets_the_fallback_and_the_others_their_scores():
    function, usual = "computes", 1
    found = scores(function, "reward.sample_timeout_seconds=1", "reward.fallback=-3")
    assert [score.reward for score in found] == [usual, usual, -3, usual]
    assert [score.timed_out[function] for score in found] == [False, False, True, False]


def test_a_sample_that_one_function_times_out_on_is_not_scored_by_the_others():
    found = scores("awaits size", "reward.params.awaits={sample_timeout_seconds: 0.2}")
    assert [score.reward for score in found] == [3, 4, None, 6]
    assert (found[2].parts, found[2].timed_out) == ({"awaits": None, "size": None}, {"awaits": True})


@pytest.mark.slow
def test_waiting_for_a_turn_is_not_timed_even_behind_samples_that_hang():
    found = scores("queues", "reward.sample_timeout_seconds=0.5", texts=["bad"] * 2 + ["good"] * 14)
    assert [score.reward for score in found] == [None] * 2 + [1] * 14


def test_a_judge_that_fails_for_a_while_is_asked_again_with_whole_rows():
    found = scores("Flaky", texts=["a", "b"])
    assert [score.reward for score in found] == [2, 2]


@pytest.mark.parametrize(
    ("function", "settings", "failure"),
    [
        ("raises_later", "reward.sample_timeout_seconds=60", "raised ZeroDivisionError"),
        ("exits", "reward.sample_timeout_seconds=60 reward.retries=0", "ended its process, with exit code 7"),
        pytest.param("awaits", "reward.timeout_seconds=1", "within reward.timeout_seconds=1", marks=pytest.mark.slow),
    ],
)
def test_a_failure_that_stays_costs_only_its_own_sample_its_reward(function, settings, failure):
    inputs = {"texts": ["a", "bad", "c"], "value": [1, math.nan, 1]}  # the first two are of one row
    found = scores(function, "reward.retries=1", *settings.split(), **inputs)
    assert [score.reward is None for score in found] == [False, True, False]
    assert re.search(failure, found[1].failure)


@pytest.mark.parametrize(
    ("functions", "override", "message"),
    [
        ("format", "reward.params.format.patern=a", "did you mean reward.params.format.pattern"),
        ("math format", "eval.pass_function=maths", "use one of math, format"),
        ("reward_model", "reward.weights=[1]", "reward.params.reward_model.path is missing"),
        ("reward_model", "reward.params.reward_model.path=/no/such/model", "path='/no/such/model' is not allowed"),
        ("math:pi", "reward.weights=[1]", "is a float; name a function"),
    ],
)
def test_a_wrong_setting_is_found_before_any_weights_load(functions, override, message):
    with pytest.raises(UserError, match=message):
        check_online(config(functions, override), uses_reference=False)
