"""The layouts that are worth trying on some hardware, each with its estimate, and the best of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from framework.config import dotted
from framework.planning.memory import Memory, peak_memory
from framework.planning.setup import USABLE_SHARE, Hardware, Setup
from framework.planning.speed import Speed, step_speed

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
