"""`framework.Trainer`: the trainer as a script or a notebook opens it, from the command line's words."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import ClassVar

import torch
import torch.distributed as dist

from framework.cli import prepare_process
from framework.cli.compose import compose
from framework.config import Config
from framework.errors import UserError
from framework.system.libraries import quiet_weight_bars
from framework.system.process import RankEnv
from framework.system.terminal import Display
from framework.tasks.rank import build_mesh, connect, join, local_device
from framework.tasks.rendezvous import LOOPBACK, environment, hosted_store, joined, one_node
from framework.training import trainer
from framework.training.checks import check_trainer
from framework.training.engine import release_frozen
from framework.training.job import TrainerSpec
from framework.training.objective import Objective


class Trainer(trainer.Trainer):
    """A model to train with a loop of your own: alone in a notebook, or on every rank that torchrun or srun starts.

    with framework.Trainer("model.path=Qwen/Qwen3-8B", "sp=zigzag", "zero=stage3") as trainer:
        trainer.forward_backward(demos, loss="sft")
        trainer.forward_backward(pairs, loss="simpo", weight=0.5, beta=2.0)
        trainer.optim_step()
        trainer.export("model")
    """

    # A process has one default process group, which all of its trainers share.
    _connection: ClassVar[ExitStack] = ExitStack()
    _open: ClassVar[set["Trainer"]] = set()

    def __init__(self, *overrides: str) -> None:
        """Takes the command line's words. It needs no `data.path` or `train.steps`, and writes no run folder."""
        config, rank_env = _settings(overrides), RankEnv.find()
        prepare_process(config)
        spec = TrainerSpec.load(config, classifier=Objective.load(config.algo).scores)
        check_trainer(spec)
        quiet_weight_bars()
        try:
            if not dist.is_initialized():
                self._connect(config, rank_env)
            ranks = dist.get_world_size()
            if config.launcher.nproc is not None and ranks % config.launcher.nproc:
                raise UserError(
                    f"launcher.nproc={config.launcher.nproc}, but a script starts no ranks, and this one has {ranks}; "
                    f"run it as `torchrun --nproc-per-node {config.launcher.nproc} script.py`"
                )
            mesh = build_mesh(config, local_device())
            display, keep = Display(mesh.rank == 0), config.model.keep_attention
            # With no data there is no estimate of a GPU's memory, so there `auto` keeps none.
            keeping = range(sys.maxsize) if keep is True or (keep and mesh.device.type == "cpu") else ()
            super().__init__(spec, mesh, display.note, keeping=keeping)
        except BaseException:
            self._disconnect()
            raise
        self._open.add(self)
        display.note(f"trainer on {config.model.path}\n{self.summary()}")

    def __exit__(self, kind: object = None, *_: object) -> None:
        self._leave(failed=kind is not None and kind is not UserError)

    def close(self) -> None:
        """Frees the models, and stops the generator. Every rank calls it."""
        self._leave(failed=False)

    def _leave(self, failed: bool) -> None:
        """Closes the trainer. A rank that has failed waits for no other, since those may be inside a pass."""
        if self not in self._open:
            return
        self._open.remove(self)
        try:
            if together := not (failed or self._unusable):
                with self._agreeing("close"):
                    pass  # a rank that is making another call learns of it here
            super().close()
            if together:
                release_frozen(self.policy)
                self.mesh.close()
        finally:
            # A notebook keeps its variable, and the next trainer needs the room.
            for name in ("policy", "engine", "reference", "teachers", "worker", "_lagging"):
                vars(self).pop(name, None)
            gc.collect()
            torch.cuda.empty_cache()
            self._disconnect()

    @classmethod
    def _connect(cls, config: Config, rank_env: RankEnv | None) -> None:
        if rank_env is None:
            port = cls._connection.enter_context(hosted_store(LOOPBACK))
            cls._connection.enter_context(environment(one_node(1, port)))
        else:
            cls._connection.enter_context(joined(config, rank_env, Path(config.run.dir or ".")))
        connect(config, join(config))
        cls._connection.callback(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        atexit.register(cls._connection.close)

    @classmethod
    def _disconnect(cls) -> None:
        """Gives a lone process back as it was. Several ranks stay connected, since they could not safely meet anew."""
        if not cls._open and os.environ.get("WORLD_SIZE") == "1":
            cls._connection.close()


def _settings(overrides: Sequence[str]) -> Config:
    """The config of these words. Raises UserError for those that would change a run, but not a script."""
    if not all(isinstance(word, str) for word in overrides):
        raise UserError('Trainer takes the command line\'s words, each as text: Trainer("model.path=...", "sp=zigzag")')
    # Without some data.path, the defaults would be those of the generated task.
    config = compose(["data.path=script", *overrides])
    given = {word.lstrip("+").partition("=")[0].partition(".")[0] for word in overrides}
    scheduled = "schedule" in given and (config.schedule.name != "constant" or config.schedule.warmup)
    unread = {
        "schedule": scheduled and "give each step's rate to optim_step(lr=)",
        "env": config.env.episodes and "`sample` draws single turns; train an agent with framework.run",
        "callbacks": config.callbacks.names and "call them from your loop",
        "algo.also": config.algo.also and "call forward_backward for each loss",
        "algo.extra_samples": config.algo.extra_samples and "add them to the rows of forward_backward",
        "reference=cached": config.reference.name == "cached" and "it does not know the rows ahead; use live",
        "run.resume_from": config.run.resume_from and "call load(path)",
        "task": config.task.name != "train" and "use framework.run",
    }
    for key in filter(unread.get, unread):
        raise UserError(f"{key} is set, but a Trainer would not read it: {unread[key]}")
    return config
