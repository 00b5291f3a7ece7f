"""How far a mixture's trainer is from its sampler, with routing replay and without, on one set of samples.

python -m benchmarks.replay [generation=vllm] [other settings]

vLLM's CPU build reports routing only with `generation.name=tests/vllm/recording.py:Routed`, and a folder in $RECORD.
"""

import argparse
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import framework
from framework.model.routers import ROUTING
from framework.training.completion import Completion
from framework.training.trainer import Trainer

_SETTINGS = "model.path=ibm-granite/granite-3.1-1b-a400m-instruct model.dtype=bfloat16 algo=grpo generation=local"
# Nothing is trained, so a small adapter spares the memory of a full optimizer. It starts at zero.
_SETTINGS += " algo.routing_replay=true peft=lora peft.r=1 peft.target_modules=[q_proj] data.max_length=512"
_TOPICS = "why the sky is blue", "how to multiply 17 by 23", "how to sort a list in Python", "how bread rises"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.replay", description=__doc__)
    parser.add_argument("--samples", type=int, default=2, help="for each of four prompts")
    parser.add_argument("--tokens", type=int, default=64, help="the most in a sample")
    parser.add_argument("settings", nargs="*")
    given, began = parser.parse_args(), time.perf_counter()
    system = {"role": "system", "content": "Answer at length."}  # Granite's own is long
    prompts = [{"prompt": [system, {"role": "user", "content": f"Explain {topic}."}]} for topic in _TOPICS]
    with framework.Trainer(*_SETTINGS.split(), f"generation.max_new_tokens={given.tokens}", *given.settings) as trainer:
        if trainer.mesh.world.size > 1:
            parser.error("run it on one rank")
        samples = [sample for group in trainer.sample(prompts, given.samples, seed=0) for sample in group]
        print(f"{trainer.config.model.path}, {trainer.policy.dtype}, generation={trainer.config.generation.name}")
        print(f"{len(samples)} samples, {sum(len(sample.ids) for sample in samples)} sampled tokens\n")
        print("| Replay | Tokens routed differently | Choices | Mean gap | 99th percentile | Largest |")
        print("|---" * 6 + "|")
        for replay in (False, True):
            differs, gaps = (
                np.concatenate(own) for own in zip(*(_compare(trainer, s, replay) for s in samples), strict=True)
            )
            shares = f"{differs.any(1).mean():.1%} | {differs.mean():.2%}"
            gap = f"{gaps.mean():.4f} | {np.quantile(gaps, 0.99):.4f} | {gaps.max():.4f}"
            print(f"| {'on' if replay else 'off'} | {shares} | {gap} |", flush=True)
    print(f"\n{time.perf_counter() - began:.0f} s")


def _compare(trainer: Trainer, sample: Completion, replay: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where the trainer took other experts, as [sampled tokens, layers], and its absolute gaps in log-prob."""
    row = {name: value for name, value in sample.row().items() if replay or name != ROUTING}
    taken: list[Tensor] = []
    with trainer.policy.routers.recording(taken.append):
        ((logps,),) = trainer.logprobs([row])
    predictors = len(sample.prompt_ids) - 1 + np.arange(len(sample.ids))
    differs = (taken[0].cpu().numpy()[predictors] != sample.inputs[ROUTING][predictors]).any(2)
    assert sample.logps is not None
    return differs, np.abs(logps - sample.logps)


if __name__ == "__main__":
    main()
