"""`task=plan`: which layouts would fit on some GPUs, and how fast each would be. It needs no GPU and no weights."""

import json
import shlex
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from framework.config import Config
from framework.config.plays import Plays
from framework.errors import UserError
from framework.planning.layouts import Layout, best, layouts, on_more_gpus
from framework.planning.memory import PARTS, STATE, gib
from framework.planning.speed import assumptions
from framework.planning.workload import USABLE_SHARE, Hardware, Setup, Workload
from framework.report.run_folder import RunFolder
from framework.system.terminal import printable, say
from framework.training.job import load_job, policy_source


def run(config: Config) -> dict[str, Any]:
    setup = planned_setup(config)
    found = layouts(setup)
    chosen = best(found)
    plan = {"layouts": [_entry(layout) for layout in found], "chosen": chosen and _entry(chosen)}
    ending = _command(chosen, "To train in the layout marked *") if chosen else _shortfall(setup, found)
    with RunFolder(config.run_dir).replacing("plan.json") as file:
        file.write(json.dumps(plan, indent=1) + "\n")
    saved = f"Every layout is in {config.run_dir / 'plan.json'}."
    print(printable("\n".join([*_describe(setup, found, chosen), saved, "", ending])))
    return plan


def planned_setup(config: Config) -> Setup:
    """The run that `config` describes, on the hardware that the keys of `task` do."""
    task, tokens = config.task, config.task.tokens
    gpus = task.gpus or task.gpus_per_node
    if gpus > task.gpus_per_node and gpus % task.gpus_per_node:
        raise UserError(f"task.gpus={gpus} is no whole number of nodes of {task.gpus_per_node}; set task.gpus_per_node")
    hardware = Hardware(gpus, task.gpus_per_node, task.gpu_memory_gib * 2**30, task.network_gbps)
    dtype = torch.float32 if config.model.dtype == "float32" else torch.bfloat16
    if tokens is None:
        if config.data.path is None:
            raise UserError("task=plan needs to know how long the sequences are; set data.path or task.tokens")
        return Setup.of_job(load_job(config), hardware, dtype)
    workload = Workload.of_length(tokens, config)
    source = policy_source(config, workload.objective.scores)
    if tokens > (config.data.max_length or source.context or tokens):
        say(f"warning: rows of {tokens:,} tokens would be dropped; set data.max_length, and see to the model's RoPE")
    plays = Plays.of(config, workload.objective.online)
    return Setup.of(plays, hardware, workload, source, dtype, bool(config.data.special_tokens))


def _describe(setup: Setup, found: Sequence[Layout], chosen: Layout | None) -> Iterator[str]:
    """The lines to print. Each SP variant and ZeRO stage gets its fastest layout that fits, or else its smallest."""
    config, hardware, shape = setup.config, setup.hardware, setup.shape
    dtype = "bfloat16" if setup.itemsize < 4 else "float32"
    active = f" ({shape.active / 1e9:.3g}B active)" * (shape.active < shape.parameters)
    yield (
        f"{config.algo.loss or config.algo.name} on {config.model.path}: {shape.parameters / 1e9:.3g}B parameters"
        f"{active}, {shape.trained_parameters / shape.parameters:.2%} of them trained, in {dtype}"
    )
    yield f"A step has a batch of {config.train.batch_size}: {setup.workload.description}."
    for name, own in zip(config.algo.also, setup.workload.further, strict=True):
        yield f"algo.also.{name} adds a batch of {len(own.heaviest)}: {own.description}."
    if prompts := setup.workload.own_prompts:
        yield f"A teacher's own prompts give it {prompts.tokens:.3g} times the tokens, up to {prompts.longest:,} a row."
    elif setup.teachers:
        yield "A teacher is taken to read the policy's prompts; longer ones of its own take more time and memory."
    if routes := setup.replayed_routes:
        size = routes * np.min_scalar_type(max(layer.experts for layer in shape.kinds)).itemsize
        step = gib(size * sum(setup.workload.heaviest_tokens))
        yield f"Replayed routing takes {size:,} bytes a token: {step} GiB a step, in each rank's host memory."
    yield (
        f"On {hardware}, a rank's tensors may take {gib(hardware.usable_bytes)}. "
        "Sizes are GiB for one rank, and all figures are calculated."
    )
    yield ""
    ordered = sorted(found, key=lambda x: (x is not chosen, not x.fits, x.speed.seconds if x.fits else x.memory.peak))
    shown: dict[tuple[str, ...], Layout] = {}
    for layout in ordered:
        shown.setdefault(layout.overrides[:2], layout)
    yield from _aligned(list(shown.values()), chosen)
    yield ""
    yield "`state` is weights, gradients and optimizer; `host` is offloaded; `SP` and `ZeRO` are sent in a step."
    generation = " They leave out generation." * setup.workload.objective.online
    yield textwrap.fill(f"Step times assume {assumptions(setup)}.{generation}", 110)


def _aligned(found: Sequence[Layout], chosen: Layout | None) -> Iterator[str]:
    parts = [name for name in PARTS if name not in STATE and any(layout.memory.parts[name] for layout in found)]
    rows = [["", "peak", "state", *parts, "host", "SP", "ZeRO", "step, s", "layout"]]
    for layout in found:
        memory, pace = layout.memory, layout.speed
        sizes = memory.peak, memory.state, *map(memory.parts.get, parts), memory.host, pace.sp_bytes, pace.zero_bytes
        mark = "*" if layout is chosen else "fits" if layout.fits else "no"
        rows.append([mark, *(gib(size or 0.0) for size in sizes), f"{pace.seconds:,.1f}", str(layout)])
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    for *figures, settings in rows:
        yield "  ".join([*map(str.rjust, figures, widths), settings])


def _entry(layout: Layout) -> dict[str, Any]:
    return {
        "overrides": list(layout.overrides),
        "fits": layout.fits,
        "peak_bytes": round(layout.memory.peak),
        "state_bytes": round(layout.memory.state),
        "parts": {name: round(size) for name, size in layout.memory.parts.items()},
        "host_bytes": round(layout.memory.host),
        "sp_bytes_sent": round(layout.speed.sp_bytes),
        "zero_bytes_sent": round(layout.speed.zero_bytes),
        "step_seconds": layout.speed.seconds,
    }


def _shortfall(setup: Setup, found: list[Layout]) -> str:
    """The least hardware that would do: larger GPUs, or more of these."""
    least = min(layout.memory.peak for layout in found) / USABLE_SHARE
    said = f"No layout fits on {setup.hardware}: each would need {gib(least)} GiB."
    if (larger := on_more_gpus(setup)) is None:
        return f"{said} More GPUs of this size are not enough; shorten the sequences, or change the model or back end."
    return _command(larger, f"{said} Or it takes {larger.setup.hardware}")


def _command(layout: Layout, lead: str) -> str:
    """The user's own command with the layout's settings; or those alone, if this is not the command line's only job."""
    overrides = list(layout.overrides)
    if layout.memory.host:
        lead += f", with {gib(layout.memory.host)} GiB of host memory for each rank"
    if layout.setup.hardware.nodes > 1 and layout.setup.config.launcher.name == "torchrun":
        overrides.append("launcher=slurm")
    typed = sys.orig_argv[len(sys.orig_argv) - len(sys.argv) + 1 :]  # sys.argv has been rewritten for Hydra
    if "task=plan" not in typed or {"-m", "--multirun"} & set(typed):
        return f"{lead}, add:\n{shlex.join(overrides)}"
    replaced = {text.partition("=")[0] for text in overrides}
    keys = (text.lstrip("+").partition("=")[0] for text in typed)
    kept = [text for text, key in zip(typed, keys, strict=True) if key not in replaced and key.split(".")[0] != "task"]
    data = ["data.path=YOUR_DATA"] * (layout.setup.config.data.path is None)
    return f"{lead}:\n{shlex.join(['python', '-m', 'framework', *kept, *data, *overrides])}"
