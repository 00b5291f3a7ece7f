"""A run knows its inputs by their content, even once it is finished, and never uses a redacted text."""

import json
import os
import shutil
import sys
import types
import zlib
from pathlib import Path

import pytest
import yaml

from framework.checkpoint.identity import Identity
from framework.cli import run as run_task
from framework.cli.compose import compose
from framework.config import registry
from framework.errors import UserError
from framework.system.redaction import redacted
from framework.tasks.train import earlier_result
from framework.testing import tiny_model
from tests.runs import Run

LOSS = """
from framework.loss import Completions, Terms

def loss(rows: Completions, scale: float = 1.0):
    return Terms(loss=-scale * rows.mean_logp)

def order(dataset, seed, epoch, reverse: bool = False):
    return sorted(range(len(dataset)), reverse=reverse)
"""
TEMPLATE = (
    "{% for m in messages %}KEY=a {{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}KEY=a assistant: {% endif %}"
)
CHAT = {"messages": [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]}


def own_run(llama, home, *overrides):
    (home / "mine.py").write_text(LOSS)
    settings = "algo=sft", f"algo.loss='{home}/mine.py:loss'", "train.steps=2"
    return Run(shutil.copytree(llama, home / "model"), home / "run", (*settings, *overrides))


def first_released(settings):
    run = {key: value for key, value in settings["run"].items() if key not in ("demo", "inherit")}
    return redacted({group: values for group, values in settings.items() if group != "env"} | {"run": run})


def as_first_released(run):
    """Takes from a run what the first release did not store, and redacts its texts as that release did."""
    (run.folder / ".identity.json").unlink()
    for file in run.folder.glob("checkpoints/*/checkpoint.json"):
        manifest = {k: v for k, v in json.loads(file.read_text()).items() if k not in ("crc32", "code", "vocabulary")}
        manifest["config"] = first_released(manifest["config"])
        file.write_text(json.dumps(manifest | {"crc32": zlib.crc32(json.dumps(manifest, sort_keys=True).encode())}))
    file = run.folder / "config.yaml"
    file.write_text(yaml.safe_dump(first_released(yaml.safe_load(file.read_text())), sort_keys=False))


def test_a_finished_runs_inputs_may_move_or_go_but_not_change(ranks, llama, tmp_path, capsys):
    run = own_run(llama, tmp_path)
    run.train(ranks(1))
    as_first_released(run)
    last, data, config = run.lines()[-1], tmp_path / "completions.jsonl", run.config()
    assert earlier_result(run.config(f"data.path='{shutil.copy(data, tmp_path / 'moved.jsonl')}'")) == last
    assert "warning" not in capsys.readouterr().err

    data.write_text("".join(data.read_text().splitlines(keepends=True)[1:]))
    with pytest.raises(UserError, match=r"another experiment:\n  data\.path: its rows or their tokens have changed"):
        earlier_result(run.config("data.eval_path=gone.jsonl"))
    data.write_text("no rows\n")
    with pytest.raises(UserError, match=r"completions\.jsonl"):
        earlier_result(config)
    data.unlink()
    assert earlier_result(config) == last
    assert "warning: the data cannot be compared" in capsys.readouterr().err

    tiny_model(tmp_path / "model", seed=1, tie_word_embeddings=True)
    with pytest.raises(UserError, match=r"model\.path: its weights have changed"):
        earlier_result(config)
    shutil.rmtree(tmp_path / "model")
    (tmp_path / "mine.py").unlink()
    assert earlier_result(config) == last


def test_a_final_folder_without_a_whole_model_is_not_finished(ranks, llama, tmp_path):
    run = Run(llama, tmp_path / "run", ("train.steps=1",))
    (run.folder / "final").mkdir(parents=True)
    for _ in range(2):
        assert earlier_result(run.config()) is None
        run.train(ranks(1))
        assert earlier_result(run.config()) == run.lines()[0]
        (run.folder / "final/model.safetensors").unlink()


@pytest.mark.slow
def test_an_edited_loss_is_refused_on_a_resume_and_on_a_repeat_until_edits_are_allowed(ranks, llama, tmp_path):
    run, refusal = own_run(llama, tmp_path), rf"{tmp_path}/mine.py: has been edited \(run.allow_edits=true"
    run.stop(ranks(1), 1)
    (tmp_path / "mine.py").write_text(LOSS + "# once")
    with pytest.raises(UserError, match=refusal):
        run.train(ranks(1))
    run.train(ranks(1), "run.allow_edits=true")
    assert "mine.py has been edited since step 1" in (run.folder / "logs/rank-0.log").read_text()
    assert earlier_result(run.config()) == run.lines()[1]
    (tmp_path / "mine.py").write_text(LOSS + "# twice")
    with pytest.raises(UserError, match=refusal):
        earlier_result(run.config())


def test_each_file_of_a_users_code_is_watched_with_those_that_it_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/inner.py").write_text("import helper")
    (tmp_path / "mine.py").write_text("import json\nfrom parts import inner")
    files = [tmp_path / name for name in ("edited_module.py", "helper.py", "tools.py")]
    rewards, tools = f"reward.functions=['{tmp_path}/mine.py:f']", f"env.tools=['{tmp_path}/tools.py:f']"
    config = compose([rewards, "algo.loss=edited_module:f", "env=tools", tools])

    def identity(text):
        for file in files:
            file.write_text(text)
        return Identity.of_config(config)

    before = identity("a = 1")
    assert sorted(identity("a = 2").changes_from(before)) == list(map(str, files))


@pytest.mark.parametrize(
    ("cell", "edited"),
    [
        ("def size(text): return len(text) % 5", True),
        ("\n\nscore = lambda completions, **_: [sign * size(c) for c in completions]; score(['a']); other = 3", False),
    ],
)
def test_what_a_notebook_defines_anew_is_an_edit_and_what_it_only_runs_again_is_not(monkeypatch, cell, edited):
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    first = "sign, seen = 1, []\ndef size(text): return seen.append(text) or len(text)\n"
    exec(first + "score = lambda completions, **_: [sign * size(c) for c in completions]", vars(notebook))
    config = compose(["reward.functions=[__main__:score]"])
    before = Identity.of_config(config)
    exec(cell, vars(notebook))
    assert list(Identity.of_config(config).changes_from(before)) == ["__main__:score"] * edited


def test_a_second_run_in_one_process_loads_a_file_as_it_is_now(tmp_path):
    for value in (1, 2):
        (tmp_path / "mine.py").write_text(f"value = {value}")
        run_task(compose(["task=cache"]))
        assert registry.load("rewards", f"{tmp_path}/mine.py:value", "key") == value


def test_a_key_that_one_side_lacks_is_compared_with_its_default(tmp_path):
    (tmp_path / "mine.py").write_text(LOSS)
    own = ["algo=sft", f"algo.loss='{tmp_path}/mine.py:loss'", f"sampler.name='{tmp_path}/mine.py:order'"]
    more = ["+sampler.reverse=false", "+algo.scale=1", "+sampler.other=null"]
    before, after = Identity.of_config(compose(own)), Identity.of_config(compose(own + more))
    assert after.changes_from(before) == {"sampler.other": "was not set, is null"}


def chat_run(llama, home, template):
    (home / "chats.jsonl").write_text(json.dumps(CHAT) + "\n")
    texts = f"data.chat_template='{template}'", "data.system_prompt='set API_KEY=a now'"
    return Run(llama, home / "run", ("algo=sft", "train.steps=2", f"data.path='{home}/chats.jsonl'", *texts))


def exported_template(run, *overrides):
    output = run.folder.parent / "exported"
    shutil.rmtree(output, ignore_errors=True)
    run_task(compose(["task=export", f"run.dir='{run.folder}'", f"task.output='{output}'", *overrides]))
    return (output / "chat_template.jinja").read_text()


@pytest.mark.slow
def test_a_text_that_looks_like_a_secret_is_rerun_and_exported_as_it_is(ranks, llama, tmp_path):
    run = chat_run(llama, tmp_path, TEMPLATE)
    run.stop(ranks(1), 1)
    assert compose([str(run.folder / "config.yaml")]) == run.config()
    assert exported_template(run) == TEMPLATE

    as_first_released(run)
    with pytest.raises(UserError, match=r"a part of data\.system_prompt, data\.chat_template was redacted"):
        compose([str(run.folder / "config.yaml")])
    assert compose([str(run.folder / "config.yaml"), *run.overrides[-2:]]) == run.config()
    for given in ([], [str(run.folder / "config.yaml")], ["data.chat_template='{{ messages }}'"]):
        with pytest.raises(UserError, match=r"holds data\.chat_template only with a part redacted"):
            exported_template(run, *given)
    assert exported_template(run, run.overrides[-2]) == TEMPLATE
    run.train(ranks(1))
    assert "resuming after step 1" in (run.folder / "logs/rank-0.log").read_text()


def test_an_export_has_the_template_that_was_trained_with_whatever_became_of_its_file(ranks, llama, tmp_path):
    file, kept = tmp_path / "template.jinja", tmp_path / "kept.jinja"
    for path in (file, kept):
        path.write_text(TEMPLATE)
    run = chat_run(llama, tmp_path, file)
    run.train(ranks(1), "data.special_tokens=['<new>']")
    file.unlink()
    assert exported_template(run) == TEMPLATE
    for name in ("tokenizer.json", "generation_config.json"):
        assert Path(tmp_path, "exported", name).read_text() == Path(run.folder, "final", name).read_text()

    as_first_released(run)
    file.write_text(TEMPLATE.replace(": ", " says "))
    os.utime(file, (2**32, 2**32))
    with pytest.raises(UserError, match=r"template\.jinja has been written since"):
        exported_template(run)
    assert exported_template(run, f"data.chat_template='{kept}'") == TEMPLATE
