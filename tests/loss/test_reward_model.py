"""`algo=reward` against TRL's trainer and the stock classifier."""

import json
from functools import partial
from unittest import mock

import pytest
import torch
import trl
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from framework.errors import UserError
from framework.tasks import export
from framework.tasks.rank import checked_job
from framework.testing import tiny_model, tiny_rows, train
from framework_plugins.rewards.model import RewardModel
from tests import reference
from tests.data.vocabularies import assistant, save_tokenizer, user, write_rows
from tests.model.families import FAMILIES
from tests.runs import Run, assert_identical, on_rank
from tests.trl_runs import PAIRS, assert_same, trl_update

load = partial(reference.load, model_class=AutoModelForSequenceClassification)


def classifier(folder, family="llama", labels=1):
    language_model = tiny_model(folder / "lm", family, **FAMILIES[family])
    torch.manual_seed(0)
    load(language_model, num_labels=labels).save_pretrained(folder / "classifier")
    AutoTokenizer.from_pretrained(language_model).save_pretrained(folder / "classifier")
    return folder / "classifier"


@pytest.mark.slow
def test_the_update_is_trls(ranks, tmp_path):
    model, rows = classifier(tmp_path), [row | {"margin": place / 4} for place, row in enumerate(PAIRS)]
    own = "algo=reward", "algo.center_rewards_coefficient=0.1", "train.batch_size=3"
    actual = train(ranks(1), model, rows, tmp_path, *own)
    settings = {"center_rewards_coefficient": 0.1}
    assert_same(actual, *trl_update(trl.RewardTrainer, trl.RewardConfig, model, rows, tmp_path, settings, load=load))


def _train_without_reading_a_weight_on_its_way(config):
    from deepspeed.runtime.zero import ZeroParamStatus
    from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict

    get = ZeROOrderedDict.__getitem__

    def checked(parameters, name):
        found = get(parameters, name)
        assert getattr(found, "ds_status", None) != ZeroParamStatus.INFLIGHT, name
        return found

    with mock.patch.object(ZeROOrderedDict, "__getitem__", checked):
        on_rank(config, {})


@pytest.mark.slow
def test_under_zero3_the_stock_classifier_reads_no_convolution_that_is_still_being_fetched(ranks, tmp_path):
    run = Run(classifier(tmp_path, "qwen3_next"), tmp_path / "run")
    rows = write_rows(tmp_path / "rows.jsonl", tiny_rows("pairs"))
    own = "algo=reward", f"data.path={rows}", "train.steps=1", "zero=stage3", "zero.persistence_threshold=0"
    ranks(2).run(_train_without_reading_a_weight_on_its_way, run.config(*own))
    assert run.status()["state"] == "finished"


@pytest.fixture(scope="module")
def padded_with_eos(tmp_path_factory):
    """A language model whose tokenizer merges across a prompt's end, and whose template ends in a newline."""
    folder = tmp_path_factory.mktemp("eos")
    tokenizer = AutoTokenizer.from_pretrained(save_tokenizer(folder / "tokenizer", bos="<s>", adds="bos"))
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
    tokenizer.save_pretrained(model := tiny_model(folder / "model", tie_word_embeddings=True, **ids))
    return model


@pytest.mark.parametrize(
    ("form", "count", "layout"),
    [("plain", 1, ""), pytest.param("chat", 2, "peft=lora zero=stage3 sp=zigzag", marks=pytest.mark.slow)],
)
def test_the_saved_model_scores_as_training_did_in_the_stock_class_and_as_a_reward(
    ranks, padded_with_eos, tmp_path, form, count, layout
):
    texts = [("The capital is ", "Paris.", "yes, what is it?"), ("The answer is", " yes.\n", " user")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in texts]
    if form == "chat":
        rows = [{"prompt": [user(p)], "chosen": [assistant(c)], "rejected": [assistant(r)]} for p, c, r in texts]
    evaluating = f"data.eval_path='{write_rows(tmp_path / 'eval.jsonl', rows)}'"
    last = train(ranks(count), padded_with_eos, rows, tmp_path, "algo=reward", evaluating, *layout.split()).metrics[-1]

    final = tmp_path / "run/final"
    tokenizer, stock = AutoTokenizer.from_pretrained(final), load(final)
    prompts, completions = zip(
        *((row["prompt"], row[side]) for side in ("chosen", "rejected") for row in rows), strict=True
    )
    wholes = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    if form == "chat":
        batch = tokenizer.apply_chat_template(wholes, padding=True, return_tensors="pt")
    else:
        batch = tokenizer([text + tokenizer.eos_token for text in wholes], padding=True, return_tensors="pt")
    for scores in (stock(**batch).logits[:, 0], torch.tensor(RewardModel(str(final))(prompts, completions))):
        assert scores.mean().item() == pytest.approx(last["eval/mean_reward"], abs=1e-5)
        assert (scores[:2] - scores[2:]).mean().item() == pytest.approx(last["eval/margin"], abs=1e-5)


@pytest.mark.long
@pytest.mark.slow
def test_a_new_score_is_the_same_in_any_layout_and_the_run_resumes_and_exports(ranks, llama, tmp_path):
    own = "algo=reward", "peft=lora", "train.steps=3", "optim.eps=1e-3"
    alone, unbroken, run = (Run(llama, tmp_path / name, own) for name in ("alone", "unbroken", "run"))
    alone.train(ranks(1))
    unbroken.train(ranks(2), "zero=stage3")
    torch.testing.assert_close(unbroken.weights(), alone.weights(), rtol=1e-4, atol=1e-5)
    run.stop(ranks(2), 1, "zero=stage3")
    run.train(ranks(2), "zero=stage3")
    assert_identical(run, unbroken)
    export.run(run.config("task=export"))
    torch.testing.assert_close(run.weights("exports/step-000003"), run.weights())
    assert json.loads((run.folder / "final/config.json").read_text())["architectures"] == [
        "LlamaForSequenceClassification"
    ]
    assert run.train(ranks(2), "task=verify", "sp=zigzag")[0]["gradient_difference"] < 1e-4


def test_a_classifier_of_several_outputs_and_a_side_that_ends_in_padding_are_refused(llama, tmp_path):
    with pytest.raises(UserError, match="a classifier of 3 outputs"):
        checked_job(Run(classifier(tmp_path, labels=3), tmp_path / "run", ("algo=reward",)).config(), 1, quiet=True)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt_ids": [5], "chosen_ids": [6, 0], "rejected_ids": [7]}])
    with pytest.raises(UserError, match="would take for padding"):
        checked_job(Run(llama, tmp_path / "run", ("algo=reward", f"data.path='{rows}'")).config(), 1, quiet=True)
