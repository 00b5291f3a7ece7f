"""Two SGD steps of TRL's own trainers make the same update as ours; for DPO and GRPO, under sequence parallelism."""

import re

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer
from trl import GRPOTrainer, RLOOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from framework.testing import tiny, tiny_model, train
from framework.testing.tiny import tiny_reward
from tests import reference
from tests.online import shapes, toys
from tests.online.toys import called
from tests.trl_runs import COMPLETIONS, LABELLED, PAIRS, PROMPTS, assert_same, replaying, trl_update

pytestmark = pytest.mark.slow
SIMPO = {"beta": 1.5, "simpo_gamma": 1.1, "label_smoothing": 0.1, "cpo_alpha": 0.4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer adds a BOS, because TRL's CPO and ORPO add one whether or not the tokenizer does."""
    folder = tiny_model(tmp_path_factory.mktemp("model"))
    tokenizer = AutoTokenizer.from_pretrained(folder, bos_token="<turn>")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<turn> $A", special_tokens=[("<turn>", 3)])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _empty_cache(cache):
    """Reference log-probs from another layout differ by rounding, which would break the first step's tied rewards."""


def our_update(ranks, model, rows, folder, algo, *overrides, parallel=False):
    count, layout = (2, "sp=zigzag") if parallel else (1, "train.micro_tokens=40")
    return train(ranks(count), model, rows, folder, f"algo={algo}", layout, "checkpoint.at_end=false", *overrides)


@pytest.mark.parametrize(
    ("algo", "trainer", "config", "rows", "ours", "theirs"),
    [
        ("sft", trl.SFTTrainer, trl.SFTConfig, COMPLETIONS, {"completion_only_loss": False}, None),
        (
            "dpo",
            trl.DPOTrainer,
            trl.DPOConfig,
            PAIRS,
            {"rpo_alpha": 0.5},
            {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
        ),
        ("orpo", ORPOTrainer, ORPOConfig, PAIRS, {"beta": 0.3}, None),
        ("cpo", CPOTrainer, CPOConfig, PAIRS, {"label_smoothing": 0.1}, None),
        ("simpo", CPOTrainer, CPOConfig, PAIRS, SIMPO, SIMPO | {"loss_type": "simpo"}),
        ("kto", trl.KTOTrainer, trl.KTOConfig, LABELLED, {"beta": 0.3, "undesirable_weight": 1.5}, None),
    ],
    ids=["sft-prompt", "rpo", "orpo", "cpo", "simpo", "kto"],
)
def test_offline_objectives(ranks, model, tmp_path, monkeypatch, algo, trainer, config, rows, ours, theirs):
    monkeypatch.setattr(Dataset, "shuffle", lambda self, **_: self)  # TRL's KTO shuffles once, whatever its sampler
    options = (f"algo.{key}={value}" for key, value in ours.items())
    actual = our_update(ranks, model, rows, tmp_path, algo, "train.batch_size=3", *options, parallel=algo == "dpo")
    assert_same(actual, *trl_update(trainer, config, model, rows, tmp_path, ours if theirs is None else theirs))


@pytest.mark.parametrize(
    ("algo", "both", "theirs"),
    [
        ("grpo", {"beta": 0.2, "use_bias_correction_kl": True, "scale_rewards": "batch"}, {"loss_type": "grpo"}),
        ("gspo", {"epsilon": 0.1, "epsilon_high": 0.1}, {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
        ("dr_grpo", {"scale_rewards": "none"}, {"loss_type": "dr_grpo"}),
        ("rloo", {"beta": 0.05}, {}),
        ("cispo", {"epsilon_high": 1.1, "beta": 0.1}, {"loss_type": "cispo", "use_bias_correction_kl": False}),
        ("sapo", {"sapo_temperature_neg": 2.0}, {"loss_type": "sapo"}),
        (
            "dapo",
            {"entropy_coef": 0.3, "mask_truncated_completions": False, "epsilon_high": 0.28},
            {"loss_type": "dapo"},
        ),
    ],
    ids=["grpo-corrected-kl", "gspo", "dr_grpo", "rloo", "cispo", "sapo", "entropy-bonus"],
)
def test_online_objectives_on_the_same_rollouts(ranks, model, tmp_path, algo, both, theirs):
    both = both | {"num_generations": 4, "num_iterations": 2}
    options = [f"algo.{key}={value}" for key, value in both.items()]
    plain = "algo.soft_punish_cache=0", "algo.dynamic_sampling_rounds=0", "generation.temperature=0.8"
    actual = our_update(ranks, model, PROMPTS, tmp_path, algo, *plain, *options, parallel=algo == "grpo")

    trainer, config = (RLOOTrainer, trl.RLOOConfig) if algo == "rloo" else (GRPOTrainer, trl.GRPOConfig)
    trainer = replaying(trainer, reference.read_rollouts(tmp_path / "run", 4)[1])
    settings = both | theirs | {"max_completion_length": 13, "temperature": 0.8}
    assert_same(actual, *trl_update(trainer, config, model, PROMPTS, tmp_path, settings, 12, reward_funcs=tiny_reward))


@pytest.mark.parametrize(
    ("kinds", "smoothing"),
    [
        ("sigmoid sigmoid_norm hinge ipo nca_pair bco_pair sppo_hard apo_zero apo_down discopop sft", 0.0),
        ("exo_pair robust udpo", 0.1),
    ],
    ids=["plain", "smoothed"],
)
def test_a_weighted_sum_of_dpos_loss_types(ranks, model, tmp_path, kinds, smoothing):
    weights = np.random.default_rng(0).uniform(0.1, 0.3, len(kinds.split())).round(2).tolist()
    settings = {"loss_type": kinds.split(), "loss_weights": weights, "label_smoothing": smoothing, "beta": 0.5}
    options = (f"algo.{key}={value}".replace(" ", "") for key, value in settings.items())
    actual = our_update(ranks, model, PAIRS, tmp_path, "dpo", "train.batch_size=3", "optim.lr=0.02", *options)
    theirs = settings | {"learning_rate": 0.02}
    assert_same(actual, *trl_update(trl.DPOTrainer, trl.DPOConfig, model, PAIRS, tmp_path, theirs))


def test_gdpo_is_normalize_then_sum(ranks, model, tmp_path):
    both = "algo.num_generations=4", "algo.num_iterations=2", "algo.advantages=gdpo", "reward.weights=[1,0.3]"
    rewards = f"reward.functions=['{tiny.__file__}:tiny_reward','{shapes.__file__}:sometimes']"
    actual = our_update(ranks, model, PROMPTS, tmp_path, "grpo", *both, rewards)
    trainer = replaying(GRPOTrainer, reference.read_rollouts(tmp_path / "run", 4)[1])
    settings = {"num_generations": 4, "num_iterations": 2, "loss_type": "grpo", "max_completion_length": 13}
    settings |= {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1, 0.3]}
    functions = [tiny_reward, shapes.sometimes]
    logs, change = trl_update(trainer, trl.GRPOConfig, model, PROMPTS, tmp_path, settings, 12, reward_funcs=functions)
    assert_same(actual, [{name: log[name] for name in ("loss", "grad_norm")} for log in logs], change)


def following(scripts, lines, trained):
    """TRL's trainer, whose model follows the scripts that ours did. `trained` gets each sequence and its mask."""
    turns = {tuple(script[:count]) for own in scripts.values() for script in own for count in range(1, len(script) + 1)}

    class Following(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            said = [re.findall(r"assistant\n(.*?)<\|im_end", text, re.S) for text in self._tokenizer.decode(prompt_ids)]
            texts = [
                next(turn[-1] for turn in turns if list(turn[:-1]) == before) if before else self.opening(lines[place])
                for place, before in enumerate(said)
            ]
            return [self._tokenizer.encode(f"{text}<|im_end|>") for text in texts], None, None

        def opening(self, line):
            return self._tokenizer.decode(line["completion_ids"]).partition("<|im_end|>")[0]

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
            real = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1).bool()
            sampled = torch.cat([0 * batch["prompt_mask"], batch["tool_mask"]], 1)
            trained.extend((i[r].tolist(), s[r].tolist()) for i, s, r in zip(ids, sampled, real, strict=True))
            return batch

    return Following


def test_episodes_with_tools_have_the_same_tokens_masks_and_update(ranks, tmp_path):
    divide, add = (lambda b: called("divide", a=6, b=b)), (lambda step: called("add", step=step))
    first, second = [add(1), add(2), "Three"], [add(2) + add(3), divide(0), add(1)]
    scripts = {"a": [first, ["No"]], "b": [second, [called("nothing"), "Sorry"]]}
    rows = [{"prompt": [{"role": "user", "content": f"[{name}]"}], "target": 3 + n} for n, name in enumerate(scripts)]
    ours, rewards = [f"env.tools='{toys.HERE}:divide'", f"env.factory='{toys.HERE}:Counter'"], [toys.said, toys.total]
    theirs = {"tools": [toys.divide], "environment_factory": toys.Counter}
    ours += [f"reward.functions={[f'{toys.HERE}:{reward.__name__}' for reward in rewards]}", "env.max_turns=3"]
    ours += ["algo.num_generations=2", "algo.num_iterations=2", "algo.beta=0", "train.batch_size=2"]
    model = toys.tool_model(tmp_path / "model")
    actual = our_update(ranks, model, rows, tmp_path, "grpo", *toys.scripted(tmp_path, scripts), *ours)
    lines, trained = reference.read_rollouts(tmp_path / "run", 2)[1], []

    settings = {"num_generations": 2, "num_iterations": 2, "loss_type": "grpo", "shuffle_dataset": False}
    settings |= {"max_completion_length": 1000, "max_tool_calling_iterations": 2}
    trainer = following(scripts, lines, trained)
    logs, change = trl_update(
        trainer, trl.GRPOConfig, model, rows, tmp_path, settings, 4, reward_funcs=rewards, **theirs
    )
    assert [line["calls"] for line in lines if line["calls"] > 2] == [3, 3]
    for line, (ids, mask) in zip(lines, trained, strict=True):
        [sequence] = line["sequences"]
        assert sequence["ids"] == ids
        assert [place for span in sequence["trained"] for place in range(*span)] == np.flatnonzero(mask).tolist()
    # An episode that runs out of turns is a truncated one here, and a terminated one in TRL.
    assert actual.metrics[0]["completions/clipped_ratio"] == 0.25
    logs = [{name: log[name] for name in log if not re.search("clipped_ratio|terminated", name)} for log in logs]
    assert_same(actual, logs, change)
