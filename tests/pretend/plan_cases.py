"""Runs whose peak memory the plan must predict, on small models with the proportions of an 8B one."""

import json
import random

from framework.testing import tiny, tiny_model
from tests.vision_models import tiny_picture, tiny_vision_model

SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 2048,
    "max_position_embeddings": 4096,
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
}
MODELS = {
    "llama": ("llama", {}),
    "tied": ("qwen3", {"tie_word_embeddings": True}),
    "experts": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 3}),
}
_SMALL = "train.steps=2 train.batch_size=2 zero.bucket_size=10000 zero.persistence_threshold=200"
_QUICK = "model.head_chunk_tokens=32 model.startup_check=false checkpoint.at_end=false"
_GRPO = f"algo=grpo algo.num_generations=3 generation.max_new_tokens=4 reward.functions=['{tiny.__file__}:tiny_reward']"
# (model, ranks, a prompt's tokens, settings). Short rows are decided by the state, and long ones by activations.
CASES = [
    ("llama", 1, 1500, "algo=sft zero=stage1"),
    ("llama", 2, 100, "algo=sft zero=stage1"),
    ("llama", 2, 100, "algo=dpo zero=stage2"),
    ("llama", 2, 100, "algo=dpo zero=stage3 reference=live"),
    ("llama", 2, 900, "algo=dpo zero=stage3 sp=zigzag"),
    ("llama", 2, 700, "algo=dpo zero=stage2 sp=ulysses"),
    ("llama", 2, 700, "algo=sft zero=stage3 sp=llama3 peft=lora peft.r=2"),
    ("llama", 2, 400, "algo=dpo zero=stage1 sp=stripe peft=lora peft.r=2 model.gradient_checkpointing=false"),
    ("llama", 2, 500, f"{_GRPO} algo.beta=0.1 zero=stage3 sp=zigzag"),
    ("llama", 1, 500, f"{_GRPO} zero=stage1 peft=lora peft.r=2"),
    ("llama", 4, 900, "algo=dpo zero=stage3 sp=hybrid"),
    ("llama", 4, 900, "algo=sft zero=stage2 sp=zigzag sp.degree=2"),
    ("llama", 2, 500, "algo=sft zero=stage3 zero.offload_optimizer=true zero.offload_params=true"),
    ("llama", 2, 500, "algo=sft zero=stage2 zero.offload_optimizer=true model.offload_activations=true"),
    ("llama", 1, 200, "algo=sft zero=stage0 model.dtype=float32 train.micro_tokens=256"),
    ("llama", 1, 500, "algo=sft zero=stage1 peft=lora peft.r=2 model.head_chunk_tokens=256"),
    ("llama", 1, 1500, "algo=sft zero=stage3 model.mlp_chunk_tokens=128 model.keep_attention=false"),
    ("llama", 1, 3000, "algo=sft zero=stage3 model.mlp_chunk_tokens=128 model.offload_activations=true"),
    ("tied", 2, 500, "algo=sft zero=stage3"),
    ("experts", 2, 500, "algo=sft zero=stage2 sp=zigzag"),
    ("experts", 2, 500, "algo=sft zero=stage3 peft=lora peft.r=8"),
    ("llama", 2, 900, "algo=dpo zero=stage3 sp=adaptive model.fused=false"),
    ("seeing", 2, 20, "algo=dpo zero=stage3 sp=zigzag"),
    ("seeing", 1, 10, "algo=sft zero=stage1 model.gradient_checkpointing=false"),
]


def build(name, folder):
    if name == "seeing":  # a picture has 36 patches
        tower = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4}
        return tiny_vision_model(folder / name, "gemma3", vision_config=tower, **SHAPE | {"num_hidden_layers": 2})
    model_type, settings = MODELS[name]
    return tiny_model(folder / name, model_type, **(SHAPE | settings))


def arguments(model, prompt, settings, folder):
    """Four rows whose completions are a quarter of the prompt."""
    draw = random.Random(0)

    def ids(count):
        return [draw.randrange(4, 40) for _ in range(count)]

    sides = ["chosen_ids", "rejected_ids"] if "dpo" in settings else [] if "grpo" in settings else ["completion_ids"]
    rows = [{"prompt_ids": ids(prompt)} | {side: ids(prompt // 4) for side in sides} for _ in range(4)]
    if model.name == "seeing":  # its prompts are pictures
        names = [f"{number}.png" for number in range(4 * prompt)]
        for number, name in enumerate(names):
            (folder / name).write_bytes(tiny_picture(number))
        answers = {side.removesuffix("_ids"): side[:4] for side in sides}
        rows = [{"prompt": "<image>" * prompt, "images": names[row::4]} | answers for row in range(4)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = f"model.path='{model}' data.path='{folder / 'rows.jsonl'}' run.dir='{folder / 'run'}'"
    return list({text.partition("=")[0]: text for text in f"{_SMALL} {_QUICK} {paths} {settings}".split()}.values())
