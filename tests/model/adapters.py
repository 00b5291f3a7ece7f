"""Adapters of each kind, made and saved by stock PEFT, with every trained value far from its start."""

from dataclasses import dataclass, field

import torch
from peft import LoraConfig, get_peft_model

from framework.testing import tiny_model
from framework.testing.tiny import tiny_tokenizer
from tests import reference

_ENDS = ["embed_tokens", "lm_head"]


@dataclass(frozen=True)
class Kind:
    lora: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    rows: int | None = None  # what the vocabulary is resized to; the tokenizer then gains one token, its 45th


_TIED, _BIASED = {"tie_word_embeddings": True}, {"attention_bias": True}
KINDS = {
    "plain": Kind(),
    "added tokens, tied": Kind({"modules_to_save": _ENDS, "ensure_weight_tying": True}, _TIED, rows=45),
    "tied ends, trained apart": Kind({"modules_to_save": _ENDS}, _TIED),
    "saved router": Kind(
        {"modules_to_save": ["gate"]},
        {"model_type": "glm4_moe", "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    ),
    "on head and embeddings": Kind({"target_modules": ["q_proj", *_ENDS]}, rows=45),
    "on a tied head": Kind({"target_modules": ["q_proj", "lm_head"]}, _TIED),
    "padding cut off": Kind(model={"vocab_size": 64}, rows=45),
    "padded, ends untrained": Kind(rows=48),
    "pissa": Kind({"init_lora_weights": "pissa"}),
    "token indices": Kind({"trainable_token_indices": [5, 44]}, rows=45),
    "token indices, tied": Kind({"trainable_token_indices": [5, 6]}, _TIED),
    "all biases": Kind({"bias": "all"}, _BIASED),
    "lora's biases": Kind({"lora_bias": True}, _BIASED),
    "dora": Kind({"use_dora": True}),
    "alora": Kind({"alora_invocation_tokens": [7], "task_type": "CAUSAL_LM"}),
}


def build(name, folder):
    """Saves the base model and, in `folder / "adapter"`, the adapter. Gives the PEFT model that was saved."""
    kind, tokenizer = KINDS[name], tiny_tokenizer()
    model = reference.load(tiny_model(folder / "base", **kind.model))
    torch.manual_seed(1)
    if kind.rows:
        tokenizer.add_tokens(["<plan>"], special_tokens=True)
        model.resize_token_embeddings(kind.rows, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | kind.lora))
    move(model)
    model.save_pretrained(folder / "adapter")
    tokenizer.save_pretrained(folder / "adapter")
    return model.eval()


def move(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
