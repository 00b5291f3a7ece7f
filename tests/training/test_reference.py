import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from framework.config.model import ModelConfig
from framework.model.source import ModelSource
from framework.testing import tiny_model, train
from tests.parity import check, rows_for


@pytest.fixture
def cache(cache):
    return cache / "reference"


def sequences_in(folder):
    return sorted(len(load_file(file)["keys"]) for file in folder.glob("*.safetensors"))


@pytest.mark.slow
def test_only_the_rows_that_a_run_uses_are_scored_and_other_layouts_reuse_them(ranks, llama, tmp_path, cache):
    rows = rows_for("dpo")
    train(ranks(1), llama, rows, tmp_path / "short", "train.steps=1")
    (folder,) = cache.iterdir()
    assert sequences_in(folder) == [2 * 4]
    check(ranks(2), llama, tmp_path / "longer", "dpo", "sp=zigzag zero=stage3")
    files = sorted(folder.glob("*.safetensors"))
    assert sequences_in(folder) == [2 * 2, 2 * 4]
    check(ranks(2), llama, tmp_path / "again", "dpo")
    assert sorted(folder.glob("*.safetensors")) == files

    files[0].write_bytes(files[0].read_bytes()[:40])
    check(ranks(1), llama, tmp_path / "after-damage", "dpo")


@pytest.mark.slow
def test_the_cache_follows_the_weights_and_the_dtype_not_the_path(ranks, llama, tmp_path, cache):
    model = shutil.copytree(llama, tmp_path / "model")

    def folders_after(name, path, *overrides):
        first = train(ranks(1), path, rows_for("dpo"), tmp_path / name, "train.steps=1", *overrides).metrics[0]
        assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
        return len(list(cache.iterdir()))

    assert folders_after("a", llama) == folders_after("copy", model) == 1
    assert folders_after("half", model, "model.dtype=bfloat16") == 2
    assert folders_after("retrained", tiny_model(model, seed=1, tie_word_embeddings=True)) == 3


def test_hub_models_with_one_config_differ_even_before_their_weights_are_downloaded(llama, monkeypatch):
    source = ModelSource.describe(ModelConfig(path=str(llama)))
    monkeypatch.setattr("framework.model.source.fetch_file", lambda path, file: Path(f"commit-{path[-1]}", file))
    assert replace(source, path="org/a").fingerprint() != replace(source, path="org/b").fingerprint()
