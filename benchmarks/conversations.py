"""Time and disk of preparing conversations under Qwen3's template, which makes a sequence of each turn.

python -m benchmarks.conversations [FILE ...] [--turns 8 64 256] [--model ID]
"""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path

from benchmarks.rows import trl_template
from benchmarks.trial import table
from framework.config.data import DataConfig
from framework.config.model import ModelConfig
from framework.data.dataset import DataNeeds, prepare_data
from framework.data.tokenize.vocabulary import load_vocabulary

_WORDS = ("the", "flight", "leaves", "at", "noon", "and", "your", "seat", "is", "booked", "for", "two")


def write_conversation(file: Path, turns: int) -> Path:
    draw, messages = random.Random(0), []
    for _ in range(turns):
        question, thought, answer = (" ".join(draw.choices(_WORDS, k=50)) for _ in range(3))
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer, "reasoning_content": thought})
    file.write_text(json.dumps({"messages": messages}))
    return file


def measured(model: str, file: Path) -> tuple[str, ...]:
    data = DataConfig(path=str(file), chat_template=trl_template("qwen3"), workers=1)
    vocabulary = load_vocabulary(model, data)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LONGREIN_CACHE"] = cache
        began = time.process_time()
        dataset = prepare_data(data, vocabulary, DataNeeds("completions", None), quiet=True).train
        seconds = time.process_time() - began
        size = sum(file.stat().st_size for file in Path(cache).glob("data/*/*.bin"))
        return f"{dataset.measure('tokens').sum():,}", f"{dataset.longest:,}", f"{seconds:.2f}", f"{size / 1e6:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--turns", type=int, nargs="+", default=[8, 64, 256])
    parser.add_argument("--model", default=ModelConfig().path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = {f"{turns} turns": write_conversation(Path(folder, f"{turns}.jsonl"), turns) for turns in given.turns}
        files |= {file.name: file for file in given.files}
        lines = [(name, *measured(given.model, file)) for name, file in files.items()]
    print(table(("Rows", "Tokens of all continuations and prompts", "Largest row", "CPU, s", "Disk, MB"), lines))


if __name__ == "__main__":
    main()
