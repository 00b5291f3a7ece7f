"""The manual against the product."""

import json
import re
import shlex
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
import yaml

from framework.cli.compose import compose
from tests.commands import Command
from tests.online.harnesses import call, scripted, tool_model
from tests.pages import blocks, write_examples
from tests.runs import Run, on_rank

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
CONFIGURATION = (ROOT / "docs/configuration.md").read_text()


def options(group):
    return {file.stem for file in ROOT.glob(f"conf/{group}/[!_]*.yaml")}


@cache
def schema():
    """Each key, and its default under each option of its group."""
    defaults = defaultdict(list)
    for group in compose().to_dict():
        for option in options(group) - {"custom"}:
            needed = ["data.path=a", *["env.function=a"] * (option == "agent")]
            for key, value in compose([*needed, f"{group}={option}"]).to_dict()[group].items():
                defaults[f"{group}.{key}"].append(None if value == "a" else value)
    return {key: values for key, values in defaults.items() if not key.endswith(".name") and key != "zero.stage"}


def test_the_page_lists_each_groups_options_with_the_default_first():
    listed = dict(re.findall(r"^\| `([a-z]+)` \| (.*) \|$", CONFIGURATION, re.MULTILINE))
    plain = compose()
    assert listed.keys() == {group for group in plain.to_dict() if options(group) != {"default"}}
    for group, cell in listed.items():
        names = re.findall(r"`(\w+)`", cell)
        assert set(names) == options(group)
        assert compose([f"{group}={names[0]}"]) == plain


@pytest.mark.slow
def test_the_page_lists_every_key_of_the_schema_with_its_default():
    listed = re.findall(r"^\| `(\w+\.\w+)` \| `(.*?)`( \*)? \|", CONFIGURATION, re.MULTILINE)
    assert sorted(key for key, *_ in listed) == sorted(schema())
    for key, default, varies in listed:
        values, said = schema()[key], json.loads(default) if default[0].isdigit() else yaml.safe_load(default)
        assert values.count(said) == max(map(values.count, values)), key
        assert bool(varies) == (values.count(said) < len(values)), key


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_key_that_a_page_names_exists_and_every_link_leads_somewhere(page):
    groups, text = "|".join(compose().to_dict()), page.read_text()
    named = set(re.findall(rf"`((?:{groups})\.\w+)[`=.]", text))
    files = {key for key in named if key.endswith((".py", ".jsonl", ".json"))}
    plain, pairs = compose(), (key.split(".") for key in named)
    derived = {f"{g}.{name}" for g, name in pairs if isinstance(getattr(type(getattr(plain, g)), name, 0), property)}
    assert {key for key in named - files - derived if not key.endswith(".name")} <= schema().keys()
    links = re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", text)
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings}


def commands(page):
    for block in blocks(page, "bash"):
        for line in block.replace("\\\n", " ").splitlines():
            if found := re.search(r"python -m framework (.*)", line):
                yield shlex.split(found[1], comments=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))], ids=lambda page: page.name)
def test_every_command_of_a_page_composes(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "yaml"):
        Path("mine.yaml").write_text(block)
    write_examples(page, tmp_path)
    for arguments in commands(page):
        if "-m" in arguments:  # its first job
            arguments = [re.sub(r"^([^\[{']*?),.*", r"\1", text) for text in arguments if text != "-m"]
        config = compose([text for text in arguments if text not in ("--cfg", "job")])
        assert config != compose(), arguments


def test_getting_started_runs_as_it_is_written(tmp_path, llama):
    page = ROOT / "docs/getting-started.md"
    (tmp_path / "pairs.jsonl").write_text(blocks(page, "json")[0].lower())
    (tmp_path / "mine.yaml").write_text(blocks(page, "yaml")[0].replace(compose().model.path, str(llama)))
    own = [arguments for arguments in commands(page) if "mine.yaml" in arguments]
    assert len(own) == 3
    for arguments in own:
        Command(tmp_path, *arguments, "launcher.nproc=1").succeeds()
    assert (tmp_path / "runs/mine/final/model.safetensors").exists()


@pytest.mark.parametrize("example", ["quiz.py", "revise.py", "harness.py"])
def test_an_agent_of_the_manual_runs_as_it_is_written_and_rewards_the_right_answer(example, ranks, tmp_path):
    page, model = ROOT / "docs/agents.md", tool_model(tmp_path)
    (tmp_path / "rows.jsonl").write_text(blocks(page, "json")[0])
    (tmp_path / example).write_text(next(block for block in blocks(page, "python") if example in block))
    (arguments,) = (arguments for arguments in commands(page) if example in str(arguments))
    arguments = [re.sub(r"\w+\.(py|jsonl)", rf"{tmp_path}/\g<0>", text) for text in arguments]
    with_tools = [[call("count", word="strawberry", letter="r")], [call("submit", number=3)]]
    generation = scripted(tmp_path, model, with_tools if "env=tools" in arguments else [["3<|im_end|>"]])
    own = f"model.path={model}", f"run.dir={tmp_path / 'run'}", "algo.num_generations=2", "train.batch_size=2"
    ranks(1).run(on_rank, compose([*arguments, *own, *generation]), {})
    lines = Run(model, tmp_path / "run").lines("rollouts.jsonl")
    assert {(line["row"], line["ending"], line["reward"]) for line in lines} == {(0, "done", 1), (1, "done", 0)}
    assert all("3" in (message["content"] for message in line["messages"]) for line in lines)
