"""`logger=tensorboard`."""

from collections.abc import Mapping

import yaml

from framework.plugin import require
from framework.report.tracking import TrackedRun

require("tensorboard", "tensorboard", "logger=tensorboard")


class TensorBoard:
    """Writes the config and the metrics as event files in the run's folder."""

    def __init__(self, run: TrackedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.first_step, flush_secs=10)
        # Text is shown as Markdown, in which an indented block stays as it is.
        lines = yaml.safe_dump(dict(run.config), sort_keys=False).splitlines()
        self._writer.add_text("config", "\n".join(f"    {line}" for line in lines), run.first_step)

    def log(self, step: int, metrics: Mapping[str, float], rollouts: object) -> None:
        for name, value in metrics.items():
            if name != "step":
                self._writer.add_scalar(name, value, step)

    def close(self, failed: bool) -> None:
        self._writer.close()
