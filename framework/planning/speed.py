"""A rank's traffic in one step, and the step's time at assumed rates, which is good for ranking layouts and no more.

`training_flops` and `peak_flops` serve the metrics of a real run.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from framework.planning.shape import LayerShape, ModelShape
from framework.planning.workload import PackSize, Setup

Each = NDArray[np.float64]  # [sampled packs]

# An H100's FLOP/s. A layer's include the time of all that lies between its products, which fusing cuts to a third.
_LAYER_FLOPS, _FUSED_LAYER_FLOPS = 430e12, 540e12
_ATTENTION_FLOPS, _TILED_FLOPS = 400e12, 20e12
_ON_DEVICE, _INSIDE_NODE, _TO_HOST = 2500e9, 200e9, 20e9  # bytes a second, for one GPU
_NETWORK_BYTES = 0.1e9  # a second, for each gigabit that the cards are rated at
_HOST_UPDATES = 0.5e9  # parameters a second, for one rank's optimizer on the CPU
_MESSAGE_SECONDS = 50e-6
# Dense bfloat16 FLOP/s from NVIDIA's data sheets, by a part of the device's name. The first that matches counts.
_PEAKS = {
    "GB200": 2500e12,
    "B200": 2250e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "H100 NVL": 835e12,
    "H100 PCIe": 756e12,
    "H100": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
}


class Speed(NamedTuple):
    """One step of one rank, without generation and rewards."""

    sp_bytes: float  # sent for sequence parallelism
    zero_bytes: float  # sent for ZeRO
    seconds: float


def assumptions(setup: Setup) -> str:
    """The rates behind a step's time, in words."""
    tiled = sum(layer.tiled for layer in setup.shape.layers if layer.attends)
    slow = f", but {_TILED_FLOPS / 1e12:.0f} in the {tiled} layers that take the tiled kernel" * bool(tiled)
    return (
        f"{_layer_flops(setup) / 1e12:.0f} TFLOP/s in {'fused' if setup.fused else 'plain'} layers and "
        f"{_ATTENTION_FLOPS / 1e12:.0f} in attention{slow}; {_INSIDE_NODE / 1e9:.0f} GB/s for a GPU inside a node, "
        f"{setup.hardware.network_gbps * _NETWORK_BYTES / 1e9:.3g} for a node to the others (task.network_gbps) and "
        f"{_TO_HOST / 1e9:.0f} to the host; rings hide behind attention, and ZeRO-3 behind all computation"
    )


def step_speed(setup: Setup, keeping: Collection[int] = ()) -> Speed:
    """`keeping` has the layers whose attention is not repeated."""
    speeds = _update_speed(setup), *(_passes_speed(part, keeping) for part in setup.parts)
    return Speed(*(float(sum(figures)) for figures in zip(*speeds, strict=True)))


def _passes_speed(setup: Setup, keeping: Collection[int]) -> Speed:
    """All packs of one loss."""
    shape, zero, itemsize, step = setup.shape, setup.config.zero, setup.itemsize, setup.step
    tokens, targets = step.each("size", lambda pack: (pack.tokens, pack.targets)) / setup.degree
    kept, trained = Counter(shape.layers[number] for number in keeping), shape.trained_parameters
    forwards = 1 + setup.config.model.gradient_checkpointing + setup.scoring_passes
    longer = further = 0.0  # what a teacher's own prompts add: passes through the layers, and packs
    if own := setup.workload.own_prompts:
        longer = setup.teacher_size * (own.work - 1)
        further = setup.teacher_size * max(own.tokens * step.most_tokens / own.pack_tokens(setup) - 1, 0)

    # Each pass reads all weights, a mixture's idle experts too, and each pack adds to the gradients in float32.
    weights = ((forwards + 1) * shape.weight_bytes(itemsize) + (8 + 2 * itemsize) * trained) / _ON_DEVICE
    head = 2 * targets * shape.head * (3 + setup.scoring_passes + shape.head_trained) / _layer_flops(setup)
    computing, sp_bytes = weights + head + _tower_seconds(setup, forwards), np.zeros_like(tokens)
    for layer, count in shape.kinds.items():
        seconds, sent = _layer_speed(setup, layer, tokens, forwards + longer, kept[layer] / count)
        computing, sp_bytes = computing + count * seconds, sp_bytes + count * sent

    gathers = (2 + setup.scoring_passes + further) * shape.weight_bytes(itemsize)
    zero_bytes = (1 - 1 / setup.hardware.gpus) * {2: 8 * trained, 3: gathers + 4 * trained}.get(zero.stage, 0)
    parked = setup.config.model.offload_activations * 2 * len(shape.layers) * shape.hidden * tokens * itemsize
    copied = (zero.offload_params * gathers + zero.offload_optimizer * 8 * trained) / setup.hardware.gpus
    sending, parking = zero_bytes / _collective_rate(setup), parked / _TO_HOST
    longest = np.maximum(np.maximum(computing, sending), parking)
    seconds = 0.9 * longest + 0.1 * (computing + sending + parking) + copied / _TO_HOST  # no overlap is perfect
    return Speed(*(step.repeats * each for each in (sp_bytes.sum(), zero_bytes * len(tokens), seconds.sum())))


def _layer_speed(setup: Setup, layer: LayerShape, tokens: Each, forwards: float, kept: float) -> tuple[Each, Each]:
    """A layer's seconds, and the bytes that it sends. `kept` is the share of such layers that keep their attention."""
    shape, itemsize, degree, ulysses = setup.shape, setup.itemsize, setup.degree, setup.ulysses_degree
    products = layer.active * (forwards + 1) + layer.active_trained  # a frozen weight needs no gradient of its own
    if setup.chunk_share(layer) < 1 and not setup.config.model.gradient_checkpointing:  # backward runs each chunk again
        products += layer.mlp_width * shape.hidden
    matrices = 2 * tokens * products / _layer_flops(setup)
    if not layer.attends:  # a recurrence trades tokens for heads over the whole group
        scanned = (forwards + 1) * itemsize * layer.mixer_width * tokens * (1 - 1 / degree)
        return matrices + scanned / _rate(setup, degree), scanned

    window, laps = layer.window, forwards + 1 - kept
    pairs = setup.step.each(("pairs", window), lambda pack: pack.pairs(window).sum()) / degree
    width = layer.query_width * (1 + -shape.heads % ulysses / shape.heads)  # Ulysses adds empty heads, to divide them
    attention = 4 * (laps + 1.5) * pairs * width / (_TILED_FLOPS if layer.tiled else _ATTENTION_FLOPS)

    # Keys and values travel in each pass, and their gradient once, in float32. A ring's goes all the way round.
    ring, kv = degree // ulysses, shape.kv_width(ulysses)
    keys, hops, gradients = tokens * (ring - 1), ring - 1, tokens * ring * (ring > 1)
    if setup.config.sp.name == "adaptive":
        keys, hops = setup.step.each(("fetched", window), lambda pack: pack.fetched(window, degree, 6 * shape.hidden))
        gradients = keys
    passed = kv * (laps * itemsize * keys + 4 * gradients)
    passing = passed / _rate(setup, degree) + (laps + 1) * hops * _MESSAGE_SECONDS
    traded = (forwards + 1) * itemsize * (2 * width + kv) * tokens * (1 - 1 / ulysses)
    return matrices + np.maximum(attention, passing) + traded / _rate(setup, ulysses), passed + traded


def _tower_seconds(setup: Setup, forwards: float) -> Each | float:
    """The busiest rank's time on its pictures. A frozen tower runs once, and other passes take its features."""
    if (tower := setup.shape.tower) is None:
        return 0.0

    def seconds(pack: PackSize) -> float:
        patches = np.array(pack.pictures) * tower.patches
        attention = 4 * tower.hidden * patches @ np.minimum(patches, tower.tile) / _ATTENTION_FLOPS
        return float(2 * tower.layer_parameters * patches.sum() / _LAYER_FLOPS + attention)

    return setup.step.each("tower", seconds) * tower.layers * (forwards + 2 if tower.trained else 1)


def _layer_flops(setup: Setup) -> float:
    return _FUSED_LAYER_FLOPS if setup.fused else _LAYER_FLOPS


def _update_speed(setup: Setup) -> Speed:
    """What happens once a step: stage 1's all-reduce, the optimizer, and the gathering of the new weights."""
    zero, trained, ranks = setup.config.zero, setup.shape.trained_parameters, setup.hardware.gpus
    sent = (1 - 1 / ranks) * trained * {0: 8, 1: 8 + setup.itemsize, 2: setup.itemsize, 3: 0}[zero.stage]
    return Speed(0.0, sent, sent / _collective_rate(setup) + zero.offload_optimizer * trained / ranks / _HOST_UPDATES)


def _rate(setup: Setup, ranks: int) -> float:
    """Bytes a second from one GPU to another, among this many consecutive ranks."""
    hardware = setup.hardware
    if hardware.nodes == 1 or hardware.gpus_per_node % ranks == 0:
        return _INSIDE_NODE
    return min(hardware.network_gbps * _NETWORK_BYTES / hardware.gpus_per_node, _INSIDE_NODE)


def _collective_rate(setup: Setup) -> float:
    """Bytes a second in a collective of all ranks. Each byte leaves a node once, over whichever of its cards."""
    hardware = setup.hardware
    return _INSIDE_NODE if hardware.nodes == 1 else min(hardware.network_gbps * _NETWORK_BYTES, _INSIDE_NODE)


def training_flops(shape: ModelShape, packs: Sequence[PackSize], adapter: bool) -> float:
    """The FLOPs of one forward and one backward pass, without what checkpointing repeats or an adapter adds.

    Backward costs two forward passes, or one for a frozen weight, which needs no gradient of its own.
    """
    tokens, targets = sum(pack.tokens for pack in packs), sum(pack.targets for pack in packs)
    flops = 2.0 * targets * shape.head * (2 + (shape.head_trained and not adapter))
    for layer, count in shape.kinds.items():
        pairs = sum(float(pack.pairs(layer.window).sum()) for pack in packs if layer.attends)
        products = 2 * layer.active + (0 if adapter else layer.active_trained)
        flops += count * (2 * tokens * products + 12 * pairs * layer.query_width)
    return flops


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """The device's peak rate, if it is known."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak for part, peak in _PEAKS.items() if part in name and "MIG" not in name), None)
