"""Per-token streams, from a row's columns to the loss and the model. The drawn tests judge their gradients."""

import json

import numpy as np
import pytest

import framework
from framework.data.example import token_keys
from tests.runs import Run

PLUGIN = """
from framework.loss import Completions, Pairs, Terms, needs

@needs(streams=["mark"])
def marked(rows: Completions) -> Terms:
    return Terms(-rows.mean_logp, {"mark": rows.streams["mark"]})

@needs(streams=["mark"])
def marked_pairs(pairs: Pairs) -> Terms:
    return Terms(-pairs.chosen.mean_logp, {"mark": pairs.rejected.streams["mark"]})
"""


def mean_mark(ranks, model, folder, row, *words):
    """What the plugin's loss sees of a file's one row, in a run from the cache."""
    (folder / "plugin.py").write_text(PLUGIN)
    (folder / "rows.jsonl").write_text(json.dumps(row) + "\n")
    algo, loss = ("algo=simpo", "marked_pairs") if "chosen_ids" in row else ("algo=sft", "marked")
    run = Run(model, folder / "run", (algo, f"algo.loss={folder}/plugin.py:{loss}", f"data.path={folder}/rows.jsonl"))
    run.train(ranks(1), "train.steps=1", "checkpoint.at_end=false", *words)
    return run.lines()[0]["mark"]


@pytest.mark.parametrize(
    ("row", "words", "mean"),
    [
        ({"input_ids": [5, 6, 7, 8, 9], "labels": [-100, 6, -100, 8, -100], "mark": [9, 1, 9, 3, 9]}, (), 2),
        (
            {"prompt_ids": [5], "chosen_ids": [6], "rejected_ids": [7, 8], "chosen_mark": [9], "rejected_mark": [1, 2]},
            (),
            1.5,
        ),
    ],
)
def test_a_plugins_stream_gets_from_the_row_to_the_loss(ranks, llama, tmp_path, row, words, mean):
    assert mean_mark(ranks, llama, tmp_path, row, *words) == pytest.approx(mean)


@pytest.mark.parametrize(("mark", "cause"), [([1], "1 values for 2 trained tokens"), ([1, "x"], "finite numbers")])
def test_a_stream_that_does_not_fit_its_tokens_is_a_bad_row(llama, tmp_path, mark, cause):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt_ids": [5], "completion_ids": [6, 7], "mark": mark}))
    words = f"algo.loss={tmp_path}/plugin.py:marked", f"data.path={tmp_path}/rows.jsonl", f"model.path={llama}"
    with pytest.raises(framework.UserError, match=cause):
        framework.run("algo=sft", *words, f"run.dir={tmp_path}/run")


def test_a_tokens_key_is_its_id_unless_a_stream_has_a_value_for_it():
    ids, values = np.int32([5, 5, 5, 6]), np.array([0, 1, 2, 1])
    keys = [*token_keys(ids, {"a": values}), *token_keys(ids, {"b": values})[1:], *token_keys(ids, {"a": -values})[1:]]
    assert keys[0] == 5
    assert len(set(keys)) == 10
    assert token_keys(ids, {"a": values, "b": 0 * values}).tolist() == keys[:4]
