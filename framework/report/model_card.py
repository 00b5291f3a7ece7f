"""The README.md of a trained model: what it was made from, and the command that makes it again."""

import re
import shlex

import yaml

from framework.config import Config
from framework.config.command import overrides_for
from framework.data.read.paths import is_hub_id
from framework.job import Job
from framework.model.export import adapter_loading, saves_adapter
from framework.report.sharing import shared_settings
from framework.system.redaction import redacted

CARD = "README.md"


def model_card(job: Job, steps: int) -> str:
    """The card, with the metadata that the Hugging Face hub reads."""
    config, rows = job.config, job.splits.train
    sources = [summary.name for summary in rows.summaries]
    paths = [config.data.path] if isinstance(config.data.path, str) else config.data.path or []
    metadata = {
        # The hub refuses a card whose base model or data set is not one of its ids.
        "base_model": list(filter(is_hub_id, [config.model.path])),
        "datasets": list(filter(is_hub_id, (path if isinstance(path, str) else path.path for path in paths))),
        "tags": ["longrein", config.algo.name, *config.run.tags],
    }
    heading = yaml.safe_dump({key: value for key, value in metadata.items() if value}, allow_unicode=True)
    words = overrides_for(Config.from_dict(shared_settings(config.to_dict())))
    command = shlex.join(["python", "-m", "framework", *words])
    loading = ""
    if saves_adapter(job.source, config.peft):
        code = adapter_loading("path/to/this/folder")
        loading = f"It is a LoRA adapter. Load it with its own stop tokens:\n\n```python\n{code}\n```\n\n"
    fence = _ticks(command, least=3)
    return redacted(
        f"---\n{heading}---\n\n"
        f"# Model card\n\n"
        f"This is {_code(config.model.pinned_path)} after training with Longrein.\n\n{loading}"
        f"- Objective: {_code(config.algo.loss or config.algo.name)}\n"
        f"- Data: {', '.join(map(_code, sources))}\n"
        f"- Examples: {len(rows):,}\n"
        f"- Steps: {steps:,}\n\n"
        f"{fence}bash\n{command}\n{fence}\n"
    )


def _code(text: str) -> str:
    """Markdown that shows `text` as it is."""
    ticks, text = _ticks(text, least=1), " ".join(text.split())
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _ticks(text: str, least: int) -> str:
    """A run of backticks that is longer than any in `text`."""
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))
