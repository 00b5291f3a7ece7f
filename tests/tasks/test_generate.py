"""`task=generate`, and training on what it keeps."""

import json
import os
import re
import shlex
import signal
from pathlib import Path

import pytest
import torch

from framework.cli.compose import compose
from framework.errors import UserError
from framework.online.selection import Selection
from framework.testing import tiny_rows
from framework.training.job import load_job
from tests import reference
from tests.runs import on_rank

ROWS = tiny_rows("prompts")
CHATS = [{"messages": [{"role": "system", "content": "be"}, {"role": "user", "content": word}]} for word in ("a", "bc")]
REWARD = "def reward(completion_ids, **_):\n    return [sum(ids) % 17 / 16 for ids in completion_ids]\n"
REWARDED = "reward.functions=[reward.py:reward]"


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("reward.py").write_text(REWARD)


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def generate(ranks, model, *more, rows=ROWS, folder="run"):
    write("rows.jsonl", rows)
    given = "task=generate", f"model.path='{model}'", "data.path=rows.jsonl", f"run.dir={folder}"
    given += "generation.max_new_tokens=6", "algo.num_generations=3", "train.batch_size=2", *more
    return ranks.run(on_rank, compose(list({text.partition("=")[0]: text for text in given}.values())), {})[0]


def examples(model, algo, file):
    return list(
        load_job(compose([f"algo={algo}", f"model.path='{model}'", f"data.path={file}"]), quiet=True).splits.train
    )


def trained(example):
    return [c.ids[c.trained].tolist() for c in example.continuations]


def test_the_manuals_three_commands_train_on_each_rows_best_sample(ranks, llama):
    page = (Path(__file__).parents[2] / "docs/sampling.md").read_text()
    commands = [shlex.split(line)[3:] for line in re.search(r"```bash\n(.*?)```", page, re.DOTALL)[1].splitlines()]
    write("problems.jsonl", [{"question": word} for word in ("a", "bc", "def")])
    for command in commands:
        short = ["generation.max_new_tokens=6"] * ("task=generate" in command)
        ranks(1).run(on_rank, compose([*command, f"model.path='{llama}'", *short]), {})
    assert len(commands) == 3

    samples = read("runs/samples/samples.jsonl")
    assert [(line["row"], line["sample"]) for line in samples] == [(row, n) for row in range(3) for n in range(8)]
    best = [
        max(samples[8 * row : 8 * row + 8], key=lambda s: (sum(s["completion_ids"]) % 17, s["finished"]))
        for row in range(3)
    ]
    logps = [reference.score(reference.load(llama), s["prompt_ids"], s["completion_ids"]).logp for s in best]
    (step,) = read("runs/best-of-8/metrics.jsonl")
    assert step["loss"] == pytest.approx(-torch.cat(logps).mean().item(), abs=1e-5)
    assert read("runs/samples/best.jsonl")[1]["prompt"] == [{"role": "user", "content": "bc"}]


def test_one_unscored_sample_a_row_under_any_algorithm(ranks, llama):
    result = generate(ranks(1), llama, "algo=sft", "algo.num_generations=1", rows=[{"prompt": "ab"}, {"prompt": "c"}])
    assert [(line["prompt"], line["reward"]) for line in read("run/samples.jsonl")] == [("ab", None), ("c", None)]
    assert (result["samples"], result["scored"]) == (2, 0)
    with pytest.raises(UserError, match=r"set reward\.functions"):
        generate(ranks(1), llama, "task.keep=best", folder="other")


def signalling(completion_ids, prompts, **_):
    """Sends a signal from the batch of the row that the file `stop-at` names."""
    if Path("stop-at").exists() and Path("stop-at").read_text() in prompts:
        os.kill(os.getpid(), signal.SIGUSR2)
    return [float(sum(ids)) for ids in completion_ids]


@pytest.mark.slow
def test_it_resumes_after_a_signal_and_a_torn_line_and_never_mixes_settings(ranks, llama):
    rows, reward = [{"prompt": word} for word in "abcdefg"], f"reward.functions=['{__file__}:signalling']"
    generate(ranks(1), llama, reward, rows=rows, folder="unbroken")
    Path("stop-at").write_text("c")
    assert "after 4 rows" in str(generate(ranks(1), llama, reward, rows=rows))
    whole = Path("run/samples.jsonl").read_bytes()

    for other in ("algo.num_generations=2", "train.seed=1"):
        with pytest.raises(UserError, match=f"other settings:\n  {other.partition('=')[0]}: was"):
            generate(ranks(1), llama, reward, other, rows=rows)
    with pytest.raises(UserError, match="its rows or their tokens have changed"):
        generate(ranks(1), llama, reward, rows=rows[::-1])
    Path("run/samples.jsonl").write_bytes(whole[1:])
    with pytest.raises(UserError, match="was changed before it was complete"):
        generate(ranks(1), llama, reward, rows=rows)

    Path("run/samples.jsonl").write_bytes(whole + whole[:-40])  # as a kill leaves a batch
    generate(ranks(1), llama, reward, "train.batch_size=5", "algo=grpo", "optim.lr=1", rows=rows)
    assert Path("run/samples.jsonl").read_bytes() == Path("unbroken/samples.jsonl").read_bytes()


@pytest.mark.parametrize("name", ["samples.jsonl", "best.jsonl"])
def test_a_users_file_is_not_overwritten(ranks, llama, name):
    Path("run").mkdir()
    write(f"run/{name}", [{"row": 0}])
    with pytest.raises(UserError, match=f"would overwrite .*{name}"):
        generate(ranks(1), llama, REWARDED, "task.keep=best")
    assert read(f"run/{name}") == [{"row": 0}]


def test_pairs_train_the_sampled_ids(ranks, llama):
    generate(ranks(1), llama, REWARDED, "task.keep=pairs", rows=CHATS)
    samples, pairs = read("run/samples.jsonl"), read("run/pairs.jsonl")
    for row, example in enumerate(examples(llama, "dpo", "run/pairs.jsonl")):
        own = sorted((s["completion_ids"] for s in samples if s["row"] == row), key=lambda ids: sum(ids) % 17)
        assert trained(example) == [own[-1], own[0]]
        assert pairs[row]["prompt"] == CHATS[row]["messages"]


async def agent(row, llm):
    """Two turns, and then a call that starts afresh."""
    messages = [{"role": "user", "content": row["prompt"]}]
    first = await llm.generate([5, 6])
    await llm.generate([5, 6, *first.ids.tolist(), 9])
    await llm.generate([7])
    llm.transcript = messages, [{"role": "assistant", "content": "x"}]
    return float(first.ids.sum())


def test_the_best_episode_trains_just_what_it_sampled_in_every_branch(ranks, llama):
    episodes = "env=agent", f"env.function='{__file__}:agent'", "env.max_tokens=30"
    generate(ranks(1), llama, *episodes, "task.keep=best", rows=[{"prompt": "a"}])
    best = max(read("run/samples.jsonl"), key=lambda line: line["reward"])
    found = examples(llama, "sft", "run/best.jsonl")
    assert [[*e.prompt, *e.continuations[0].ids] for e in found] == [s["ids"] for s in best["sequences"]]
    assert [token for example in found for token in trained(example)[0]] == best["completion_ids"]
    assert len(found) == 2


def test_a_row_that_no_sample_solves_is_not_kept(ranks, llama):
    rows = [{"prompt": word, "answer": "123456789"} for word in "ab"]
    with pytest.raises(UserError, match=r"no row to keep \(2 left out with no sample solved"):
        generate(ranks(1), llama, "reward.functions=[math]", "task.keep=best", rows=rows)
    assert not Path("run/best.jsonl").exists()


def right(prompts, completion_ids, **_):
    """Row `a` is never solved, and `b` by its samples with an odd sum."""
    return [float(prompt == "b" and sum(ids) % 2) for prompt, ids in zip(prompts, completion_ids, strict=True)]


def style(completion_ids, **_):
    return [5.0 - 3 * (sum(ids) % 2) for ids in completion_ids]


@pytest.mark.slow
def test_of_several_rewards_the_named_one_says_which_samples_may_be_kept(ranks, llama):
    given = f"reward.functions=['{__file__}:right','{__file__}:style']", "task.keep=best", "algo.num_generations=24"
    rows = [{"prompt": word} for word in "ab"]
    with pytest.raises(UserError, match=r"task\.keep=best .*eval\.pass_function"):
        generate(ranks(1), llama, *given, rows=rows)
    assert not Path("run/samples.jsonl").exists()
    generate(ranks(1), llama, *given, "eval.pass_function=right", rows=rows)
    assert [(row["prompt"], row["reward"]) for row in read("run/best.jsonl")] == [("b", 3)]
    generate(ranks(1), llama, *given, "task.min_reward=0", rows=rows)
    assert [(row["prompt"], row["reward"]) for row in read("run/best.jsonl")] == [("a", 5), ("b", 5)]


def line(row, reward, ids, finished=True):
    texts = {"prompt": "p", "completion": str(ids), "ids_for": "t"}
    return {"row": row, "reward": reward, "prompt_ids": [9], "completion_ids": [ids], "finished": finished} | texts


def test_ties_and_unscored_samples_are_counted():
    lines = [
        *(line(0, 1, 1, finished=False), line(0, 1, 2), line(0, None, 3), line(0, 0, 4)),
        *(line(1, 1, 5), line(1, 1, 6)),
        *(line(2, None, 7), line(2, None, 8)),
        *(line(3, 0, 9), line(3, -1, 10)),
        *(line(4, 2, 11, finished=False), line(4, None, 12)),
    ]
    best, pairs = Selection(pairs=False, min_reward=0.5), Selection(pairs=True)
    assert [row["completion_ids"] for row in best.rows(lines)] == [[2], [5], [11]]
    assert +best.counts == {"kept": 3, "tied": 2, "cut_off": 1, "unscored": 1, "too_low": 1}
    assert [(row["chosen_ids"], row["rejected_ids"]) for row in pairs.rows(lines)] == [([2], [4]), ([9], [10])]
    assert +pairs.counts == {"kept": 2, "tied": 1, "equal": 1, "unscored": 2}


def test_a_pair_of_episodes_keeps_its_calls_and_tools_and_has_no_side_that_was_cut_off():
    tools, question = [{"type": "function", "function": {"name": "f"}}], {"role": "user", "content": "q"}

    def episode(reward, ending):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": reward}}}]}
        messages = [question, call, {"role": "tool", "content": "1"}, {"role": "assistant", "content": "a"}]
        sequences = [{"ids": [5, 6 + reward, 7, 8], "trained": [[1, 2], [3, 4]]}]
        more = {"messages": messages, "prompt_messages": 1, "tools": tools, "sequences": sequences, "ending": ending}
        return line(0, reward, 0, ending == "done") | more

    lines = [episode(0, "tokens"), episode(2, "done"), episode(1, "done")]
    sides = {"chosen": lines[1]["messages"][1:], "rejected": lines[2]["messages"][1:]}
    expected = {"row": 0, "chosen_reward": 2, "rejected_reward": 1, "prompt": [question], "tools": tools} | sides
    assert list(Selection(pairs=True).rows(lines)) == [expected]


def test_samples_are_not_chosen_by_the_scores_of_a_reward_that_has_been_edited(ranks, llama):
    generate(ranks(1), llama, REWARDED)
    Path("reward.py").write_text(REWARD.replace("[sum", "[-1 - sum"))
    with pytest.raises(UserError, match=r"(?s)reward\.py.*run\.allow_edits=true"):
        generate(ranks(1), llama, REWARDED, "task.keep=best")
    assert not Path("run/best.jsonl").exists()
