"""The layouts that are worth trying on some hardware, each with its estimate, and the best of them.

`task=plan` lists them. A real run on GPUs makes the same estimate: to decide how much attention it has room to keep,
to warn before it loads weights, and to name a layout that needs less if its memory runs out.
"""

import json
import math
import os
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from framework.config import dotted
from framework.errors import first_line
from framework.model.loading import resolve_dtype
from framework.parallel.mesh import Mesh, on_first
from framework.planning.memory import Memory, gib, peak_memory
from framework.planning.speed import Speed, step_speed
from framework.planning.workload import Hardware, Setup, Workload
from framework.training.job import Job

Settings = Mapping[str, Any]  # under dotted keys

_NO_OFFLOADING = dict.fromkeys(("zero.offload_optimizer", "zero.offload_params", "model.offload_activations"), False)
_NODE_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_SMALLER_SHARES = (4096, 1024)  # of a pack, for train.micro_tokens
_ALIKE = 1.03  # the ratio of step times that the estimate cannot tell apart


@dataclass(frozen=True)
class Layout:
    """One way to spread a run over its GPUs, with what it would need."""

    overrides: tuple[str, ...]  # for the command line
    setup: Setup
    memory: Memory
    speed: Speed

    @property
    def fits(self) -> bool:
        return self.memory.peak <= self.setup.hardware.usable_bytes

    def __str__(self) -> str:
        return " ".join(text for text in self.overrides if not text.startswith("launcher."))


def layouts(setup: Setup) -> list[Layout]:
    """Each SP variant and ZeRO stage without offloading; and with the savings that make it fit, or faster."""
    # Stage 0 has no bfloat16, and stage 3 no four-bit weights.
    stages = range(0 if setup.itemsize == 4 else 1, 3 if setup.config.peft.name == "qlora" else 4)
    found = []
    for sp in _sp_choices(setup):
        for stage in stages:
            settings = {**sp, "zero.stage": stage, **_NO_OFFLOADING}
            found.append(plain := _layout(setup, settings))
            if not plain.fits:
                saving = _with_savings(setup, settings, plain)
                found += [saving] * (saving is not plain and (saving.fits or stage == stages[-1]))
            elif _repeats_attention(plain):  # offloading makes room to keep it
                roomy = _layout(setup, settings | {"model.offload_activations": True})
                found += [roomy] * (_ALIKE * roomy.speed.seconds < plain.speed.seconds)
    return found


def best(candidates: Sequence[Layout]) -> Layout | None:
    """The fastest layout that fits. Of those that are alike, one that offloads nothing, and has the most room."""
    fitting = [layout for layout in candidates if layout.fits]
    fastest = min((layout.speed.seconds for layout in fitting), default=0.0)
    close = [layout for layout in fitting if layout.speed.seconds <= _ALIKE * fastest]
    return min(close, key=lambda layout: (layout.memory.host > 0, layout.memory.needed), default=None)


def on_more_gpus(setup: Setup) -> Layout | None:
    """The best layout on the fewest such GPUs that are enough, in whole nodes once there is more than one."""
    hardware = setup.hardware
    counts = [*range(1, hardware.gpus_per_node + 1), *(nodes * hardware.gpus_per_node for nodes in _NODE_COUNTS)]
    for gpus in (count for count in counts if count > hardware.gpus):
        if chosen := best(layouts(replace(setup, hardware=replace(hardware, gpus=gpus)))):
            return chosen
    return None


def _repeats_attention(layout: Layout) -> bool:
    attending = sum(layer.attends for layer in layout.setup.shape.layers)
    return layout.setup.config.model.gradient_checkpointing and len(layout.memory.keeping) < attending


def _sp_choices(setup: Setup) -> Iterator[Settings]:
    """Zigzag at each degree, and Ulysses inside a node as far as the heads divide."""
    hardware = setup.hardware
    yield {"sp.name": "none", "sp.degree": None, "sp.ulysses_degree": None, "sp.backend": "native"}
    for degree in (n for n in range(2, hardware.gpus + 1) if hardware.gpus % n == 0):
        yield {"sp.name": "zigzag", "sp.degree": degree, "sp.ulysses_degree": None}
        heads = 1 if setup.shape.selects_keys else setup.shape.heads
        width = math.gcd(degree, heads, min(hardware.gpus, hardware.gpus_per_node))
        native = {"sp.degree": degree, "sp.backend": "native"}
        if width == degree:
            yield {"sp.name": "ulysses", "sp.ulysses_degree": None} | native
        elif width > 1 and degree > hardware.gpus_per_node:
            yield {"sp.name": "hybrid", "sp.ulysses_degree": width} | native


def _with_savings(setup: Setup, settings: Settings, plain: Layout) -> Layout:
    """The layout with just the savings that make it fit, or else with all that help."""
    stage, checkpointed = settings["zero.stage"], {"model.gradient_checkpointing": True}
    savings: list[Settings] = [
        *({"train.micro_tokens": tokens} for tokens in _SMALLER_SHARES),
        checkpointed,
        checkpointed | {"model.offload_activations": True},
        {"zero.offload_optimizer": stage > 0},
        {"zero.offload_params": stage == 3},
    ]

    def saving(taken: Sequence[Settings]) -> Layout:
        return _layout(setup, {key: value for part in (settings, *taken) for key, value in part.items()})

    least, taken = plain, list[Settings]()
    for more in savings:
        if not least.fits and (layout := saving([*taken, more])).memory.needed < 0.99 * least.memory.needed:
            least, taken = layout, [*taken, more]
    for earlier in taken[-2::-1] if least.fits else ():  # the last one may have made these needless
        if (layout := saving(others := [one for one in taken if one is not earlier])).fits:
            least, taken = layout, others
    return least


def _layout(setup: Setup, settings: Settings) -> Layout:
    groups: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        group, _, name = key.partition(".")
        groups.setdefault(group, {})[name] = value
    sections = {group: replace(getattr(setup.config, group), **values) for group, values in groups.items()}
    laid_out = replace(setup, config=replace(setup.config, **sections))
    memory = peak_memory(laid_out)
    return Layout(_overrides(setup, settings), laid_out, memory, step_speed(laid_out, memory.keeping))


def _overrides(setup: Setup, settings: Settings) -> tuple[str, ...]:
    """The options, the ranks, and each key that the user's own command sets otherwise."""
    given, hardware = dotted(setup.config.to_dict()), setup.hardware
    keys = {**settings, "launcher.nproc": hardware.gpus // hardware.nodes, "launcher.nodes": hardware.nodes}
    options = f"sp={keys.pop('sp.name')}", f"zero=stage{keys.pop('zero.stage')}"
    changed = ((key, value) for key, value in keys.items() if value != given[key] or (key == "sp.degree" and value))
    return *options, *(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changed)


@contextmanager
def watching_memory(job: Job, mesh: Mesh, note: Callable[[str], None]) -> Iterator[None]:
    """Warns on rank 0 if the run is not expected to fit, and adds advice to an error for lack of memory inside."""
    if mesh.rank == 0:
        try:
            setup = _running_setup(job, mesh)
            if peak_memory(setup).peak > setup.hardware.usable_bytes:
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
    if job.splits.streamed:  # a later row may be far longer than those that the estimate would go by
        return ()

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
        return f"{said}, and no layout on these GPUs has room; use peft=lora, lower data.max_length, or see task=plan"
    overrides = str(chosen) + " model.keep_attention=false" * chosen.setup.config.model.gradient_checkpointing
    return (
        f"{said}; `{overrides}` would need {gib(chosen.memory.peak)} GiB for the same update, and task=plan lists more"
    )
