"""eval_rollouts.jsonl, and `run.rollouts=compact`."""

import json
import statistics

import pytest

from framework.errors import UserError
from framework.testing import tiny_rows
from framework.testing.tiny import tiny_tokenizer
from tests.runs import GRPO, Run


@pytest.mark.slow
def test_an_evaluation_logs_its_samples_in_training_and_on_its_own(ranks, llama, tmp_path):
    (tmp_path / "dev.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny_rows("prompts")[:3]))
    sets = f"data.eval_path.dev='{tmp_path / 'dev.jsonl'}'", "eval.batch_size=2", "eval.num_generations=2"
    run = Run(llama, tmp_path / "run", (*GRPO, "train.steps=1", *sets))
    run.train(ranks(1))
    lines = run.lines("eval_rollouts.jsonl")
    assert [(x["step"], x["set"], x["row"]) for x in lines] == [(s, "dev", n // 2) for s in (0, 1) for n in range(6)]
    for logged, own in zip(run.lines("eval.jsonl"), (lines[:6], lines[6:]), strict=True):
        assert logged["eval/dev/reward"] == pytest.approx(statistics.mean(x["reward"] for x in own))
        assert logged["eval/dev/completions/max_length"] == max(len(x["completion_ids"]) for x in own)

    alone = Run(llama, tmp_path / "alone", (*run.overrides, "task=eval"))
    for folder in (alone, alone, Run(llama, run.folder, alone.overrides)):
        folder.train(ranks(1))
    again = [line | {"model": str(llama)} for line in lines[:6]]
    assert alone.lines("eval_rollouts.jsonl") == again * 2
    assert run.lines("eval_rollouts.jsonl") == lines + again


def test_an_offline_run_leaves_a_users_file_of_that_name_alone(ranks, llama, tmp_path):
    run = Run(llama, tmp_path / "run", ("train.steps=1",))
    run.folder.mkdir()
    (run.folder / "eval_rollouts.jsonl").write_text('{"step": 3}\n')
    with pytest.raises(UserError, match="would overwrite"):
        run.train(ranks(1), *GRPO)
    run.train(ranks(1))
    assert run.lines("eval_rollouts.jsonl") == [{"step": 3}]


def test_compact_lines_lack_only_the_ids(ranks, llama, tmp_path):
    full, compact = (Run(llama, tmp_path / name, (*GRPO, "train.steps=1", "data.eval_share=0.2")) for name in "ab")
    full.train(ranks(1))
    compact.train(ranks(1), "run.rollouts=compact")
    for log in ("rollouts.jsonl", "eval_rollouts.jsonl"):
        expected = [line | {"prompt_end": tiny_tokenizer().decode(line["prompt_ids"])} for line in full.lines(log)]
        bulky = "prompt", "prompt_ids", "completion_ids", "ids_for"
        assert compact.lines(log) == [{k: v for k, v in line.items() if k not in bulky} for line in expected] != []
    assert compact.lines("rollouts.jsonl")[0]["prompt_end"] in (compact.folder / "report.html").read_text()
