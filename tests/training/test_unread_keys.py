"""A setting takes effect, or is refused before training."""

from pathlib import Path
from unittest import mock

import pytest
import torch

from framework.cli.compose import compose
from framework.errors import UserError
from framework.loss import Completions, Pairs, Terms
from framework.tasks.rank import checked_job
from framework.tasks.unread_keys import refuse_unread
from framework.testing import tiny_model
from tests.model.families import FAMILIES
from tests.runs import GRPO, Run, assert_identical, on_rank, signal_last_rank

HERE = __file__
HEAD = torch.nn.Linear(1, 1)


def with_a_module(rows: Completions):
    return Terms(-HEAD(rows.mean_logp[:, None])[:, 0])


def own_beta(pairs: Pairs, beta: float = 2.0):
    return Terms(-beta * pairs.chosen.mean_logp)


def own_betas(groups, betas=(0.9, 0.95)):
    return torch.optim.AdamW(groups, betas=betas)


def everything(groups):
    return torch.ones(len(groups.rewards), dtype=torch.bool)


def check(model, folder, settings):
    return checked_job(Run(model, folder / "run", tuple(settings.split())).config(), 1, quiet=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algo=sft reward.functions=[length]", "reward.functions is set, but algo=sft generates nothing"),
        ("algo=sft data.eval_share=0.3 eval.temperature=0", "eval.temperature is set"),
        (f"algo=grpo algo.group_filter='{HERE}:everything'", "set algo.dynamic_sampling_rounds"),
        (f"algo=sft algo.loss='{HERE}:with_a_module'", r"parameters of its own, of shape \[1, 1\], \[1\]"),
        (f"algo.loss='{HERE}:own_beta'", "choose with algo.params.beta=2.0 or algo.params.beta=0.1"),
        (f"optim.name='{HERE}:own_betas'", r"set optim.betas=\[0.9,0.95\]"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(llama, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        check(llama, tmp_path, settings)


def test_the_weight_of_the_routers_loss_needs_that_loss(tmp_path):
    model, weight = tiny_model(tmp_path / "model", "mixtral", **FAMILIES["mixtral"]), "router_aux_loss_coef=0.5"
    with pytest.raises(UserError, match=r"add model\.config_overrides\.output_router_logits=true"):
        check(model, tmp_path, f"algo=sft model.config_overrides.{weight}")
    check(model, tmp_path, f"algo=sft model.config_overrides.{weight} model.config_overrides.output_router_logits=true")


def test_an_adapter_is_continued_only_with_settings_that_it_has(ranks, llama, tmp_path):
    own = "algo=sft", "peft=lora", "peft.r=4", "peft.target_modules=[q_proj]", "peft.modules_to_save=[lm_head]"
    first = Run(llama, tmp_path / "first", own)
    first.train(ranks(1), "train.steps=1")
    check(first.folder / "final", tmp_path, " ".join(own))
    for other in ("peft.r=8", "peft.target_modules=[v_proj]"):
        with pytest.raises(UserError, match=f"{other.partition('=')[0]} is set, but the adapter"):
            check(first.folder / "final", tmp_path, " ".join([*own, other]))


def test_a_sweep_may_have_a_key_that_any_of_its_jobs_reads(llama, tmp_path):
    def jobs(*algos):
        given = "reward.functions=[length]", "generation.max_new_tokens=5", f"reference.path='{llama}'", "run.sweep=s"
        return [Run(llama, tmp_path / str(n), (*algo, *given)).config() for n, algo in enumerate(algos)]

    refuse_unread(jobs(["algo=simpo"], GRPO))
    checked_job(jobs(["algo=simpo"])[0], 1, quiet=True)
    with pytest.raises(UserError, match=r"reward\.functions is set") as refusal:
        refuse_unread(jobs(["algo=simpo"], ["algo=dpo"]))
    assert "reference.path" not in str(refusal.value)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("file", sorted(Path(HERE).parents[1].glob("checkpoint/format-*/**/config.yaml")))
def test_the_config_that_a_release_stored_serves_a_new_run(file, tmp_path):
    config = compose([str(file), f"run.dir='{tmp_path}'"])
    assert config.run_dir == tmp_path
    refuse_unread([config])


def as_released(config, at):
    with mock.patch("framework.tasks.preflight.check_settings"):
        return on_rank(config, at)


@pytest.mark.slow
def test_a_run_that_was_stored_with_such_settings_resumes_and_branches(ranks, llama, tmp_path):
    own = "train.steps=2", "reward.functions=[length]", f"algo.loss='{HERE}:own_beta'"
    unbroken, run, branch = (Run(llama, tmp_path / name, own) for name in ("unbroken", "run", "branch"))
    ranks(1).run(as_released, unbroken.config(), {})
    ranks(1).run(as_released, run.config(), {("updating", 0): signal_last_rank})
    checked_job(branch.config(f"run.resume_from='{run.folder}'"), 1, quiet=True)
    with pytest.raises(UserError, match=r"eval\.temperature is set"):
        checked_job(run.config("eval.temperature=0"), 1, quiet=True)
    run.train(ranks(1))
    assert_identical(run, unbroken)
