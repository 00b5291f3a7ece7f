"""How episodes end, what is done about an agent's faults, and what rewards get of an episode."""

import json
import re

import numpy as np
import pytest

from framework.cli.compose import compose
from framework.errors import UserError
from framework.online.rewards import completion_text
from framework.testing import tiny, train
from tests.episodes.test_updates import AGENTS, ROWS, agent, lines
from tests.runs import on_rank

SMALL = "algo=grpo", "algo.num_generations=2", "train.steps=1", f"generation.name='{AGENTS}:InRounds'"


def acting(*acts):
    return [{"prompt_ids": [5 + place, 6], "act": act} for place, act in enumerate(acts)]


@pytest.mark.slow
def test_each_ending_is_marked_and_only_what_the_policy_did_is_scored(ranks, llama, tmp_path):
    scored = {"answer": "done", "recover": "done", "sleep and score": "time", "turns": "turns"}
    scored |= {"loop": "tokens", "overflow": "context", "pass a limit on": "context"}
    failed = dict.fromkeys(("raise", "exit", "raise after a limit", "nan"), "error") | {"sleep": "time", "hang": "time"}
    endings = scored | failed | {"silent": "done"}
    limits = "env.timeout_seconds=1.5", "env.max_tokens=20", "train.batch_size=14"
    reward = f"reward.functions=['{tiny.__file__}:tiny_reward']"
    (metrics,) = train(ranks(2), llama, acting(*endings), tmp_path, *SMALL, *agent("by_row"), *limits, reward).metrics
    of_act = dict(zip(endings, lines(tmp_path)[::2], strict=True))

    assert {act: line["ending"] for act, line in of_act.items()} == endings
    assert {act for act, line in of_act.items() if line["reward"] is not None} == scored.keys()
    assert {act for act, line in of_act.items() if line["error"]} == failed.keys()
    assert of_act["raise"]["advantage"] == 0
    assert of_act["raise"]["error"].startswith(f"KeyError: 'no such drawer' ({AGENTS}, line")
    assert len(of_act["loop"]["completion_ids"]) == 20
    assert of_act["silent"]["sequences"] == []
    late = of_act["sleep and score"]
    assert late["reward"] == 7 + sum(late["completion_ids"]) % 17 / 16
    assert metrics["completions/clipped_ratio"] == pytest.approx(7 / 14)
    assert metrics["episodes/ending/time"] == pytest.approx(3 / 14)
    assert metrics["episodes/calls"] == np.mean([line["calls"] for line in lines(tmp_path)])


def test_an_episode_that_a_limit_spared_its_agents_penalty_is_not_scored(ranks, llama, tmp_path):
    reward = f"reward.functions=['{tiny.__file__}:tiny_reward']"
    train(ranks(1), llama, acting("overflow or pay"), tmp_path, *SMALL, *agent("by_row"), reward)
    assert {line["ending"]: line["reward"] is None for line in lines(tmp_path)} == {"context": True, "done": False}


def test_the_first_failure_is_shown_though_the_run_goes_on(ranks, llama, tmp_path):
    train(ranks(1), llama, acting("answer", "raise"), tmp_path, *SMALL, *agent("by_row"))
    log = (tmp_path / "run/logs/rank-0.log").read_text()
    assert re.search(r"warning: 2 of 4 samples failed.* row 1: .*KeyError: 'no such drawer'", log)


@pytest.mark.parametrize(
    ("acts", "message"),
    [
        (("raise", "answer", "raise"), r"4 of 6 samples failed.* on row 0: .*KeyError: 'no such drawer'"),
        (("silent", "silent"), "the model answered in none of the 4 episodes of the first step"),
        (("answer", "words"), r"llm.generate\('hello'\); give a list of one or more token ids"),
        (("answer", "tools"), r"data.chat_template"),
    ],
)
@pytest.mark.slow
def test_a_fault_that_is_not_one_episodes_stops_all_ranks(ranks, llama, tmp_path, acts, message):
    with pytest.raises(UserError, match=message):
        train(ranks(2), llama, acting(*acts), tmp_path, *SMALL, *agent("by_row"))


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_all_while_tools_run(ranks, llama, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in acting("signal", "signal")))
    paths = f"model.path='{llama}'", f"data.path='{data}'", f"run.dir='{tmp_path / 'run'}'"
    stops = ranks(2).run(on_rank, compose([*SMALL, *agent("by_row"), *paths, "generation.max_new_tokens=5"]), {})
    assert all("after step 0;" in str(stop) for stop in stops)


@pytest.mark.slow
def test_64_tools_run_at_once_and_no_more_episodes_than_env_concurrency(ranks, llama, tmp_path):
    wide = "algo.num_generations=32", "env.concurrency=64", "+env.count=64"
    train(ranks(1), llama, ROWS, tmp_path, *SMALL, *agent("Together"), *wide)
    assert [line["error"] for line in lines(tmp_path)] == [None] * 128


@pytest.mark.slow
def test_episodes_that_wait_for_one_anothers_semaphore_hold_up_only_the_first_round(ranks, llama, tmp_path):
    train(ranks(1), llama, ROWS, tmp_path, *SMALL, *agent("Pooled"), "env.timeout_seconds=10")
    assert [(line["ending"], line["calls"]) for line in lines(tmp_path)] == [("done", 2)] * 8
    assert "in place of a semaphore, use env.concurrency" in (tmp_path / "run/logs/rank-0.log").read_text()


def test_an_async_reward_runs_on_the_event_loop_of_the_agent(ranks, llama, tmp_path):
    train(ranks(1), llama, ROWS, tmp_path, *SMALL, *agent("leave_a_future"), f"reward.functions=['{AGENTS}:collect']")
    assert {line["rewards"]["collect"] for line in lines(tmp_path)} == {0.5}


@pytest.mark.slow
def test_a_task_that_never_calls_the_model_holds_up_only_the_first_round(ranks, llama, tmp_path):
    train(ranks(1), llama, ROWS, tmp_path, *SMALL, *agent("with_heartbeat"), "env.timeout_seconds=6")
    assert [(line["ending"], line["calls"]) for line in lines(tmp_path)] == [("done", 3)] * 8


def test_where_calls_are_served_singly_a_slow_tool_stalls_only_its_own_episode(ranks, llama, tmp_path):
    served = f"generation.name='{AGENTS}:Served'", "env.timeout_seconds=60"
    train(ranks(1), llama, ROWS, tmp_path, *SMALL, *agent("straggler"), *served)
    assert [(line["ending"], line["calls"]) for line in lines(tmp_path)] == [("done", 3)] * 8


def test_rewards_get_the_transcript_and_the_environment_and_evaluation_runs_the_same_agent(ranks, llama, tmp_path):
    prompt = [{"role": r, "content": text} for r, text in (("user", "a"), ("assistant", "b"), ("user", "c"))]
    (tmp_path / "eval.jsonl").write_text(json.dumps({"prompt": prompt[:1]}) + "\n")
    more = (
        f"reward.functions=['{AGENTS}:seen']",
        f"data.eval_path='{tmp_path / 'eval.jsonl'}'",
        "eval.pass_function=env",
    )
    (metrics,) = train(ranks(1), llama, [{"prompt": prompt}], tmp_path, *SMALL, *agent("talk"), *more).metrics
    for line in lines(tmp_path):
        given, completion, messages, environment = line["extra"]["given"]
        assert (given, environment) == (prompt, {"asked": "c"})
        assert [message["role"] for message in completion] == ["assistant", "user", "assistant"]
        assert messages == line["messages"] == [{"role": "system", "content": "be brief"}, *prompt, *completion]
        assert line["completion"].strip() == completion[-1]["content"].strip()
        assert (len(line["sequences"]), line["reward"]) == (1, 0.25 + line["rewards"]["env"])
    assert (metrics["episodes/doubts"], metrics["eval/episodes/calls"], metrics["eval/pass@1"]) == (2, 2, 0.5)


def test_the_text_of_an_episode_is_the_models_last_turn_and_never_a_tools():
    turns = [("assistant", "let me see"), ("tool", "41"), ("assistant", "42"), ("tool", "43")]
    assert completion_text([{"role": role, "content": text} for role, text in turns]) == "42"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("env=agent",), "env=agent needs an agent; set env.function"),
        (agent("seen"), "is not an async function"),
        (agent("_tool"), "must take `row` and `llm`"),
        ((*agent("wander"), "algo.soft_punish_cache=105"), "or than env.max_tokens for episodes, which is 104"),
        (
            (*agent("talk"), f"reward.functions=['{AGENTS}:seen']", "reward.sample_timeout_seconds=5"),
            "takes `environments`, which cannot follow it",
        ),
        (("generation.top_k=5",), "does not say that it applies that"),
    ],
)
def test_a_mistake_in_the_settings_is_named(ranks, llama, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train(ranks(1), llama, ROWS, tmp_path, *SMALL, *overrides)
