"""A third party's plugins get the services that the built-in ones do."""

import sys
from types import SimpleNamespace

import pytest

from framework.cli.compose import compose
from framework.config import registry
from framework.errors import UserError
from framework.online.checks import check_online, configured_generator
from framework.report.rank_log import memory_advice
from framework.tasks import prepare

THEIRS = """
class Drafting:
    model_options, memory_options = ("draft",), ("slots",)

    def __init__(self, policy, longest, draft: str | None = None, slots: int = 8, extra=None, knobs=None):
        self.released = self.config = False

class Careless(Drafting):
    whole_group = True

    def __init__(self, policy, longest):
        self.max_logprob_gap = 0.1

    def relase(self): ...

def judge(completions, critic: str = "lab/critic", width: int = 4, **_): ...

judge.model_options, judge.memory_options = ("critic",), ("width",)
"""
OPTION_FILE = "{name: drafting, max_new_tokens: 8, draft: null, extra: {}, knobs: {a: 1}}"
ONLINE = "algo=grpo", "generation=drafting", "reward.functions=[theirs.plugins:judge]"


@pytest.fixture(autouse=True)
def their_package(tmp_path, monkeypatch):
    files = {
        "theirs/__init__.py": "",
        "theirs/plugins.py": THEIRS,
        "theirs/broken.py": "1 / 0",
        "theirs/conf/generation/drafting.yaml": OPTION_FILE,
        "theirs/conf/generation/broken.yaml": "name: [",
        "theirs-1.dist-info/METADATA": "Name: theirs\nVersion: 1\n",
        "theirs-1.dist-info/entry_points.txt": (
            "[framework.generation]\ndrafting = theirs.plugins:Drafting\n[framework.configs]\ntheirs = theirs.conf\n"
        ),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("theirs", "theirs.plugins"):
        sys.modules.pop(name, None)


def test_a_module_that_does_not_give_the_plugin_is_a_users_mistake():
    with pytest.raises(UserError, match=r"algo.loss=theirs.broken:loss cannot be imported \(Zero"):
        registry.load("losses", "theirs.broken:loss", "algo.loss")


def test_prepare_fetches_the_models_of_their_plugins(llama, tmp_path, capsys):
    key = "generation.draft"
    models = dict.fromkeys(["model.path", "generation.draft", "reward.params.judge.critic"], llama)
    prepare.run(compose([*ONLINE, *(f"{name}={path}" for name, path in models.items())]))
    assert "ready to train" in capsys.readouterr().err
    with pytest.raises(UserError, match=f"{key}=.* has no complete weights"):
        prepare.run(compose([*ONLINE, *(f"{name}={path}" for name, path in (models | {key: tmp_path}).items())]))


@pytest.mark.slow
def test_running_out_of_memory_suggests_the_settings_of_the_chosen_plugins():
    advice = memory_advice(compose(ONLINE))
    assert "a lower generation.slots, a lower reward.params.judge.width" in advice
    assert "max_batch_tokens" not in advice
    assert "a lower generation.max_batch_tokens" in memory_advice(compose(["algo=grpo"]))
    assert "generation" not in memory_advice(compose(["algo=dpo", "data.path=rows.jsonl"]))
    assert "train.micro_tokens" in memory_advice(compose(["algo=grpo", "generation.name=gone"]))


def test_a_hook_that_lists_no_option_is_refused(monkeypatch):
    monkeypatch.setattr("theirs.plugins.judge.memory_options", ("wdth",))
    with pytest.raises(UserError, match="memory_options lists `wdth`"):
        check_online(compose(ONLINE), uses_reference=False)


@pytest.mark.slow
def test_a_mapping_in_their_option_file_takes_any_key():
    given = "generation.extra.x.y=1", "+generation.extra.z=2", "generation.knobs.a=3", "generation.knobs={b:4}"
    options = compose([*ONLINE, *given]).generation.options
    assert (options["extra"], options["knobs"]) == ({"x": {"y": 1}, "z": 2}, {"a": 3, "b": 4})
    assert compose(["generation=vllm", "generation.engine_args.x=1"]).generation.options["engine_args"] == {"x": 1}
    with pytest.raises(UserError, match=r"generation\.extar is not a known key; did you mean generation\.extra"):
        configured_generator(compose([*ONLINE, "generation.extar.x=1"]))


def test_a_misspelt_optional_member_of_a_back_end_is_warned_of_once(capsys):
    def warnings(name, rank):
        config = compose(["algo=grpo", "generation=custom", f"generation.name=theirs.plugins:{name}"])
        configured_generator(config)(SimpleNamespace(mesh=SimpleNamespace(rank=rank)), 16)
        return [line.split("`")[1::2] for line in capsys.readouterr().err.splitlines()]

    expected = [["relase", "release"], ["whole_group", "whole_groups"], ["max_logprob_gap", "max_logp_gap"]]
    assert warnings("Careless", rank=0) == expected
    assert warnings("Careless", rank=1) == warnings("Drafting", rank=0) == []
