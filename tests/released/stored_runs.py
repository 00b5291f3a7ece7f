"""Runs that a release began and a signal stopped, each in its default folder, with the end of the unbroken run.

At a release with a new checkpoint format N, add its runs here, and record them with
`python -m tests.released.stored_runs N`. A record is never written again.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from framework.cli.compose import compose
from framework.testing import Ranks
from tests.runs import on_rank, signal_last_rank

FIXTURES = Path(__file__).parents[1] / "checkpoint"
_SHARED = "model.path=model train.batch_size=2 optim.lr=0.003 optim.eps=1e-3 schedule.warmup=1"
_PAIRS = f"data.path=pairs.jsonl {_SHARED}"
_PROMPTS = f"data.path=prompts.jsonl algo.num_generations=3 generation.max_new_tokens=5 {_SHARED}"
_REWARD = "reward.functions=[reward.py:reward]"
# (format, algorithm) -> (ranks, the step that the signal falls in, the rest of the command)
RUNS = {
    (1, "dpo"): (2, 2, f"sp=zigzag zero=stage3 zero.persistence_threshold=0 {_PAIRS}"),
    # A cycle is two steps passed over twice, so the resume has both unused and used rollouts waiting.
    (1, "grpo"): (
        1,
        1,
        f"algo.beta=0.1 algo.steps_per_generation=2 algo.num_iterations=2 train.steps=6 {_REWARD} {_PROMPTS}",
    ),
    (1, "sft"): (1, 2, f"data.path=[chats.jsonl,pairs.jsonl] data.eval_share=0.2 peft=lora peft.r=2 {_SHARED}"),
    (2, "dpo"): (2, 2, f"sp=ring zero=stage3 zero.persistence_threshold=0 {_PAIRS}"),
    (2, "grpo"): (1, 2, f"algo.beta=0.1 algo.rollout_lag=1 train.steps=4 {_REWARD} {_PROMPTS}"),
    (2, "dr_grpo"): (
        1,
        1,
        f"env=agent env.function=agent.py:agent algo.num_iterations=2 train.steps=4 {_PROMPTS}",
    ),
    (2, "sft"): (2, 1, f"optim=muon zero=stage2 data.path=chats.jsonl {_SHARED}"),
    (2, "simpo"): (1, 2, f"peft=lora peft.r=2 data.eval_share=0.2 {_PAIRS}"),
    (2, "kto"): (1, 2, f"optim=adamw_8bit {_PAIRS}"),
    # With a value head, and a round that waits for its advantages.
    (3, "ppo"): (1, 2, f"algo.rollout_lag=1 train.steps=4 {_REWARD} {_PROMPTS}"),
    (3, "dpo"): (2, 2, f"sp=zigzag zero=stage3 reference.sync_every=1 reference.mix=0.5 {_PAIRS}"),
    (3, "sft"): (1, 2, f"data.path=chats.jsonl data.streaming=true train.steps=4 {_SHARED}"),
}


def command(version, algo):
    return [f"algo={algo}", *RUNS[version, algo][2].split()]


def copy_of(version, home):
    """Fills `home` with a format's record. All formats share the first one's model and data."""
    shutil.copytree(FIXTURES / "format-1", home, ignore=shutil.ignore_patterns("stopped", "expected"))
    return shutil.copytree(FIXTURES / f"format-{version}", home, dirs_exist_ok=True)


def _record(version, home):
    os.chdir(copy_of(version, home))
    record = FIXTURES / f"format-{version}"
    for algo in (algo for its, algo in RUNS if its == version):
        (count, step, _), config = RUNS[version, algo], compose(command(version, algo))
        (expected := record / "expected" / algo).mkdir(parents=True)
        with Ranks(count) as ranks:
            ranks.run(on_rank, config, {})
            for file in (*config.run_dir.glob("final/*.safetensors"), *config.run_dir.glob("*.jsonl")):
                shutil.copy(file, expected)
            shutil.rmtree(config.run_dir)
            ranks.run(on_rank, config, {("updating", step - 1): signal_last_rank})
    # git ignores `runs`; the logs, the status and the report name the recording machine.
    shutil.copytree("runs", record / "stopped", ignore=shutil.ignore_patterns("logs", "status.json", "*.html"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        _record(int(sys.argv[1]), Path(folder, "home"))
