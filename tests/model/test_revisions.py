"""A hub model at a revision, from a cache in which `main` and `old` differ in every file."""

import json
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from framework.checkpoint.identity import weights_digest
from framework.errors import UserError
from framework.tasks import export
from framework.testing import tiny_model
from framework.training.job import load_job
from tests.runs import Run, assert_identical, on_rank

OLD_STOP = 7


@pytest.fixture(scope="module")
def hub(llama, tmp_path_factory):
    """The cache, and the folder of the revision `old`."""
    cache = tmp_path_factory.mktemp("hub")
    old = tiny_model(tmp_path_factory.mktemp("old"), seed=1, intermediate_size=40)
    GenerationConfig(eos_token_id=OLD_STOP).save_pretrained(old)
    AutoTokenizer.from_pretrained(old, model_max_length=777).save_pretrained(old)
    home = cache / "models--lab--tiny"
    (home / "refs").mkdir(parents=True)
    for revision, commit, folder in (("main", "1" * 40, llama), ("old", "2" * 40, old)):
        (home / "refs" / revision).write_text(commit)
        shutil.copytree(folder, home / "snapshots" / commit)
    return cache, old


@contextmanager
def offline(cache):
    with mock.patch.multiple(constants, HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE=True):
        yield


def train_offline(cache, config):
    with offline(cache):
        return on_rank(config, {})


def test_a_run_on_a_revision_is_the_run_on_a_folder_with_its_files(ranks, hub, tmp_path):
    cache, own = hub[0], ("train.steps=2", "peft=lora", "reference=cached")
    snapshot = cache / f"models--lab--tiny/snapshots/{'2' * 40}"
    pinned, local = (
        Run("lab/tiny", tmp_path / "pinned", (*own, "model.revision=old")),
        Run(snapshot, tmp_path / "local", own),
    )
    ranks(1).run(train_offline, cache, pinned.config())
    ranks(1).run(train_offline, cache, local.config())
    assert_identical(pinned, local)
    adapter = json.loads((local.folder / "final/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("lab/tiny", snapshot.name)
    with offline(cache):
        export.run(pinned.config("task=export"))
    for folder in (pinned.folder / "final", pinned.folder / "exports/step-000002"):
        adapter = json.loads((folder / "adapter_config.json").read_text())
        assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("lab/tiny", "old")
        assert OLD_STOP in GenerationConfig.from_pretrained(folder).eos_token_id
        assert AutoTokenizer.from_pretrained(folder).model_max_length == 777


@pytest.mark.slow
def test_an_adapter_is_put_on_the_revision_that_it_names(ranks, hub, tmp_path):
    cache, old = hub
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(old), LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path / "on_folder")
    file = shutil.copytree(tmp_path / "on_folder", tmp_path / "on_hub") / "adapter_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "lab/tiny", "revision": "old"})
    )
    runs = [Run(tmp_path / name, tmp_path / f"run_{name}", ("train.steps=1",)) for name in ("on_hub", "on_folder")]
    for run in runs:
        ranks(1).run(train_offline, cache, run.config())
    assert_identical(*runs)
    assert OLD_STOP in GenerationConfig.from_pretrained(runs[0].folder / "final").eos_token_id


def test_revisions_differ_for_caches_and_resuming_and_each_model_has_its_own(hub, tmp_path):
    run = Run("lab/tiny", tmp_path / "run", ("reference.path=lab/tiny@old",))
    with offline(hub[0]):
        job = load_job(run.config(), quiet=True)
        main, old = job.source, job.reference_source()
        assert old.config.intermediate_size == 40 != main.config.intermediate_size
        assert main.fingerprint() != old.fingerprint()
        assert weights_digest(main) != weights_digest(old)


def test_a_revision_of_a_folder_is_refused(hub, llama, tmp_path):
    with offline(hub[0]), pytest.raises(UserError, match="is a folder"):
        load_job(Run(llama, tmp_path / "run").config("model.revision=gone"), quiet=True)
