"""A trial of TRL. Its trainers are changed only so that they take the same token ids, and count them."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from benchmarks.trial import LR, SAMPLES, Row, Setup, Trial, Work, reward, sequence_tokens
from framework.system.libraries import quiet_libraries, quiet_prints, quiet_weight_bars


@dataclass(frozen=True)
class Batching:
    micro: int  # rows in a forward pass; online, sequences
    # The rows are joined into one, as by TRL's `packing`, but by `padding_free`, which keeps each step's rows.
    packed: bool = False

    def __str__(self) -> str:
        return f"micro-batch {self.micro}" + ", packed" * self.packed


def batchings(work: Work) -> Iterator[Batching]:
    """Every micro-batch size that divides a step, and packing where the trainer has it."""
    size = _step_size(work)
    for micro in (micro for micro in range(1, size + 1) if size % micro == 0):
        yield Batching(micro)
        if work.algo == "sft" and micro > 1:
            yield Batching(micro, packed=True)


def train(
    setup: Setup,
    work: Work,
    batching: Batching,
    pause: Callable[[float, float, int], None] | None = None,
    **changes: Any,
) -> Trial | None:
    """None if the device's memory is too small.

    `pause` gets each step's seconds, its samples' mean length and the peak memory. Its own time is not counted.
    """
    quiet_libraries()
    if setup.device == "cuda":  # TRL refuses a process that sees several GPUs
        os.environ["CUDA_VISIBLE_DEVICES"] = (os.environ.get("CUDA_VISIBLE_DEVICES") or "0").split(",")[0]
    import torch
    from transformers import TrainerCallback

    from framework.tasks.loop import peak_memory

    quiet_weight_bars()
    seconds: list[float] = []
    counts: list[int] = []

    class Clock(TrainerCallback):
        began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if setup.device == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - self.began)
            counts.append(getattr(trainer, "sequence_tokens", 0))
            if pause:
                pause(seconds[-1], getattr(trainer, "mean_sample", 0), peak_memory(torch.device(setup.device)))
            self.began = time.perf_counter()

    with tempfile.TemporaryDirectory() as folder, quiet_prints():
        trainer = build(setup, work, batching, folder, **changes)
        trainer.add_callback(Clock())
        try:
            trainer.train()
        except torch.OutOfMemoryError:
            return None
    tokens = [after - before for before, after in pairwise(counts)]
    if work.algo == "dpo":
        tokens = [sequence_tokens(batch) for batch in work.batches[1:]]
    return Trial(seconds[1:], tokens, peak_memory(torch.device(setup.device)))


def build(setup: Setup, work: Work, batching: Batching, folder: str, **changes: Any) -> Any:
    """`changes` are to the trainer's config."""
    import trl
    from datasets import Dataset, Image, List, disable_progress_bars

    from framework.config.data import DataConfig
    from framework.data.tokenize.vocabulary import load_vocabulary

    disable_progress_bars()
    rows = [row for batch in work.batches for row in batch]
    settings = {
        "output_dir": folder,
        "max_steps": len(work.batches),
        "per_device_train_batch_size": batching.micro,
        "gradient_accumulation_steps": _step_size(work) // batching.micro,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": True,
        "use_cpu": setup.device == "cpu",
        "bf16": setup.dtype == "bfloat16",
        "model_init_kwargs": {"dtype": "float32"},  # with bf16, these are the master weights
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "pad_to_multiple_of": None if setup.device == "cpu" else "auto",  # which only helps cuDNN
    } | changes

    online = {"num_generations": SAMPLES, "max_completion_length": work.new_tokens, "shuffle_dataset": False}
    if work.has_pictures:
        vocabulary, data = load_vocabulary(setup.model, DataConfig()), Dataset.from_list(rows)
        assert vocabulary.pictures is not None
        processor = vocabulary.pictures.processor
        processor.chat_template = vocabulary.tokenizer.chat_template
        given = {"train_dataset": data.cast_column("images", List(Image())), "processing_class": processor}
        if work.algo == "dpo":
            return trl.DPOTrainer(setup.model, args=trl.DPOConfig(**settings, max_length=None), **given)
        return trl.GRPOTrainer(setup.model, reward, trl.GRPOConfig(**settings, **online, loss_type="grpo"), **given)

    class Dpo(trl.DPOTrainer):
        sequence_tokens = 0

        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    class Sft(trl.SFTTrainer):
        sequence_tokens = 0

        def training_step(self, model: Any, inputs: Any, *others: Any) -> Any:
            mask = inputs.get("attention_mask")
            self.sequence_tokens += inputs["input_ids"].numel() if mask is None else int(mask.sum())
            return super().training_step(model, inputs, *others)

    class Grpo(trl.GRPOTrainer):
        sequence_tokens = 0

        def _tokenize_prompts(self, prompts: list[str]) -> Any:
            return [rows[int(index)]["prompt_ids"] for index in prompts], None, {}

        def _generate_and_score_completions(self, inputs: Any) -> Any:
            batch = super()._generate_and_score_completions(inputs)
            self.sequence_tokens += int(batch["prompt_mask"].sum() + batch["completion_mask"].sum())
            self.mean_sample = float(batch["completion_mask"].sum()) / len(batch["completion_mask"])
            return batch

    if work.algo == "dpo":
        return Dpo(setup.model, args=trl.DPOConfig(**settings, max_length=None), train_dataset=Dataset.from_list(rows))
    if work.algo == "sft":
        config = trl.SFTConfig(**settings, max_length=None, padding_free=batching.packed, completion_only_loss=True)
        return Sft(setup.model, args=config, train_dataset=Dataset.from_list(list(map(_masked, rows))))
    config = trl.GRPOConfig(**settings, **online, loss_type="grpo")
    prompts = Dataset.from_list([{"prompt": str(index)} for index in range(len(rows))])
    return Grpo(setup.model, reward_funcs=reward, args=config, train_dataset=prompts)


def _step_size(work: Work) -> int:
    return len(work.batches[0]) * (SAMPLES if work.new_tokens else 1)


def _masked(row: Row) -> Row:
    if "input_ids" in row:
        return row
    prompt, completion = row["prompt_ids"], row["completion_ids"]
    return {"input_ids": prompt + completion, "completion_mask": [0] * len(prompt) + [1] * len(completion)}
