"""No secret of the config is written, and what is made to be shared holds none of a plugin's texts."""

import re
from pathlib import Path

import pytest

from framework.checkpoint.identity import Identity
from framework.cli.compose import compose
from framework.errors import UserError
from framework.report.model_card import shared_override, shared_settings
from framework.system.redaction import masked, stored_settings
from tests.commands import Command
from tests.runs import GRPO, Run

JUDGE = """
def keyed(completions, key, openai_key, api_keys, judge_token, headers, cmd, url, api_key, odd, strict, **_):
    assert key == "SECRET1key0123456789"
    if strict:
        raise ValueError(f"{openai_key} and {odd} are refused")
    return [float(len(str(c)) % 7) for c in completions]
"""
OPTIONS = (
    *("api_key=SECRET0apikey0123456789", "key=SECRET1key0123456789", "openai_key=SECRET2openaikey0123456789"),
    *("api_keys=[SECRET3list0123456789]", "judge_token=SECRET4judgetoken0123456789"),
    *("headers={Ocp-Apim-Subscription-Key:SECRET5header0123456789}", "cmd='judge --api-key SECRET6flag0123456789'"),
    *("url='https://me:SECRET7url0123456789@judge.invalid/v1'", "odd=UNGUESSED0123456789"),
)


def holding(folder, text):
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix not in (".py", ".pyc"))
    return {file for file in files if file.parent != folder and text in file.read_bytes()}


@pytest.mark.slow
def test_a_sweep_writes_no_secret_and_shares_no_text_of_a_plugin(llama, tmp_path):
    launcher = "submitit_local"
    (tmp_path / "judge.py").write_text(JUDGE)
    own = "train.steps=1", "reward.functions=[judge.py:keyed]", "logger=tensorboard", f"hydra/launcher={launcher}"
    options = (f"reward.params.keyed.{text}" for text in (*OPTIONS, "strict=false"))
    run = Run(llama, tmp_path / "run", (*GRPO, *own, *options))
    Command(tmp_path, "-m", *run.arguments()).succeeds()
    assert holding(tmp_path, b"SECRET") == set()
    assert {file.name for file in holding(tmp_path, b"UNGUESSED")} == {
        "config.yaml",
        ".identity.json",
        "checkpoint.json",
    }
    assert "odd:" in (run.folder / "final/README.md").read_text()
    assert "odd:" in (run.folder / "report.html").read_text()


def test_a_plugins_error_that_quotes_its_options_does_not_give_them_away(ranks, llama, tmp_path):
    (tmp_path / "judge.py").write_text(JUDGE.replace("ValueError", "UserError") + "from framework import UserError")
    options = (f"reward.params.keyed.{text}" for text in (*OPTIONS, "strict=true"))
    run = Run(llama, tmp_path / "run", (*GRPO, f"reward.functions=['{tmp_path}/judge.py:keyed']", *options))
    with pytest.raises(UserError, match="are refused"):
        run.train(ranks(1))
    assert holding(tmp_path, b"SECRET") == set()
    assert re.search("are refused", page := (run.folder / "report.html").read_text())
    assert "UNGUESSED" not in page


@pytest.mark.slow
def test_a_sweep_over_a_plugins_text_labels_its_jobs_by_the_options_name(tmp_path):
    swept = "reward.params.judge.odd=UNGUESSED0,UNGUESSED1", "reward.params.judge.scale=0.5,2", "train.batch_size=0"
    assert Command(tmp_path, "-m", *swept).wait() == 2
    assert holding(tmp_path, b"UNGUESSED") == set()
    assert "judge.scale=0.5" in next(Path(tmp_path).glob("multirun/*/report.html")).read_text()


@pytest.mark.parametrize(
    ("option", "old", "new", "noticed"),
    [
        ("answer_key", "gold", "silver", True),
        ("cmd", "judge --sort-key a", "judge --sort-key b", True),
        ("api_key", "hunter2", "hunter3", False),
    ],
)
def test_an_option_that_is_not_stored_is_still_compared_unless_it_is_plainly_a_key(option, old, new, noticed):
    def config(value, *more):
        return compose([f"reward.params.judge.{option}='{value}'", *more])

    stored, in_plain = Identity.of_config(config(old)), Identity(config(old).to_dict())
    assert old not in str(stored.config["reward"])
    for before in (stored, in_plain):
        assert bool(Identity.of_config(config(new)).changes_from(before)) == noticed
    assert not Identity.of_config(config(new, "run.allow_edits=true")).changes_from(stored)


def test_the_options_of_a_source_a_set_and_a_further_loss_are_kept_back_as_the_runs_own():
    options = "{odd:UNGUESSED,headers:{X-Lab:SECRET}}"
    words = [
        f"data.path=[{{path:a,env:{{name:tools,servers:[{options}]}}}}]",
        f"eval.sets.keys={{reward_params:{{judge:{options}}}}}",
        f"algo.also.keys={{path:demos.jsonl,params:{options}}}",
    ]
    settings = compose([*words, "generation.constraint={json_schema:{properties:{key:{type:string}}}}"]).to_dict()
    stored = str(stored_settings(settings))
    assert ("SECRET" in stored, stored.count("UNGUESSED")) == (False, 3)
    assert all(text in stored for text in ("demos.jsonl", "{'type': 'string'}"))
    assert not re.search(
        "SECRET|UNGUESSED", str([shared_settings(settings), *(shared_override(w, settings) for w in words)])
    )


def test_masking_takes_out_the_environments_secrets_also_from_a_url_and_nothing_else(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "0123/456789+ab")
    said = [{"content": "KEY=a 0123/456789+ab ?q=0123%2F456789%2Bab"}]
    assert masked(said) == [{"content": "KEY=a <redacted> ?q=<redacted>"}]
