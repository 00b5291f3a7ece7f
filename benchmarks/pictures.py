"""A vision-language model beside TRL, on NLVR's pictures."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow.parquet

from benchmarks import throughput
from benchmarks.trial import Setup, Work, spread, table
from framework.system.model_files import fetch_file

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_NEW_TOKENS = 16


def report(setup: Setup, algos: Sequence[str], runs: int) -> Iterator[str]:
    """A step is one row, whose picture is one tile. The tower is trained, as it is by default in both trainers."""
    assert setup.data is not None
    file, lines = setup.data / "nlvr/dev.parquet", []
    with tempfile.TemporaryDirectory() as folder:
        setup = replace(setup, model=_with_one_tile(Path(folder)))
        rows = list(_rows(file, Path(folder), 1 + setup.steps))
        prompts = [{"prompt": row["prompt"], "images": row["images"]} for row in rows]
        works = Work("dpo", [[row] for row in rows]), Work("grpo", [[row] for row in prompts], _NEW_TOKENS)
        for work in (work for work in works if work.algo in algos):
            batching = throughput.best_batching(setup, work)
            taken = [throughput.side_by_side(setup, work, batching, checkpointing=True) for _ in range(runs)]
            mine, theirs = ([sum(s.seconds for s in run[side]) / setup.steps for run in taken] for side in taken[0])
            speed = spread([b / a for a, b in zip(mine, theirs, strict=True)], 2)
            lines.append((work.algo, spread(mine, 1), spread(theirs, 1), speed, batching))
            print(*lines[-1], sep=" | ", file=sys.stderr)
    yield table(("Work with pictures", "Longrein's step, s", "TRL's step, s", "Speed", "TRL's batching"), lines)


def _with_one_tile(folder: Path) -> str:
    """A copy of the model whose processor does not split pictures, so that both trainers read that setting."""
    for name in (
        "config",
        "generation_config",
        "preprocessor_config",
        "processor_config",
        "chat_template",
        "tokenizer",
    ):
        shutil.copyfile(fetch_file(MODEL, f"{name}.json"), folder / f"{name}.json")
    for name in ("tokenizer_config.json", "model.safetensors"):
        (folder / name).symlink_to(fetch_file(MODEL, name))
    settings = folder / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_image_splitting": False}))
    return str(folder)


def _rows(file: Path, folder: Path, count: int) -> Iterator[dict[str, Any]]:
    def said(role: str, text: str) -> list[dict[str, Any]]:
        return [{"role": role, "content": [{"type": "image"}] * (role == "user") + [{"type": "text", "text": text}]}]

    for number, row in enumerate(pyarrow.parquet.read_table(file).slice(0, count).to_pylist()):
        (picture := folder / f"{number}.png").write_bytes(row["image"]["bytes"])
        right, wrong = (
            f"There are {row['objects'] + off} objects, of which {row['yellow']} are yellow." for off in (0, 1)
        )
        sides = {"chosen": said("assistant", right), "rejected": said("assistant", wrong)}
        yield {"prompt": said("user", "Describe the objects in the three boxes."), "images": [str(picture)]} | sides
