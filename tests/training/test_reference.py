import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from framework.config.model import ModelConfig
from framework.data.example import Continuation, Example
from framework.errors import UserError
from framework.model.source import ModelSource
from framework.testing import tiny_model, train
from framework.training.reference import LogpCache, sequence_keys
from tests.parity import check, rows_for


@pytest.fixture
def cache(cache):
    return cache / "reference"


def test_only_the_rows_that_a_run_uses_are_scored_and_other_layouts_reuse_them(ranks, llama, tmp_path, cache):
    rows = rows_for("dpo")
    train(ranks(1), llama, rows, tmp_path / "short", "train.steps=1")
    (folder,) = cache.iterdir()
    assert len(LogpCache(folder)._keys) == 2 * 4
    check(ranks(2), llama, tmp_path / "longer", "dpo", "sp=zigzag zero=stage3")
    files = sorted(folder.glob("*.safetensors"))
    assert (len(files), len(LogpCache(folder)._keys)) == (2, 2 * 6)
    check(ranks(2), llama, tmp_path / "again", "dpo")
    assert sorted(folder.glob("*.safetensors")) == files

    files[0].write_bytes(files[0].read_bytes()[:40])
    check(ranks(1), llama, tmp_path / "after-damage", "dpo")


def test_the_cache_follows_the_weights_and_the_dtype_not_the_path(ranks, llama, tmp_path, cache):
    model = shutil.copytree(llama, tmp_path / "model")

    def folders_after(name, path, *overrides):
        first = train(ranks(1), path, rows_for("dpo"), tmp_path / name, "train.steps=1", *overrides).metrics[0]
        assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
        return len(list(cache.iterdir()))

    assert folders_after("a", llama) == folders_after("copy", model) == 1
    assert folders_after("half", model, "model.dtype=bfloat16") == 2
    assert folders_after("retrained", tiny_model(model, seed=1, tie_word_embeddings=True)) == 3


def test_a_sequences_key_covers_its_tokens_its_mask_and_where_the_prompt_ends():
    def key(prompt, ids, trained):
        return sequence_keys(Example(0, np.int32(prompt), (Continuation(np.int32(ids), np.bool_(trained)),)))[0]

    keys = [key([1, 2], [3, 4], [1, 1]), key([1, 5], [3, 4], [1, 1]), key([1, 2], [3, 5], [1, 1])]
    keys += [key([1, 2], [3, 4], [0, 1]), key([1, 2, 3], [4], [1])]
    assert len(set(keys)) == 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algo=simpo", "reference.path=other"], "uses no reference"),
        (["algo=grpo", "algo.beta=0.1", "reference=cached"], "use reference=live"),
        (["reference.path=/no/such/model"], "reference.path=/no/such/model cannot be read"),
        (["algo=kto", "train.batch_size=1"], "train.batch_size=1 is too small"),
    ],
)
def test_settings_that_cannot_work_are_refused(ranks, llama, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train(ranks(1), llama, rows_for("grpo" if "algo=grpo" in overrides else "dpo"), tmp_path, *overrides)


@pytest.mark.parametrize(
    ("damaged", "message"),
    [("tokenizer.json", "holds no tokenizer that loads"), ("generation_config.json", "cannot be read")],
)
def test_a_damaged_reference_is_named_as_the_reference(ranks, llama, tmp_path, damaged, message):
    other = shutil.copytree(llama, tmp_path / "other")
    (other / damaged).write_text("{")
    with pytest.raises(UserError, match=rf"^reference\.path.* {message}"):
        train(ranks(1), llama, rows_for("dpo"), tmp_path, f"reference.path={other}")


def test_hub_models_with_one_config_differ_even_before_their_weights_are_downloaded(llama, monkeypatch):
    source = ModelSource.describe(ModelConfig(path=str(llama)))
    monkeypatch.setattr("framework.model.source.fetch_file", lambda path, file: Path(f"commit-{path[-1]}", file))
    assert replace(source, path="org/a").fingerprint() != replace(source, path="org/b").fingerprint()
