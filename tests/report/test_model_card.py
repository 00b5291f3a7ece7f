import re
import shlex
from dataclasses import replace

from huggingface_hub import ModelCard

from framework.cli.compose import compose
from framework.config.options import overrides_for
from tests.runs import Run


def test_the_command_of_a_config_composes_to_that_config():
    words = "algo=sft data.path=[a.jsonl,{path:b,subset:main}] sampler=weighted_tokens sampler.weights=[3,1] optim=muon"
    texts = r"""data.system_prompt='Say,"${it}"\\'""", "data.chat_template_kwargs.style='a=[b]'"
    config = compose([*words.split(), *texts])
    again = compose(overrides_for(config))
    assert replace(again, run=config.run, checkpoint=config.checkpoint) == config


def test_the_final_model_has_a_card_that_the_hub_reads_with_its_command_and_how_to_load_it(ranks, llama, tmp_path):
    own = "algo=sft", "train.steps=1", "data.system_prompt='a ``` b'", "run.tags=[mine]"
    run = Run(llama, tmp_path / "run", (*own, "peft=lora"))
    run.train(ranks(1))
    card = ModelCard.load(run.folder / "final/README.md")
    assert card.data.to_dict() == {"tags": ["longrein", "sft", "mine"]}  # a folder is no hub id
    assert f"`{llama}`" in card.text
    assert f"`{tmp_path / 'completions.jsonl'}`" in card.text
    assert "AutoPeftModelForCausalLM.from_pretrained(folder, generation_config=" in card.text
    words = shlex.split(re.search(r"````bash\npython -m framework (.*)\n````", card.text)[1])
    again = compose(words)
    assert (again.data, again.train, again.optim) == (run.config().data, run.config().train, run.config().optim)
