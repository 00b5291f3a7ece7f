import math
import os
import re
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig

from framework.errors import UserError
from framework.testing import tiny_model, train
from tests import reference
from tests.parity import check, rows_for

IDS = torch.arange(4, 30)[None]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    """One that is far from zero, as after SFT."""
    folder = tmp_path_factory.mktemp("adapter")
    model = reference.with_lora(reference.load(llama), r=4, lora_alpha=4, lora_dropout=0.5, init_lora_weights=False)
    model.save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_a_continued_adapter_is_its_own_reference_not_the_base_model(ranks, llama, adapter, tmp_path):
    stock, options = reference.with_lora(reference.load(llama), adapter), {"beta": 0.3}
    layout = "peft=lora sp=zigzag zero=stage3 reference=cached"
    actual, _ = check(ranks(2), adapter, tmp_path, "dpo", layout, options, stock=stock)
    assert actual.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tied", "settings", "lora"),
    [
        (False, "peft.target_modules=[q_proj,lm_head]", {"target_modules": ["q_proj", "lm_head"]}),
        (
            True,
            "peft.modules_to_save=[embed_tokens]",
            {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        ),
    ],
)
def test_under_zero3_a_saved_adapter_and_its_merge_both_load_as_what_was_trained(ranks, tmp_path, tied, settings, lora):
    model = tiny_model(tmp_path / "model", tie_word_embeddings=tied)
    stock = reference.with_lora(reference.load(model), **lora)
    layout = f"peft=lora sp=zigzag zero=stage3 model.head_chunk_tokens=3 {settings}"
    check(ranks(2), model, tmp_path / "kept", "dpo", layout, stock=stock)
    train(ranks(2), model, rows_for("dpo"), tmp_path / "merged", *layout.split(), "peft.merge=true")

    assert not torch.allclose(logits(stock), logits(reference.load(model)), atol=1e-3)
    for loaded in (
        PeftModel.from_pretrained(reference.load(model), tmp_path / "kept/run/final"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged/run/final"),
    ):
        torch.testing.assert_close(logits(loaded), logits(stock), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "damage", "key"),
    [
        ("model.safetensors", "cut short", "reference.path"),
        ("model.safetensors", "missing", "model.path"),
        ("adapter_model.safetensors", "missing", "model.path"),
    ],
)
def test_damaged_weights_are_refused_with_their_key_and_folder(ranks, llama, adapter, tmp_path, name, damage, key):
    folder = shutil.copytree(llama if name == "model.safetensors" else adapter, tmp_path / "copy")
    if damage == "missing":
        (folder / name).unlink()
    else:
        os.truncate(folder / name, (folder / name).stat().st_size // 2)
    given = [folder] if key == "model.path" else [llama, f"reference.path={folder}"]
    with pytest.raises(UserError, match=f"^{key}.*{re.escape(str(folder))}.* cannot be read"):
        train(ranks(2), given[0], rows_for("dpo"), tmp_path, "zero=stage3", *given[1:])


@pytest.mark.slow
def test_qlora_trains_as_peft_does_on_the_same_quantized_model(ranks, tmp_path):
    model = tiny_model(tmp_path / "model", hidden_size=64, intermediate_size=64, head_dim=16)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    quantized = reference.load(model, quantization_config=nf4, device_map={"": "cpu"})
    stock = reference.with_lora(reference.dequantized(quantized, model))
    check(ranks(2), model, tmp_path / "kept", "dpo", "peft=qlora sp=zigzag zero=stage2", stock=stock)
    train(ranks(2), model, rows_for("dpo"), tmp_path / "merged", "peft=qlora", "peft.merge=true")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged/run/final")
    torch.testing.assert_close(logits(merged), logits(stock), atol=1e-4, rtol=0)


CHAT = [{"role": "user", "content": "who"}, {"role": "assistant", "content": "it is me"}]
OWN_TOKENS = (
    "data.special_tokens=['<say>']",
    "data.eos_token='<stop>'",
    'data.chat_template=\'{% for m in messages %}{% if m.role == "user" %}{{ m.content }}<say>'
    "{% else %}{{ m.content }}<stop>{% endif %}{% endfor %}'",
)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(
    ("tied", "settings"), [(True, ("zero=stage3", *OWN_TOKENS)), (False, ("zero=stage3", "peft=lora", *OWN_TOKENS))]
)
def test_a_model_overfitted_on_one_row_says_it_and_stops_in_plain_generate(ranks, tmp_path, tied, settings):
    model = tiny_model(tmp_path / "model", tie_word_embeddings=tied)
    fast = "algo=sft", "sp=zigzag", "optim=adamw", "optim.lr=0.01", "train.steps=20"
    train(ranks(2), model, [{"messages": CHAT}], tmp_path, *fast, *settings)

    final = tmp_path / "run/final"
    tokenizer = AutoTokenizer.from_pretrained(final)
    saved = (AutoPeftModelForCausalLM if "peft=lora" in settings else AutoModelForCausalLM).from_pretrained(final)
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    if "peft=lora" in settings:  # as docs/data.md says: PEFT takes the stop tokens from the base model
        saved.generation_config = GenerationConfig.from_pretrained(final)
    said = saved.generate(**prompt, max_new_tokens=30, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(said) == "it is me" + ("<stop>" if len(settings) > 1 else "<eos>")


@pytest.mark.slow
def test_an_adapter_that_added_tokens_can_be_continued_against_its_base_model(ranks, llama, tmp_path):
    train(ranks(1), llama, [{"messages": CHAT}], tmp_path / "sft", "algo=sft", "peft=lora", *OWN_TOKENS)
    pair = {"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": [{"role": "assistant", "content": "no"}]}
    dpo = train(ranks(2), tmp_path / "sft/run/final", [pair], tmp_path / "dpo", "peft=lora", "zero=stage3")
    assert dpo.metrics[1]["loss"] < dpo.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    train(ranks(1), tmp_path / "dpo/run/final", [pair], tmp_path / "whole", f"reference.path={llama}")
    assert (
        len(logits(reference.load(tmp_path / "whole/run/final"))[0, 0]) == len(logits(reference.load(llama))[0, 0]) + 2
    )


def test_a_token_that_only_the_stock_tokenizer_has_does_not_grow_the_model(ranks, tmp_path):
    model = tiny_model(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(model)
    check(ranks(1), model, tmp_path, "sft")
