import dataclasses
import re
from pathlib import Path

import pytest

from framework.cli.compose import compose
from framework.config import Config
from framework.config.model import SpConfig
from framework.errors import UserError

CONF = Path(__file__).parents[1] / "conf"
OPTIONS = [
    f"{file.parent.name}={file.stem}"
    for file in sorted(CONF.glob("*/*.yaml"))
    if not file.stem.startswith("_") and file.parent.name not in ("hydra", "experiment") and file.stem != "custom"
]


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_composes_and_survives_being_saved(option):
    config = compose([option, *["env.function=mine.py:agent"] * (option == "env=agent")])
    assert Config.from_dict(config.to_dict()) == config


def test_the_defaults_of_the_files_are_those_of_the_dataclasses():
    composed = compose(["data.path=rows.jsonl"])
    for section in dataclasses.fields(Config):
        ours, plain = (vars(getattr(config, section.name)) for config in (composed, Config()))
        assert {key for key in ours if ours[key] != plain[key]} <= {"options", "path"}, section.name


@pytest.mark.parametrize("data", ["data.path=rows.jsonl", "data.eval_path=rows.jsonl"])
def test_what_keeps_the_demo_short_does_not_reach_a_users_data(data):
    demo, own = compose(["algo=grpo"]), compose(["algo=grpo", data])
    assert (demo.generation.max_new_tokens, own.generation.max_new_tokens) == (12, 512)
    assert (own.optim.lr, own.train.steps, own.train.batch_size, own.reward.functions) == (1e-6, None, 8, [])
    assert own.model.gradient_checkpointing


def test_the_same_command_has_the_same_folder_and_a_sweeps_jobs_do_not():
    commands = [[], ["algo.beta=0.2"], ["sp=zigzag"], ["train.seed=1"], ["algo=simpo"], ["task=eval"]]
    folders = [compose(command).run_dir for command in commands]
    assert len(set(folders)) == len(commands)
    assert folders[0] == compose(["algo=dpo"]).run_dir == compose(["task=inspect"]).run_dir
    assert re.fullmatch(r"runs/simpo-[0-9a-f]+", str(folders[4]))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algo.bta=1"], "algo.bta is not a known key; did you mean algo.beta?"),
        (["+train.step=1"], "train.step is not a known key; did you mean train.steps?"),
        (["+trian.steps=1"], "trian is not a known key; did you mean train?"),
        (["zero=3"], "zero=3 is not an option; use one of stage0, stage1, stage2, stage3"),
        (["train.batch_size=0"], "train.batch_size=0 is not allowed"),
        (["optim.lr=nan"], "optim.lr=nan is not allowed"),
        (["model.dtype=float16"], "model.dtype='float16' is not allowed"),
        (["sp.degree=2"], "sp.degree=2 needs a variant"),
        (["zero.offload_params=true"], "needs zero=stage3"),
        (["peft=qlora", "zero=stage3"], "use stage2"),
        (["model.offload_activations=true"], "needs model.gradient_checkpointing=true"),
        (["generation=custom"], "generation.name"),
    ],
)
def test_a_mistake_names_its_key(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        compose(overrides)


def test_a_degree_that_does_not_divide_the_ranks_lists_those_that_do():
    with pytest.raises(UserError, match=r"sp\.degree=3 does not divide 8 ranks; use 1, 2, 4 or 8"):
        SpConfig(name="zigzag", degree=3).degrees(8)
    with pytest.raises(UserError, match=r"sp\.ulysses_degree=4 does not divide sp\.degree=6"):
        SpConfig(name="hybrid", ulysses_degree=4).degrees(6)
