"""The layouts that are worth trying on some hardware, each with its estimate, and the best of them."""

import math
import os
import sys
import textwrap
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from framework.config import dotted
from framework.errors import first_line
from framework.model.loading import resolve_dtype
from framework.parallel.mesh import Mesh, on_first
from framework.planning import speed
from framework.planning.memory import PARTS, STATE, Memory, gib, peak_memory
from framework.planning.speed import Speed, step_speed
from framework.planning.workload import USABLE_SHARE, Hardware, Setup, Workload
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
        return self.memory.peak <= USABLE_SHARE * self.setup.hardware.gpu_bytes


def layouts(setup: Setup) -> list[Layout]:
    """Each SP variant and ZeRO stage without offloading; and with the savings that make it fit, or faster."""
    stages = [stage for stage in range(4) if _allowed(setup, stage)]
    found = []
    for sp in _sp_choices(setup):
        for stage in stages:
            settings = {**sp, "zero.stage": stage, **_NO_OFFLOADING}
            found.append(plain := _layout(setup, settings))
            if not plain.fits:
                thrifty = _thrifty(setup, settings, plain)
                found += [thrifty] * (thrifty is not plain and (thrifty.fits or stage == stages[-1]))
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


def _allowed(setup: Setup, stage: int) -> bool:
    return not ((stage == 0 and setup.itemsize < 4) or (stage == 3 and setup.config.peft.name == "qlora"))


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


def _thrifty(setup: Setup, settings: Settings, plain: Layout) -> Layout:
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
    overrides = _overrides(settings, dotted(setup.config.to_dict()), setup.hardware)
    memory = peak_memory(laid_out)
    return Layout(overrides, laid_out, memory, step_speed(laid_out, memory.keeping))


def _overrides(settings: Settings, given: Settings, hardware: Hardware) -> tuple[str, ...]:
    """The options, the ranks, and each key that the user's own command sets otherwise."""
    options = f"sp={settings['sp.name']}", f"zero=stage{settings['zero.stage']}"
    ranks = {"launcher.nproc": hardware.gpus // hardware.nodes, "launcher.nodes": hardware.nodes}
    keys = {key: value for key, value in {**settings, **ranks}.items() if key not in ("sp.name", "zero.stage")}
    spelt = {True: "true", False: "false", None: "null"}
    return options + tuple(
        f"{key}={spelt[value] if value is None or isinstance(value, bool) else value}"
        for key, value in keys.items()
        if value != given[key] or (key == "sp.degree" and value)
    )


_MOST_LINES = 16


def describe(setup: Setup, layouts: Sequence[Layout], chosen: Layout | None) -> Iterator[str]:
    """The lines to print. Layouts that fit come first, the fastest on top; the others follow, the smallest first."""
    config, hardware, shape = setup.config, setup.hardware, setup.shape
    dtype = "bfloat16" if setup.itemsize < 4 else "float32"
    yield (
        f"{config.algo.loss or config.algo.name} on {config.model.path}: {shape.parameters / 1e9:.3g}B parameters, "
        f"{sum(shape.trained) / shape.parameters:.2%} of them trained, in {dtype}"
    )
    yield f"A step has a batch of {config.train.batch_size}: {setup.workload.description}."
    yield (
        f"On {hardware}, a rank's tensors may take {gib(USABLE_SHARE * hardware.gpu_bytes)}. "
        "Sizes are GiB for one rank, and all figures are calculated."
    )
    yield ""
    ordered = sorted(layouts, key=lambda x: (x is not chosen, not x.fits, x.speed.seconds if x.fits else x.memory.peak))
    yield from _aligned(ordered[:_MOST_LINES], chosen)
    if len(ordered) > _MOST_LINES:
        yield f"  and {len(ordered) - _MOST_LINES} more, of which {sum(x.fits for x in ordered[_MOST_LINES:])} fit"
    yield ""
    yield "`state` is weights, gradients and optimizer; `host` is offloaded; `SP` and `ZeRO` are sent in a step."
    generation = " They leave out generation." * setup.workload.objective.online
    yield textwrap.fill(f"Step times assume {speed.ASSUMPTIONS}.{generation}", 110)


def _aligned(layouts: Sequence[Layout], chosen: Layout | None) -> Iterator[str]:
    parts = [name for name in PARTS if name not in STATE and any(layout.memory.parts[name] for layout in layouts)]
    rows = [["", "peak", "state", *parts, "host", "SP", "ZeRO", "step, s", "layout"]]
    for layout in layouts:
        memory, pace = layout.memory, layout.speed
        sizes = memory.peak, memory.state, *map(memory.parts.get, parts), memory.host, pace.sp_bytes, pace.zero_bytes
        mark = "*" if layout is chosen else "fits" if layout.fits else "no"
        settings = " ".join(text for text in layout.overrides if not text.startswith("launcher."))
        rows.append([mark, *(gib(size or 0.0) for size in sizes), f"{pace.seconds:,.1f}", settings])
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    for *figures, settings in rows:
        yield "  ".join([*map(str.rjust, figures, widths), settings])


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
