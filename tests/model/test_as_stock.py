"""The model that trains is the one that stock transformers loads, less what its family freezes."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from framework.cli.compose import compose
from framework.config.model import ModelConfig
from framework.errors import UserError
from framework.model import selfcheck
from framework.model.selfcheck import build_twin
from framework.model.source import ModelSource
from framework.tasks import export as export_task
from framework.testing import tiny_model, tiny_rows, train
from framework.training.checks import check_model
from framework.training.models import load_policy
from tests import reference
from tests.model import families
from tests.model.policies import plain_policy
from tests.model.test_routes import CPU, job_for
from tests.parity import check
from tests.runs import Run, assert_identical

CHECKPOINTED = "model.gradient_checkpointing=true"


def test_noise_is_off_and_all_else_is_as_the_config_says(ranks, tmp_path):
    check(
        ranks(1),
        tiny_model(
            tmp_path / "model",
            "phimoe",
            **{"num_local_experts": 4, "router_jitter_noise": 0.3, "input_jitter_noise": 0.3},
        ),
        tmp_path,
        "sft",
        CHECKPOINTED,
    )


@pytest.mark.parametrize("setting", ["model.disable_dropout=false", "peft.dropout=0.5"])
def test_dropout_is_on_where_it_is_asked_for(tmp_path, setting):
    job = job_for(tiny_model(tmp_path / "model", "phi3", resid_pdrop=0.5), tmp_path, "peft=lora", setting)
    module, ids = load_policy(job, CPU).module.train(), torch.arange(4, 20)
    for parameter in module.trained_parameters().values():
        parameter.data.normal_(std=0.1)
    with selfcheck.as_stock(module.model):
        first, second = (module(ids[None], None, None, torch.arange(16)) for _ in range(2))
    assert not torch.equal(first, second)


def test_a_family_that_cannot_run_packs_is_refused_in_any_dtype(tmp_path):
    model_type = "xglm"
    folder = tiny_model(tmp_path, model_type, initializer_range=0.02)
    with pytest.raises(UserError, match=f"`{model_type}`"):
        selfcheck.check_against_stock(plain_policy(ModelConfig(path=str(folder), dtype="bfloat16")))


@pytest.mark.slow
def test_the_twin_of_a_large_model_is_small_and_passes(tmp_path):
    AutoConfig.for_model("qwen3_next").save_pretrained(tmp_path)
    twin = build_twin(ModelSource.describe(ModelConfig(path=str(tmp_path))))
    assert sum(parameter.numel() for parameter in twin.module.parameters()) < 50e6
    assert selfcheck._compare(twin, seed=0) < 1e-4


def test_the_twin_of_a_family_that_does_not_scale_its_scores_passes(tmp_path):
    twin = build_twin(ModelSource.describe(ModelConfig(path=str(families.build("gemma4_text", tmp_path)))))
    assert selfcheck._compare(twin, seed=0) < 1e-4


FREEZING = """
from framework_plugins.models.decoder import Decoder
class Freezing(Decoder):
    def prepare(self, model):
        model.model.layers[0].requires_grad_(False)
        model.model.embed_tokens.requires_grad_(False)
"""


@pytest.mark.parametrize("layout", ["zero=stage3", "peft=qlora"])
def test_layers_that_a_family_freezes_stay_as_they_were(ranks, tmp_path, layout):
    model = tiny_model(tmp_path / "model", hidden_size=64, intermediate_size=64, head_dim=16)
    (tmp_path / "family.py").write_text(FREEZING)
    settings = f"model.family={tmp_path / 'family.py'}:Freezing", layout, CHECKPOINTED, "optim.weight_decay=0.1"
    update = train(ranks(1), model, tiny_rows("pairs"), tmp_path, *settings)
    for name, change in update.change.items():
        if "lora_A" not in name:
            assert bool(change.any()) != ("layers.0." in name or "embed_tokens" in name), name
    export_task.run(compose(["task=export", f"run.dir='{tmp_path / 'run'}'", f"task.output='{tmp_path / 'out'}'"]))
    (file,) = (tmp_path / "out").glob("*.safetensors")
    torch.testing.assert_close(load_file(file), load_file(tmp_path / "run/final" / file.name), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.usefixtures("cache")  # the new family scores the reference again, and other layouts round otherwise
def test_a_checkpoint_that_trained_layers_which_the_family_freezes_still_resumes_whole(ranks, llama, tmp_path):
    """The first release trained them. A family that begins to freeze after the stop leaves the same checkpoint."""
    family = tmp_path / "family.py"
    family.write_text("from framework_plugins.models.decoder import Decoder as Freezing\n")
    unbroken, run = (
        Run(llama, tmp_path / name, (f"model.family={family}:Freezing", "peft=lora")) for name in ("whole", "run")
    )
    unbroken.train(ranks(1))
    run.stop(ranks(1), 2)
    family.write_text(FREEZING)
    ranks(1).close()  # they have imported the old file
    run.stop(ranks(1), 4, "run.allow_edits=true")
    export_task.run(compose(["task=export", f"run.dir='{run.folder}'"]))
    run.train(ranks(1))
    assert_identical(run, unbroken)


def test_a_family_without_checkpointing_is_refused_with_it_and_trains_without(ranks, tmp_path):
    model = tiny_model(tmp_path / "model", "ctrl", dff=48)
    with pytest.raises(UserError, match=r"set model\.gradient_checkpointing=false"):
        train(ranks(1), model, tiny_rows("completions"), tmp_path / "refused", "algo=sft", CHECKPOINTED)
    check(ranks(1), model, tmp_path, "sft")


def test_a_table_of_positions_is_refused_only_past_its_end(tmp_path):
    AutoConfig.for_model("opt", num_hidden_layers=1, max_position_embeddings=40).save_pretrained(tmp_path)
    source = ModelSource.describe(ModelConfig(path=str(tmp_path)))
    check_model(source, 40)
    with pytest.raises(UserError, match=r"set data\.max_length=40"):
        check_model(source, 41)


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ({"hidden_size": 64}, r"embed_tokens\.weight is \[44, 32\] in its files, and \[44, 64\] by its config"),
        ({"intermediate_size": -1}, "config_overrides"),
    ],
)
def test_an_override_that_does_not_fit_is_refused_before_weights_load(llama, override, said):
    with pytest.raises(UserError, match=said):
        check_model(ModelSource.describe(ModelConfig(path=str(llama), config_overrides=override)), 8)


@pytest.mark.parametrize(("count", "stage"), [(1, 1), (2, 3)])
def test_a_misfit_that_only_loading_shows_is_refused_too(ranks, family, tmp_path, count, stage):
    settings = f"zero=stage{stage}", "model.config_overrides.intermediate_size=64"  # experts are fused as they load
    with pytest.raises(UserError, match=r"do not fit its config: .*experts"):
        train(ranks(count), family("mixtral"), tiny_rows("pairs"), tmp_path, *settings)


@pytest.mark.slow
def test_a_head_that_is_stored_apart_is_not_tied_whatever_the_config_says(ranks, tmp_path):
    model = tiny_model(tmp_path / "model", tie_word_embeddings=True)
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].flip(0)
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="tie_word_embeddings=false"):
        train(ranks(2), model, tiny_rows("completions"), tmp_path / "refused", "algo=sft", "zero=stage3")
    layout = "zero=stage3 model.config_overrides.tie_word_embeddings=false"
    check(ranks(2), model, tmp_path, "sft", layout, stock=reference.load(model))


def test_in_bfloat16_a_twin_that_cannot_run_is_no_pass(llama, monkeypatch):
    monkeypatch.setattr("framework.model.selfcheck._MOST_PARAMETERS", 0)
    with pytest.raises(UserError, match=r"cannot be checked in bfloat16.*too large.*model\.dtype=float32"):
        selfcheck.check_against_stock(plain_policy(ModelConfig(path=str(llama), dtype="bfloat16")))
