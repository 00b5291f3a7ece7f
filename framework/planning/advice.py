"""The estimate for a real run on GPUs: a warning, the attention that there is room to keep, and advice on failure."""

import os
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch

from framework.distributed.agreement import on_first
from framework.distributed.mesh import Mesh
from framework.errors import first_line
from framework.job import Job
from framework.model.loading import resolve_dtype
from framework.planning.layouts import best, layouts
from framework.planning.memory import gib, peak_memory
from framework.planning.setup import USABLE_SHARE, Hardware, Setup
from framework.planning.workload import Workload


@contextmanager
def watching_memory(job: Job, mesh: Mesh, note: Callable[[str], None]) -> Iterator[None]:
    """Warns on rank 0 if the run is not expected to fit, and adds advice to an error for lack of memory inside."""
    if mesh.rank == 0:
        try:
            setup = _running_setup(job, mesh)
            if peak_memory(setup).peak > USABLE_SHARE * setup.hardware.gpu_bytes:
                note(f"warning: this run may not fit: {_advice(setup)}")
        except Exception as error:  # a family that the estimate does not understand may still train
            note(f"warning: this run's memory cannot be estimated ({first_line(error)})")
    try:
        yield
    except torch.OutOfMemoryError as error:
        with suppress(Exception):
            error.add_note(_advice(_running_setup(job, mesh)))
        raise


def keeping_layers(job: Job, mesh: Mesh) -> Container[int]:
    """The layers that keep their attention's result across checkpointing. Collective, since all ranks must agree.

    A CPU's memory is not estimated, so there `auto` keeps them all.
    """
    model = job.config.model
    if not (model.gradient_checkpointing and model.keep_attention):
        return ()
    if model.keep_attention is True or mesh.device.type != "cuda":
        return range(sys.maxsize)

    def with_room() -> tuple[int, ...]:
        try:  # only the length limit bounds what an episode's tools add
            return peak_memory(_running_setup(job, mesh, job.max_length if job.config.env.episodes else None)).keeping
        except Exception:  # `watching_memory` has said so
            return ()

    return on_first(mesh.world, with_room)


def _running_setup(job: Job, mesh: Mesh, sample_tokens: int | None = None) -> Setup:
    """The job as it is laid out on these ranks' GPUs."""
    ranks, config = mesh.world.size, job.config
    memory = torch.cuda.get_device_properties(mesh.device).total_memory
    hardware = Hardware(ranks, int(os.environ.get("LOCAL_WORLD_SIZE") or ranks), memory)
    dtype, added_tokens = resolve_dtype(config.model, mesh.device), bool(job.vocabulary.added_ids)
    return Setup.of(config, hardware, Workload.of_data(job, sample_tokens), job.source, dtype, added_tokens)


def _advice(setup: Setup) -> str:
    """Where a rank's memory goes, and the settings that need less."""
    memory, gpu = peak_memory(setup), setup.hardware.gpu_bytes
    parts = sorted(memory.parts.items(), key=lambda part: -part[1])
    largest = ", ".join(f"{name} {gib(size)}" for name, size in parts if size >= 0.05 * memory.peak)
    said = f"a rank is estimated to need {gib(memory.peak)} of its GPU's {gib(gpu)} GiB ({largest})"
    if memory.optional > 0.05 * memory.peak:
        return f"{said}; `model.keep_attention=false` would need {gib(memory.needed)} GiB for the same update"
    setup = replace(setup, config=replace(setup.config, model=replace(setup.config.model, keep_attention=False)))

    # If the run has failed although it seemed to fit, only a layout with clearly more room is worth a try.
    smaller = [layout for layout in layouts(setup) if layout.memory.peak <= 0.85 * memory.peak]
    if (chosen := best(smaller)) is None:
        return (
            f"{said}, and no layout on these GPUs has room; use peft=lora or a lower data.max_length, or see task=plan"
        )
    overrides = " ".join(text for text in chosen.overrides if not text.startswith("launcher."))
    overrides += " model.keep_attention=false" * chosen.setup.config.model.gradient_checkpointing
    return (
        f"{said}; `{overrides}` would need {gib(chosen.memory.peak)} GiB for the same update, and task=plan lists more"
    )
