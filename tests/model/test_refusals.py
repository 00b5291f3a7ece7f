"""What cannot be trained exactly is refused by name."""

from dataclasses import replace

import pytest
import torch

from framework.config.model import ModelConfig
from framework.errors import UserError
from framework.model import attention
from framework.model.selfcheck import check_against_stock
from framework.model.source import ModelSource
from framework.testing import tiny_model, tiny_rows, train
from framework.training.checks import check_model
from tests.model.families import FAMILIES
from tests.model.policies import plain_policy


def described(folder, **settings):
    return ModelSource.describe(ModelConfig(path=str(folder), **settings))


def only_config(folder, model_type, **settings):
    from transformers import AutoConfig

    AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
    return described(folder)


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("t5", {}, "not a causal language model"),
        ("gemma3_text", {"num_hidden_layers": 1, "use_bidirectional_attention": True}, "not a causal decoder"),
    ],
)
def test_a_model_that_is_not_handled_is_refused_from_its_config_alone(tmp_path, model_type, settings, named):
    with pytest.raises(UserError, match=named):
        only_config(tmp_path, model_type, **settings).skeleton()


@pytest.mark.parametrize(
    ("rope", "limit"),
    [
        ({"rope_type": "dynamic", "factor": 2.0}, 512),
        (
            {"rope_type": "longrope", "original_max_position_embeddings": 64, "factor": 8.0}
            | {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4},
            64,
        ),
    ],
)
def test_rope_that_depends_on_the_longest_position_is_refused_only_past_its_threshold(llama, rope, limit):
    source = described(llama, config_overrides={"rope_parameters": rope})
    check_model(source, limit)
    with pytest.raises(UserError, match=f"data.max_length={limit}"):
        check_model(source, limit + 1)


def test_a_misspelt_config_override_names_the_nearest_key(llama):
    with pytest.raises(UserError, match=r"did you mean model\.config_overrides\.rms_norm_eps"):
        described(llama, config_overrides={"rms_norm_ep": 1e-3})


def test_an_override_that_would_leave_weights_at_random_is_refused(llama):
    with pytest.raises(UserError, match=r"no weights for model\.layers\.2"):
        plain_policy(ModelConfig(path=str(llama), config_overrides={"num_hidden_layers": 3}))


@pytest.mark.parametrize(
    ("keywords", "named"), [({"position_bias": torch.ones(1)}, "position_bias"), ({"dropout": 0.1}, "dropout")]
)
def test_an_attention_keyword_that_is_not_understood_is_refused(keywords, named):
    q = torch.zeros(1, 1, 2, 8)
    with pytest.raises(UserError, match=named):
        attention._attend(torch.nn.Identity(), q, q, q, None, mixer=object(), **keywords)


def test_a_family_that_was_never_listed_passes_if_it_is_an_ordinary_decoder(tmp_path):
    policy = plain_policy(ModelConfig(path=str(tiny_model(tmp_path, "cohere", logit_scale=0.3))))
    assert check_against_stock(policy) is None


def test_a_long_window_that_reaches_only_the_stock_mask_is_caught(tmp_path):
    policy = plain_policy(
        ModelConfig(
            path=str(tiny_model(tmp_path, "qwen2", **FAMILIES["qwen2"] | {"sliding_window": 400})), dtype="bfloat16"
        )
    )
    policy.model.model.layers[0].self_attn.sliding_window = None  # so attention is not told
    with pytest.raises(UserError, match="other logits in a pack than on its own"):
        check_against_stock(policy)


def test_a_layer_that_looks_at_its_neighbour_outside_attention_is_caught(family):
    policy = plain_policy(ModelConfig(path=str(family("mixtral")), dtype="bfloat16"))
    shifted = lambda module, inputs, out: out + torch.nn.functional.pad(out, (0, 0, 1, -1))  # noqa: E731
    # After the last layer, no attention spreads the leak to other tokens.
    policy.model.model.layers[-1].mlp.register_forward_hook(shifted)
    with pytest.raises(UserError, match="other logits in a pack than on its own"):
        check_against_stock(policy)


def test_a_refusal_names_the_key_that_gave_the_model(llama, tmp_path):
    key = "reference.path"
    only_config(tmp_path, "minimax", num_hidden_layers=2)
    with pytest.raises(UserError, match=f"^{key}: `minimax` has `linear_attention` layers"):
        ModelSource.describe(ModelConfig(), str(tmp_path), key).skeleton()

    policy = plain_policy(ModelConfig(path=str(llama)))
    policy.source = replace(policy.source, key=key)
    policy.model.model.layers[0].self_attn.is_causal = False
    with pytest.raises(UserError, match=f"^{key}: LlamaAttention is not causal"):
        check_against_stock(policy)


def test_a_run_makes_that_check_unless_it_is_told_not_to(ranks, llama, tmp_path):
    (tmp_path / "wrong.py").write_text(
        "from framework_plugins.models.decoder import Decoder\nclass Wrong(Decoder):\n    logit_scale = 1.1\n"
    )
    wrong = f"model.family={tmp_path / 'wrong.py'}:Wrong"
    with pytest.raises(UserError, match="other logits in a pack than on its own"):
        train(ranks(1), llama, tiny_rows("pairs"), tmp_path / "checked", wrong)
    assert len(train(ranks(1), llama, tiny_rows("pairs"), tmp_path, wrong, "model.startup_check=false").metrics) == 2
