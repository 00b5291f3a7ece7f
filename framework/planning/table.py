"""A plan as text: what was assumed, and a line for each layout."""

import textwrap
from collections.abc import Iterator, Sequence

from framework.planning import speed
from framework.planning.layouts import Layout
from framework.planning.memory import PARTS, STATE, gib
from framework.planning.setup import USABLE_SHARE, Setup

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
