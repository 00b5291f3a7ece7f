import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from framework.cli import run as run_task
from framework.cli.compose import compose
from framework.errors import UserError
from framework.testing import tiny_model
from tests.runs import Run


def export(*overrides):
    run_task(compose(["task=export", *overrides]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    ["zero=stage3 data.special_tokens=['<new>']", "zero=stage2 model.dtype=bfloat16", "zero=stage1 peft=lora"],
)
def test_a_checkpoint_of_two_ranks_becomes_the_model_that_the_run_itself_exported(ranks, llama, tmp_path, overrides):
    run = Run(llama, tmp_path / "run", ("train.steps=3", "checkpoint.every=2", *overrides.split()))
    run.train(ranks(2), "checkpoint.export_every=2")
    (tmp_path / "pairs.jsonl").unlink()

    export(f"run.dir='{run.folder}'")
    export(f"task.checkpoint='{run.folder}/checkpoints/step-000002'", f"task.output='{run.folder}/earlier'")
    torch.testing.assert_close(run.weights("exports/step-000003"), run.weights(), rtol=0, atol=0)
    torch.testing.assert_close(run.weights("earlier"), run.weights("exports/step-000002"), rtol=0, atol=0)
    names = [sorted(path.name for path in (run.folder / name).iterdir()) for name in ("earlier", "final")]
    assert sorted([*names[0], "README.md"]) == names[1]  # only the final model has a card
    with pytest.raises(UserError, match="exists already"):
        export(f"run.dir='{run.folder}'")


def test_an_adapter_is_merged_on_request_and_only_into_its_own_base(ranks, llama, tmp_path):
    from peft import PeftModel

    run = Run(shutil.copytree(llama, tmp_path / "base"), tmp_path / "run", ("train.steps=2", "peft=lora"))
    run.train(ranks(1))
    merging = f"run.dir='{run.folder}'", "peft=lora", "peft.merge=true"
    tiny_model(tmp_path / "base", seed=1, tie_word_embeddings=True)
    with pytest.raises(UserError, match="is not the model that this adapter was trained on"):
        export(*merging)
    export(*merging, f"model.path='{llama}'")
    merged = AutoModelForCausalLM.from_pretrained(run.folder / "exports/step-000002")
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), run.folder / "final")
    torch.testing.assert_close(merged.state_dict(), expected.merge_and_unload().state_dict())


def test_a_folder_without_checkpoints_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no checkpoint"):
        export(f"run.dir='{tmp_path}'")
