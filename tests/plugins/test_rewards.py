import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from framework.errors import UserError
from framework.testing.tiny import tiny_tokenizer
from framework_plugins.rewards import maths
from framework_plugins.rewards.maths import math_answer
from framework_plugins.rewards.model import RewardModel
from framework_plugins.rewards.text import exact_match, length, regex_format

GSM8K = Path(__file__).parents[3] / "shared" / "data" / "gsm8k" / "test.jsonl"


@pytest.fixture
def no_checker(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)


@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the repository")
def test_every_gold_answer_of_gsm8k_scores_one_and_a_changed_one_zero(no_checker):
    answers = [json.loads(line)["answer"] for line in GSM8K.read_text().splitlines()]
    ends = [(head, int(tail.replace(",", ""))) for head, tail in (answer.split("#### ") for answer in answers)]
    scored = partial(math_answer, answer=answers)
    assert scored(answers) == [1] * 1319
    assert scored([f"{head}So it is ${number:,}." for head, number in ends]) == [1] * 1319
    assert scored([f"{head}#### {number + 1}" for head, number in ends]) == [0] * 1319
    assert scored([f"{head}#### {-number or 1}" for head, number in ends]) == [0] * 1319


def test_numbers_are_compared_alike_with_and_without_math_verify(request):
    texts = ["#### 17 or 18", "#### Step 1\n#### 2. Add\nthat makes 7", "0.00001", "9" * 5000]
    golds = ["18", "7", 1e-5, "9"]
    assert math_answer(texts, answer=golds) == [0, 1, 1, 0]
    request.getfixturevalue("no_checker")
    assert math_answer(texts, answer=golds) == [0, 1, 1, 0]


def test_an_expression_without_math_verify_is_an_error_and_not_a_zero(no_checker):
    with pytest.raises(UserError, match=r"pip install 'math-verify>=0\.8'"):
        math_answer([r"\boxed{\sqrt2}"], solution=[r"\sqrt{2}"])


def test_expressions_are_compared_by_math_verify_on_any_thread():
    texts = [r"\boxed{2\sqrt{2}}", r"\boxed{\sqrt{3}}", r"it is $x^2+2x+1$", r"\boxed{2^3}", r"\boxed{\frac{}{\left(}}"]
    golds = [r"so $\boxed{\sqrt{8}}$.", r"\sqrt{2}", "(x+1)^2", "8", r"\pi"]
    assert math_answer(texts, solution=golds) == [1, 0, 1, 1, 0]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(math_answer, texts, solution=golds).result() == [1, 0, 1, 1, 0]


def test_an_answer_that_math_verify_gives_up_on_is_counted(monkeypatch):
    math_answer([r"\boxed{5^{5^2}}"], answer=["3"])  # its parser is slow the first time
    monkeypatch.setattr(maths, "_CHECKER_SECONDS", 1)
    logged = []
    rewards = math_answer([r"\boxed{5^{5^{5^{5}}}}", "3"], answer=["3", "3"], log_metric=lambda _, x: logged.append(x))
    assert (rewards, logged) == ([0, 1], [1, 0])


def test_the_answers_column_is_found_or_named():
    with pytest.raises(UserError, match="the columns are: result"):
        math_answer(["1"], result=["1"])
    assert math_answer(["1"], column="result", result=["1"], answer=["2"]) == [1]
    assert math_answer(["2", "3"], reward_model=[{"style": "rule", "ground_truth": "2"}] * 2) == [1, 0]
    assert math_answer(["2"], column="reward_model", reward_model=[{"ground_truth": "2"}]) == [1]
    assert math_answer(["2"] * 3, answer=[["1", "2"], None, " "]) == [1, None, None]


def test_exact_match_ignores_only_white_space_unless_asked():
    texts, golds = [" New  York\n", "paris", "b", "7", "x"], ["New York", "Paris", ["a", "b"], 7, None]
    assert exact_match(texts, answer=golds) == [1, 0, 1, 1, None]
    assert exact_match(texts[1:2], answer=golds[1:2], ignore_case=True) == [1]
    assert exact_match(["<a>1</a><a>2</a>", "2"], answer=["2", "2"], pattern=re.compile("<a>(.*?)</a>")) == [1, 0]


def test_the_default_format_is_one_thought_and_then_an_answer():
    good = ["<think>a\nb</think>\nc", "a</think>c"]
    bad = ["c", "<think>a</think> ", "<think>a", "x<think>a</think>c", "<think>a</think>c</think>d"]
    assert regex_format(good + bad) == [1] * len(good) + [0] * len(bad)
    assert regex_format([[{"role": "assistant", "content": "a\nb"}]], re.compile("a.b")) == [1]


def test_length_falls_with_the_distance_from_the_target():
    ids = [[0] * 2, [0] * 10, [0] * 14]
    assert length(ids, target=10, scale=4) == [-2, 0, -1]
    assert length(ids, target=10, scale=4, only_longer=True) == [0, 0, -1]


def classifier(llama, folder, **settings):
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(llama, **{"num_labels": 1, "max_position_embeddings": 40} | settings)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return lambda text: model(torch.tensor([tiny_tokenizer()(text)["input_ids"][-40:]])).logits[0].tolist()


def test_a_reward_model_scores_a_batch_as_it_scores_each_text_alone(llama, tmp_path):
    alone = classifier(llama, tmp_path, pad_token_id=0)
    prompts = ["a b", "a longer prompt", [{"role": "user", "content": "hi"}]]
    completions = [" c", " d", [{"role": "assistant", "content": "yes"}]]
    expected = [alone(text)[0] for text in ("a b c", "a longer prompt d", "<turn>u\nhi<eos><turn>a\nyes<eos>")]
    assert RewardModel(str(tmp_path), max_batch_tokens=35)(prompts, completions) == pytest.approx(expected, abs=1e-5)


def test_a_text_beyond_the_reward_models_context_is_never_cut_silently(llama, tmp_path):
    alone, text = classifier(llama, tmp_path, num_labels=2), "abcdefg" * 9
    with pytest.raises(UserError, match="has 2 outputs"):
        RewardModel(str(tmp_path))
    with pytest.raises(UserError, match="have 64 tokens, and the reward model takes 40"):
        RewardModel(str(tmp_path), label=1)([text], ["z"])
    assert RewardModel(str(tmp_path), label=1, overlong="skip")([text], ["z"]) == [None]
    cut = RewardModel(str(tmp_path), label=1, overlong="truncate")([text], ["z"])
    assert cut == pytest.approx([alone(text + "z")[1]], abs=1e-5)


def test_a_language_model_is_refused_as_a_reward_model(llama):
    with pytest.raises(UserError, match="its scores would be random"):
        RewardModel(str(llama))
