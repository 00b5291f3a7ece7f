"""All that an estimate is made from: a model, a workload, hardware, and a config that gives the layout."""

from dataclasses import dataclass
from functools import cached_property

import torch
from transformers import AutoConfig, AutoModel

from framework.config import Config
from framework.config.model import PeftConfig
from framework.hooks import plugin_models
from framework.job import teacher_sources
from framework.model.source import ModelSource
from framework.planning.shape import ModelShape
from framework.planning.workload import DealtStep, Workload

# The rest of a GPU goes to CUDA's context, NCCL's buffers and the gaps in the allocator's pool.
USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Hardware:
    """The GPUs of a run, with one rank on each."""

    gpus: int
    gpus_per_node: int
    gpu_bytes: float

    def __str__(self) -> str:
        return f"{self.gpus} GPU{'s' * (self.gpus > 1)} of {self.gpu_bytes / 2**30:.3g} GiB"

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.gpus_per_node)


@dataclass(frozen=True)
class Setup:
    """One run in one layout."""

    config: Config
    hardware: Hardware
    workload: Workload
    shape: ModelShape
    reference: ModelShape | None  # a second model that is loaded to score with, if there is one
    plugin_parameters: int  # of the models that rewards and the back end load
    itemsize: int  # bytes of one number in the model's dtype
    teachers: tuple[ModelShape, ...] = ()

    @classmethod
    def of(
        cls,
        config: Config,
        hardware: Hardware,
        workload: Workload,
        source: ModelSource,
        dtype: torch.dtype,
        added_tokens: bool = False,
    ) -> "Setup":
        objective, path = workload.objective, config.reference.path
        shape, reference = ModelShape.of(source, config.peft, added_tokens), None
        if objective.reference and path is not None:
            reference = ModelShape.of(ModelSource.describe(config.model, path, "reference.path"), PeftConfig())
        elif objective.reference and not config.reference_in_policy and config.reference_is_live(objective.online):
            reference = shape
        others = sum(map(_parameters, plugin_models(config).values())) if objective.online else 0
        teachers = tuple(ModelShape.of(teacher, PeftConfig()) for teacher in teacher_sources(config).values())
        return cls(config, hardware, workload, shape, reference, others, dtype.itemsize, teachers)

    @property
    def teacher_itemsize(self) -> int:
        dtype = self.config.teacher.dtype
        return self.itemsize if dtype == "auto" else int(getattr(torch, dtype).itemsize)

    @property
    def degree(self) -> int:
        return self.config.sp.degrees(self.hardware.gpus)[0]

    @property
    def ulysses_degree(self) -> int:
        return self.config.sp.degrees(self.hardware.gpus)[1]

    @property
    def live_reference(self) -> bool:
        """Whether the reference scores each step as it comes."""
        return self.workload.objective.reference and self.config.reference_is_live(self.workload.objective.online)

    @property
    def scoring_passes(self) -> float:
        """Forward passes without gradient over each step's rows: the reference's, the old policy's and a teacher's."""
        algo, objective = self.config.algo, self.workload.objective
        rescored = objective.online and (algo.steps_per_generation > 1 or objective.sample_kl)
        taught = max((teacher.parameters / self.shape.parameters for teacher in self.teachers), default=0)
        return self.live_reference + rescored + taught

    @cached_property
    def dealt(self) -> DealtStep:
        return self.workload.dealt(self.config, self.degree, self.hardware.gpus // self.degree, self.shape.hidden)


def _parameters(path: str) -> int:
    with torch.device("meta"):
        return int(AutoModel.from_config(AutoConfig.from_pretrained(path)).num_parameters())
