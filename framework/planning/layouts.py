"""The layouts that are worth trying on some hardware, each with its estimate, and the best of them.

`task=plan` lists them. A real run on GPUs makes the same estimate: to decide how much attention it has room to keep,
to warn before it loads weights, and to name a layout that needs less if its memory runs out.
"""

import itertools
import json
import math
import os
import sys
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch

from framework.errors import first_line
from framework.model.loading import resolve_dtype
from framework.parallel.mesh import Mesh, on_first
from framework.planning.memory import Memory, gib, peak_memory
from framework.planning.speed import Speed, step_speed
from framework.planning.workload import USABLE_SHARE, Hardware, Setup
from framework.training.job import Job

Settings = Mapping[str, Any]  # under dotted keys

_OFFLOADS = ("zero.offload_optimizer", "zero.offload_params", "model.offload_activations")
_NODE_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_SHARE = "train.micro_tokens"
_SHARES = tuple(2**power for power in range(10, 18))
_MOST_EXAMPLES = 16  # of the largest in an SP group's pack. With more, a lower degree does as well at the same share
_HALVINGS = 4  # of the gap between a share that fits and one that does not
_ALIKE = 1.03  # the ratio of step times that the estimate cannot tell apart


@dataclass(frozen=True, eq=False)
class Layout:
    """One way to spread a run over its GPUs, with what it would need."""

    given: Setup  # as the user's own command has it
    settings: Settings

    def but(self, settings: Settings) -> "Layout":
        return Layout(self.given, {**self.settings, **settings})

    @cached_property
    def setup(self) -> Setup:
        groups: dict[str, dict[str, Any]] = {}
        for key, value in self.settings.items():
            group, _, name = key.partition(".")
            groups.setdefault(group, {})[name] = value
        sections = {group: replace(getattr(self.given.config, group), **values) for group, values in groups.items()}
        return replace(self.given, config=replace(self.given.config, **sections))

    @cached_property
    def memory(self) -> Memory:
        return peak_memory(self.setup)

    @cached_property
    def speed(self) -> Speed:
        return step_speed(self.setup, self.memory.keeping)

    @cached_property
    def least_seconds(self) -> float:
        """The step's time if there were room to keep all attention."""
        return step_speed(self.setup, range(len(self.setup.shape.layers))).seconds

    @property
    def fits(self) -> bool:
        return self.memory.peak <= self.setup.hardware.usable_bytes

    @cached_property
    def overrides(self) -> tuple[str, ...]:
        """For the command line: the options, the ranks, and each key that the user's own command sets otherwise."""
        config, hardware = self.given.config, self.given.hardware
        keys = {**self.settings, "launcher.nproc": hardware.gpus // hardware.nodes, "launcher.nodes": hardware.nodes}
        options = f"sp={keys.pop('sp.name')}", f"zero=stage{keys.pop('zero.stage')}"
        changed = (
            (k, value) for k, value in keys.items() if value != attrgetter(k)(config) or (k == "sp.degree" and value)
        )
        return *options, *(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changed)

    def __str__(self) -> str:
        return " ".join(text for text in self.overrides if not text.startswith("launcher."))


def layouts(setup: Setup, keeping: Sequence[str | bool] = ("auto", True)) -> list[Layout]:
    """Each SP variant and ZeRO stage, twice: as given but without offloading, and at its best.

    `keeping` has the values of `model.keep_attention` to try, with the most frugal first.
    """
    # Stage 0 has no bfloat16, and stage 3 no four-bit weights.
    stages = range(0 if setup.itemsize == 4 else 1, 3 if setup.config.peft.name == "qlora" else 4)
    bases = ({**sp, "zero.stage": stage} for sp in _sp_choices(setup) for stage in stages)
    searches = [_Search(Layout(setup, base | dict.fromkeys(_OFFLOADS, False)), keeping) for base in bases]
    # Each further pack size is a run of the packer, so only a search that could still win gets any.
    for search in sorted(searches, key=lambda search: search.fastest):
        search.refine(min(other.fastest for other in searches))
    found: list[Layout] = []
    for search in searches:
        last = search.plain.setup.config.zero.stage == stages[-1]
        found += dict.fromkeys([search.plain, best(search.tried) or (search.frugal if last else search.plain)])
    return found


def best(candidates: Sequence[Layout]) -> Layout | None:
    """The fastest layout that fits. Of those that are alike: one that offloads nothing, the simplest, the smallest."""

    def burden(layout: Layout) -> tuple[float, ...]:
        changes = sum(text.startswith(("model.", "train.", "sp=adaptive")) for text in layout.overrides)
        return layout.memory.host > 0, changes, layout.memory.needed

    fitting = [layout for layout in candidates if layout.fits]
    fastest = min((layout.speed.seconds for layout in fitting), default=0.0)
    return min((layout for layout in fitting if layout.speed.seconds <= _ALIKE * fastest), key=burden, default=None)


class _Search:
    """Tries the pack sizes and the savings of memory, under one SP variant and ZeRO stage."""

    def __init__(self, plain: Layout, keeping: Sequence[str | bool]) -> None:
        self.plain, self.tried, self.fastest = plain, list[Layout](), math.inf
        self._gaps: list[tuple[Layout, Layout]] = []  # the same savings with a share that fits, and one too large
        self._try(plain)
        savings = list(_savings(plain.setup, keeping))
        self.frugal = plain.but(savings[-1] | {_SHARE: _SHARES[0]})
        if not (plain.fits or self.frugal.fits):
            return
        shares = _shares(plain)
        for saving in savings:
            larger = None
            for layout in (plain.but(saving | {_SHARE: share}) for share in shares):
                # Smaller packs are slower still. Without checkpointing they may not be, as their MLPs run whole.
                if saving["model.gradient_checkpointing"] and layout.least_seconds > _ALIKE * self.fastest:
                    break
                if self._try(layout) and larger is not None and not larger.fits:
                    self._gaps.append((layout, larger))
                larger = layout

    def refine(self, to_beat: float) -> None:
        """Looks for the largest share that fits in each gap, for as long as that could be faster than `to_beat`."""
        for small, large in self._gaps:
            for _ in range(_HALVINGS):
                if 1.01 * large.least_seconds < min(to_beat, self.fastest):
                    middle = small.but({_SHARE: (small.setup.share + large.setup.share) // 128 * 64})
                    small, large = (middle, large) if self._try(middle) else (small, middle)

    def _try(self, layout: Layout) -> bool:
        if layout.fits:
            self.tried.append(layout)
            self.fastest = min(self.fastest, layout.speed.seconds)
        return layout.fits


def _savings(setup: Setup, keeping: Sequence[str | bool]) -> Iterator[dict[str, Any]]:
    """The ways to hold activations and state, from the fastest to the most frugal."""
    stage, both = setup.config.zero.stage, (False, True)
    for params, optimizer in itertools.product(both[: 1 + (stage == 3)], both[: 1 + (stage > 0)]):
        state = {"zero.offload_optimizer": optimizer, "zero.offload_params": params}
        yield state | {"model.gradient_checkpointing": False}
        for offload, keep in itertools.product(both, reversed(keeping)) if setup.shape.checkpointable else ():
            kept = {"model.keep_attention": keep, "model.offload_activations": offload}
            yield state | {"model.gradient_checkpointing": True} | kept


def _shares(plain: Layout) -> list[int | None]:
    """The values of `train.micro_tokens` that pack a step in different ways, the user's too, largest first."""

    def outline(layout: Layout) -> Hashable:
        return tuple(part.step.outline for part in layout.setup.parts)

    found, degree = {}, plain.setup.degree
    largest = max(max(part.workload.heaviest_tokens) for part in plain.setup.parts)
    for share in _SHARES:
        if degree > 1 and share * degree > _MOST_EXAMPLES * largest:
            break
        layout = plain.but({_SHARE: share})
        found[outline(layout)] = layout
        if all(part.step.one_round for part in layout.setup.parts):
            break
    found[outline(plain)] = plain
    return [x.setup.config.train.micro_tokens for x in sorted(found.values(), key=lambda x: -x.setup.share)]


def on_more_gpus(setup: Setup) -> Layout | None:
    """The best layout on the fewest such GPUs that are enough, in whole nodes once there is more than one."""
    hardware = setup.hardware
    counts = [*range(1, hardware.gpus_per_node + 1), *(nodes * hardware.gpus_per_node for nodes in _NODE_COUNTS)]
    for gpus in (count for count in counts if count > hardware.gpus):
        if chosen := best(layouts(replace(setup, hardware=replace(hardware, gpus=gpus)))):
            return chosen
    return None


def _sp_choices(setup: Setup) -> Iterator[Settings]:
    """At each degree: zigzag, adaptive, Ulysses, and hybrid with each width of Ulysses that stays inside a node."""
    hardware, heads = setup.hardware, 1 if setup.shape.selects_keys else setup.shape.heads
    choices: list[tuple[str, int | None, int | None]] = [("none", None, None)]
    for degree in (n for n in range(2, hardware.gpus + 1) if hardware.gpus % n == 0):
        choices += [(name, degree, None) for name in ("zigzag", "adaptive", *["ulysses"] * (degree <= heads))]
        widths = range(2, min(degree - 1, heads, hardware.gpus_per_node) + 1)
        choices += [("hybrid", degree, width) for width in widths if degree % width == 0]
    for name, ranks, width in choices:
        yield {"sp.name": name, "sp.degree": ranks, "sp.ulysses_degree": width, "sp.backend": "native"}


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

    def with_room() -> tuple[int, ...]:
        try:  # only the length limit bounds what an episode's tools add
            return peak_memory(
                _running_setup(job, mesh, job.max_length if job.plays.widest.env.episodes else None)
            ).keeping
        except Exception:  # `watching_memory` has said so
            return ()

    return on_first(mesh.world, with_room)


def _running_setup(job: Job, mesh: Mesh, sample_tokens: int | None = None) -> Setup:
    """The job as it is laid out on these ranks' GPUs."""
    ranks, config = mesh.world.size, job.config
    memory = torch.cuda.get_device_properties(mesh.device).total_memory
    hardware = Hardware(ranks, int(os.environ.get("LOCAL_WORLD_SIZE") or ranks), memory, config.task.network_gbps)
    return Setup.of_job(job, hardware, resolve_dtype(config.model, mesh.device), sample_tokens)


def _advice(setup: Setup) -> str:
    """Where a rank's memory goes, and the settings that need less."""
    memory, gpu = peak_memory(setup), setup.hardware.gpu_bytes
    parts = sorted(memory.parts.items(), key=lambda part: -part[1])
    largest = ", ".join(f"{name} {gib(size)}" for name, size in parts if size >= 0.05 * memory.peak)
    said = f"a rank is estimated to need {gib(memory.peak)} of its GPU's {gib(gpu)} GiB ({largest})"
    # If the run has failed although it seemed to fit, only a layout with clearly more room is worth a try.
    smaller = replace(setup.hardware, usable_share=min(USABLE_SHARE, 0.85 * memory.peak / gpu))
    if (chosen := best(layouts(replace(setup, hardware=smaller), keeping=(False,)))) is None:
        return f"{said}, and no layout on these GPUs has room; use peft=lora, lower data.max_length, or see task=plan"
    return f"{said}; `{chosen}` would need {gib(chosen.memory.peak)} GiB for the same update, and task=plan lists more"
