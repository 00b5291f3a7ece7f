"""LoRA on a model that sees: what it is put on, and how its folder loads."""

import io

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from framework.config.model import ModelConfig, PeftConfig
from framework.model.adapter import Adapter, stock_parameters
from framework.model.export import adapter_loading
from framework.model.source import ModelSource
from framework.testing import train
from tests import reference
from tests.vision_models import tiny_picture, tiny_vision_model

TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{{ '<eos>' if m.role != 'user' }}{% endfor %}"
)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return tiny_vision_model(tmp_path_factory.mktemp("llava"), "llava")


def test_a_tower_is_adapted_if_it_is_named(llava):
    model, source = (
        reference.load(llava, AutoModelForImageTextToText),
        ModelSource.describe(ModelConfig(path=str(llava))),
    )
    Adapter.attach(model, source, PeftConfig(name="lora", target_modules=".*vision_tower.*q_proj"), False)
    assert {name.split(".")[1] for name, _, layers in stock_parameters(model) if layers} == {"vision_tower"}


@pytest.mark.long
@pytest.mark.slow
def test_an_adapted_tower_is_trained_and_both_exports_load_with_the_runs_processor(ranks, llava, tmp_path):
    asked = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "1 2"}]}
    answer = {"role": "assistant", "content": [{"type": "text", "text": "3"}]}
    rows = [{"messages": [asked, answer], "images": [str(tmp_path / "picture.png")]}] * 4
    (tmp_path / "picture.png").write_bytes(tiny_picture(0))
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    settings = "algo=sft", "peft=lora", "zero=stage3", f"data.chat_template={tmp_path / 'template.jinja'}"
    settings += "peft.target_modules=[all-linear,vision_tower]", "peft.modules_to_save=[multi_modal_projector]"
    for name, merge in (("kept", "false"), ("merged", "true")):
        train(ranks(2), llava, rows, tmp_path / name, *settings, f"peft.merge={merge}")
    kept, merged = (tmp_path / name / "run/final" for name in ("kept", "merged"))

    before, after = (load_file(folder / "model.safetensors") for folder in (llava, merged))
    changed = " ".join(name for name in before if not before[name].equal(after[name]))
    assert all(part in changed for part in ("vision_tower", "multi_modal_projector", "language_model"))

    names = {}
    exec(adapter_loading(str(kept), ModelSource.describe(ModelConfig(path=str(llava)))), names)
    models = names["model"], *(AutoModelForImageTextToText.from_pretrained(folder) for folder in (kept, merged))
    results = []
    for model, folder in zip(models, (kept, kept, merged), strict=True):
        processor = AutoProcessor.from_pretrained(folder)
        text = processor.apply_chat_template([asked, answer])
        assert text == "<image>1 23<eos>"
        inputs = processor(text=text, images=Image.open(io.BytesIO(tiny_picture(0))), return_tensors="pt")
        results.append(model(**inputs).logits.detach())
    torch.testing.assert_close(results[:2], [results[2]] * 2, atol=1e-4, rtol=0)
