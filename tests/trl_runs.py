"""Two SGD steps of one of TRL's trainers, to compare ours with."""

from collections import defaultdict

import trl
from datasets import Dataset
from transformers import AutoTokenizer

from framework.testing import Update, assert_close
from tests import reference

PAIRS = [
    {"prompt": "what is 2 and 2?", "chosen": " 4", "rejected": " it may well be 5."},
    {"prompt": "a", "chosen": " long answer to a short prompt", "rejected": " no"},
    {"prompt": "name a colour.", "chosen": " green", "rejected": " seven"},
    {"prompt": "say yes", "chosen": " yes", "rejected": " q"},
    {"prompt": "count to three please", "chosen": " 1 2 3", "rejected": " 3 2 1 0 and so on"},
    {"prompt": "why?", "chosen": " because.", "rejected": " why not?"},
]
COMPLETIONS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
LABELLED = [row | {"label": index % 3 != 1} for index, row in enumerate(COMPLETIONS)]
PROMPTS = [{"prompt": row["prompt"]} for row in PAIRS[:3]]
LR = 0.05


def trl_update(trainer_class, config_class, model, rows, folder, settings, batch=3, load=reference.load, **arguments):
    config = config_class(
        output_dir=str(folder / "trl"),
        per_device_train_batch_size=batch,
        max_steps=2,
        optim="sgd",
        lr_scheduler_type="constant",
        max_grad_norm=0,
        train_sampling_strategy="sequential",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{"learning_rate": LR} | settings,
    )
    tokenizer, data = AutoTokenizer.from_pretrained(model), Dataset.from_list(rows)
    trainer = trainer_class(load(model), args=config, train_dataset=data, processing_class=tokenizer, **arguments)
    trainer.train()
    before = dict(load(model).named_parameters())
    change = {name: (after - before[name]).detach() for name, after in trainer.model.named_parameters()}
    return trainer.state.log_history[:2], change


def assert_same(ours, logs, change):
    """Every metric that both log under one name must agree too."""
    shared = [
        {name: logged[name] for name in mine if name in logged} for mine, logged in zip(ours.metrics, logs, strict=True)
    ]
    assert all({"loss", "grad_norm"} <= step.keys() for step in shared)
    assert_close(ours, Update(shared, change))


def replaying(trainer_class, lines):
    """That trainer, with our samples in place of its own."""
    samples = defaultdict(list)
    for line in lines:
        samples[tuple(line["prompt_ids"])].append(line["completion_ids"])

    class Replaying(trainer_class):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            completions = [samples[tuple(ids)].pop() for ids in prompt_ids]
            return (completions, None, None) if trainer_class is trl.GRPOTrainer else completions

    return Replaying
