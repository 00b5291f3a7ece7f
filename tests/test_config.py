import dataclasses
import itertools
import re
from pathlib import Path

import pytest

from framework.cli.compose import compose
from framework.config import Config
from framework.config.model import SpConfig
from framework.errors import UserError

CONF = Path(__file__).parents[1] / "conf"


@pytest.mark.slow
def test_every_option_composes_beside_others_and_survives_being_saved():
    groups = [folder for folder in sorted(CONF.glob("[a-z]*/")) if folder.name not in ("hydra", "experiment")]
    options = [
        [f"{at.name}={file.stem}" for file in sorted(at.glob("[a-z]*.yaml")) if file.stem != "custom"] for at in groups
    ]
    for chosen in itertools.zip_longest(*options):
        config = compose([*filter(None, chosen), *["env.function=mine.py:agent"] * ("env=agent" in chosen)])
        assert Config.from_dict(config.to_dict()) == config


def test_the_defaults_of_the_files_are_those_of_the_dataclasses():
    composed = compose(["data.path=rows.jsonl"])
    for section in dataclasses.fields(Config):
        ours, plain = (vars(getattr(config, section.name)) for config in (composed, Config()))
        assert {key for key in ours if ours[key] != plain[key]} <= {"options", "path"}, section.name


def test_what_keeps_the_demo_short_does_not_reach_a_users_data():
    data = "data.eval_path=rows.jsonl"
    demo, own = compose(["algo=grpo"]), compose(["algo=grpo", data])
    assert (demo.generation.max_new_tokens, own.generation.max_new_tokens) == (12, 512)
    assert (own.optim.lr, own.train.steps, own.train.batch_size, own.reward.functions) == (1e-6, None, 8, [])
    assert own.model.gradient_checkpointing


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["reward.parms.math.column=a"], "reward.parms is not a known key; did you mean reward.params?"),
        (["+trian.steps=1"], "trian is not a known key; did you mean train?"),
        (["zero=3"], "zero=3 is not an option; use one of stage0, stage1, stage2, stage3"),
        (["sp.degree=2"], "sp.degree=2 needs a variant"),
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
