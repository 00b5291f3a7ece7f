"""Rows that an agent plays: they need no prompt, and its plugin may supply them."""

from dataclasses import replace

import pytest

from framework.cli.compose import compose
from framework.config.data import DataConfig, SourceConfig
from framework.config.training import EnvConfig
from framework.data.dataset import DataNeeds, prepare_data
from framework.data.tokenize.vocabulary import load_vocabulary
from framework.errors import UserError
from tests.data.vocabularies import write_rows

GAME = f"{__name__}:Game"


class Game:
    def __init__(self, size: int = 4, held_out: int = 2):
        self.seeds = {"train": range(size), "test": range(100, 100 + held_out)}

    def rows(self, split):
        return ({"seed": seed, "image": "python:3.12.png"} for seed in self.seeds[split])

    async def __call__(self, row, llm): ...


async def plain(row, llm): ...


def game(**options):
    return EnvConfig(name="agent", function=GAME, options=options)


def prepared(model, envs, **settings):
    data = DataConfig(**settings)
    own = {whose: DataNeeds("prompts", 512, env=env) for whose, env in envs.items()}
    needs = replace(own.pop(None, DataNeeds("prompts", 512)), own=own)
    return prepare_data(data, load_vocabulary(str(model.path), data), needs, True)


def seeds(dataset):
    return [example.columns["seed"] for example in dataset]


def test_an_agents_rows_take_the_place_of_the_demos_rows_and_settings():
    words = ["algo=grpo", "env=agent", f"env.function={GAME}"]
    own, named, demo = (compose([*words, *more]) for more in ([], ["data.path=env"], ["run.demo=true"]))
    assert own == named
    assert (own.reward.functions, own.generation.max_new_tokens) == ([], 512)
    assert (demo.data.path, demo.reward.functions) == (None, ["demo"])


def test_each_source_goes_by_its_own_agent(model, tmp_path):
    file = str(write_rows(tmp_path / "rows.jsonl", [{"seed": 7}]))
    envs = {0: EnvConfig(name="agent", function=f"{__name__}:plain"), 1: game(size=2), "hard": game(held_out=1)}
    splits = prepared(model, envs, path=[file, SourceConfig(path="env")], eval_path={"hard": "env"})
    assert (seeds(splits.train), seeds(splits.eval["hard"])) == ([7, 0, 1], [100])
    with pytest.raises(UserError, match="no 'prompt' column"):
        prepared(model, {1: game()}, path=[file, "env"])
    with pytest.raises(UserError, match="plain has no rows of its own"):
        prepared(model, envs, path=["env"])


def test_among_several_sources_each_agents_held_out_rows_keep_their_sources_place(model, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q"}])
    envs = {1: game(held_out=0), 2: game(held_out=1), 3: game(held_out=2)}
    (held_out,) = prepared(model, envs, path=[file, "env", "env", "env"]).eval.values()
    assert [(example.source, example.columns["seed"]) for example in held_out] == [(2, 100), (3, 100), (3, 101)]
    assert [example.source for example in prepared(model, envs, path=[file, "env", "env"]).eval[""]] == [2]
