import json
from pathlib import Path

import pytest

from framework.cli.compose import compose
from framework.errors import RankError
from framework.testing import parity, tiny
from tests.parity import rows_for

OWNING = Path(__file__).parents[1] / "drawn/owning.py"


def verify(ranks, model, folder, algo, *overrides):
    (folder / "rows.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in rows_for("grpo" if algo == "ppo" else algo))
    )
    given = f"algo={algo}", f"model.path={model}", f"data.path={folder / 'rows.jsonl'}", f"run.dir={folder / 'run'}"
    small = "train.batch_size=5", "generation.max_new_tokens=9", "zero.persistence_threshold=0", "zero.bucket_size=200"
    reward = f"reward.functions=['{tiny.__file__}:tiny_reward']"
    return ranks.run(parity._run, compose(["task=verify", *given, *small, reward, *overrides]))[0]


@pytest.mark.parametrize(
    ("algo", "overrides"),
    [
        pytest.param("sft", f"algo.loss='{OWNING}:Owning' zero=stage3 algo.critic_warmup=1", marks=pytest.mark.slow),
        ("ppo", "zero=stage0 peft=lora generation.constraint.regex='ab[a-z]+' algo.kl_coef=0.1"),
    ],
)
def test_a_sound_run_passes_with_only_rounding_between_the_two_ways(ranks, llama, tmp_path, algo, overrides):
    result = verify(ranks(2), llama, tmp_path, algo, *overrides.split())
    assert result["loss_difference"] < 1e-5
    assert 0 < result["gradient_difference"] < 1e-5


PLANTED = """
from framework.loss import Completions, Terms
from framework_plugins.models.decoder import Decoder

def per_pack(rows: Completions):
    return Terms(-rows.mean_logp / len(rows))

class HalfGradient(Decoder):
    '''Its forward pass is right, so the check at start-up accepts it.'''

    def prepare(self, model):
        def halve(module, arguments, keywords, out):
            if "mixer" in keywords:
                return (out[0] + out[0].detach()) / 2, out[1]

        model.model.layers[0].self_attn.register_forward_hook(halve, with_kwargs=True)
"""


@pytest.mark.slow
def test_a_planted_scale_error_fails_even_in_bfloat16(ranks, llama, tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    words = "sft", "sp=zigzag", "model.dtype=bfloat16"
    assert verify(ranks(2), llama, tmp_path, *words)["gradient_difference"] > 1e-4
    with pytest.raises(RankError, match="verify failed"):
        verify(ranks(2), llama, tmp_path, *words, f"model.family={tmp_path / 'planted.py'}:HalfGradient")


@pytest.mark.slow
def test_a_further_loss_is_verified_too(ranks, llama, tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    (tmp_path / "demos.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows_for("sft")))
    also = f"algo.also.sft.path='{tmp_path / 'demos.jsonl'}'", "algo.also.sft.weight=0.5", "sp=zigzag"
    assert verify(ranks(2), llama, tmp_path, "dpo", *also)["gradient_difference"] < 1e-5
    with pytest.raises(RankError, match="verify failed"):
        verify(ranks(2), llama, tmp_path, "dpo", *also, f"algo.also.sft.loss='{tmp_path / 'planted.py'}:per_pack'")
