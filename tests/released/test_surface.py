"""Today's product against the record of each release."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from framework.checkpoint.migrate import _FORMER_DEFAULTS
from framework.config import registry
from framework.data.cache import preparation, store
from tests.released.surface import RECORDS, ROOT, describe, digest_of, folder_of, keys_of, resolve, written_by


def recorded(section):
    return [pytest.param(*entry, id=entry[0][:60]) for record in RECORDS.values() for entry in record[section].items()]


def assert_still_callable(now, then):
    """Each released parameter keeps its name, place and default, and a new one is optional."""
    positional = [parameter for parameter in then if parameter[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert [parameter for parameter in then if parameter not in now] == []
    assert [p for p in now if p not in then and p[2] is None and not p[1].startswith("VAR")] == []


@pytest.mark.parametrize(("command", "folder"), recorded("folders"))
def test_a_released_command_finds_the_same_default_folder(command, folder):
    assert folder_of(command) == folder


@pytest.mark.parametrize(("command", "keys"), recorded("keys"))
def test_a_released_key_keeps_its_name_and_its_default_unless_that_is_migrated_and_announced(command, keys):
    now = keys_of(command)
    changed = {key for key, then in keys.items() if now[key] != then}
    assert {key: keys[key] for key in changed}.items() <= _FORMER_DEFAULTS.items()
    assert all(f"`{key}" in (ROOT / "CHANGELOG.md").read_text() for key in changed)


@pytest.mark.parametrize(("name", "then"), recorded("names"))
def test_a_public_name_takes_what_it_took(name, then):
    now = describe(resolve(name))
    assert now.get("value") == then.get("value")
    if then.get("parameters") is not None:
        assert_still_callable(now["parameters"], then["parameters"])
    if then.get("protocol"):  # users implement these, and would lack any new member or parameter
        assert now["members"] == then["members"]
    for member, parameters in then.get("members", {}).items():
        assert member in now["members"]
        if parameters is not None:
            assert_still_callable(now["members"][member], parameters)


@pytest.mark.parametrize(("name", "then"), recorded("plugins"))
def test_a_built_in_plugin_keeps_its_name_and_options(name, then):
    group, _, entry = name.partition(":")
    assert_still_callable(describe(registry.load(group.removeprefix("framework."), entry, group))["parameters"], then)


@pytest.mark.parametrize(("algo", "then"), recorded("runs"))
def test_a_run_still_writes_each_released_file_and_metric(ranks, llama, tmp_path, algo, then):
    now = written_by(algo, ranks(1), llama, tmp_path)
    assert {where: sorted(set(names) - set(now[where])) for where, names in then.items()} == {key: [] for key in then}


@pytest.mark.parametrize(("algo", "digest"), recorded("digests"))
def test_the_same_rows_have_the_digest_that_a_released_checkpoint_holds(llama, tmp_path, algo, digest):
    assert digest_of(algo, llama, tmp_path) == digest


def test_the_digest_does_not_follow_the_layout_of_the_cache(llama, tmp_path, monkeypatch, cache):
    def padded(examples):
        data, index = store.pack(examples)
        index["trained"] = 0
        return data + b"spare", index

    monkeypatch.setattr(preparation, "pack", padded)
    monkeypatch.setattr(preparation, "CHUNK_ROWS", 170)
    assert digest_of("dpo", llama, tmp_path) == RECORDS["db095f4"]["digests"]["dpo"]


# (file, the text after which to insert, what to insert): each way in which a later release can add a key.
NEW_KEYS = (
    ("conf/generation/local.yaml", "name: local\n", "spare: 3\n"),
    ("conf/algo/dpo.yaml", "name: dpo\n", "  loss_kind: [sigmoid]\n"),
    ("conf/algo/ipo.yaml", "name: ipo\n", "  label_smoothing: 0.0\n"),  # other algorithms were released with it
    ("conf/algo/_online.yaml", "\nalgo:\n", "  patience: ${demo:1,2}\n"),
    ("conf/sampler/shuffled.yaml", "name: shuffled\n", "spread: 1.0e-3\n"),
    ("config/parallel.py", "    offload_params: bool = False\n", "    spare: int = 0\n"),
    ("conf/zero/_keys.yaml", "\n", "spare: 0\n"),
    ("conf/zero/stage3.yaml", "stage: 3\n", "spare: 5\n"),  # one option's default is not the field's
    ("config/data.py", "    path: str\n", "    spare: int = 1\n"),  # inside a list of sources
)
NAMING = """
import json, shlex, sys
from framework.cli.compose import compose
print(json.dumps({command: str(compose(shlex.split(command)).run_dir) for command in json.load(sys.stdin)}))
"""


def test_a_new_key_renames_no_folder_until_it_is_changed(tmp_path):
    package = shutil.copytree(ROOT / "framework", tmp_path / "framework", ignore=shutil.ignore_patterns("conf"))
    shutil.copytree(ROOT / "conf", package / "conf")
    for name, after, new in NEW_KEYS:
        text = (package / name).read_text()
        assert after in text, name
        (package / name).write_text(text.replace(after, after + new, 1))

    folders = {command: folder for record in RECORDS.values() for command, folder in record["folders"].items()}
    released = {command: folder for command, folder in folders.items() if not command.endswith(" data.path=rows.jsonl")}
    same = "generation.spare=3", "algo.loss_kind=[sigmoid]"
    changed = "generation.spare=4", "algo.loss_kind=[hinge]", "zero.spare=5", "sampler.spread=0.1"
    done = subprocess.run(
        [sys.executable, "-c", NAMING],
        input=json.dumps([*released, *same, *changed]),
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    now = json.loads(done.stdout)
    assert {command: now[command] for command in released} == released
    assert {now[command] for command in same} == {released[""]}
    assert len({released[""], *(now[command] for command in changed)}) == 1 + len(changed)
