"""A rank's traffic in one step, and the step's time at assumed rates, which is good for ranking layouts and no more.

`training_flops` and `peak_flops` serve the metrics of a real run.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from framework.planning.shape import ModelShape
from framework.planning.workload import PackSize, Setup

_MATRIX_FLOPS, _ATTENTION_FLOPS = 450e12, 300e12
_INSIDE_NODE, _BETWEEN_NODES, _TO_HOST = 200e9, 40e9, 20e9  # bytes a second, for one GPU
_HOST_UPDATES = 0.5e9  # parameters a second, for one rank's optimizer on the CPU
_MESSAGE_SECONDS = 50e-6
ASSUMPTIONS = (
    f"{_MATRIX_FLOPS / 1e12:.0f} TFLOP/s in matrix products and {_ATTENTION_FLOPS / 1e12:.0f} in attention; "
    f"{_INSIDE_NODE / 1e9:.0f} GB/s for a GPU inside a node, {_BETWEEN_NODES / 1e9:.0f} between nodes and "
    f"{_TO_HOST / 1e9:.0f} to the host; rings hide behind attention, and ZeRO-3 behind all computation"
)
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


def step_speed(setup: Setup, keeping: Collection[int] = ()) -> Speed:
    """`keeping` has the layers whose attention is not repeated."""
    packs = [_pack_speed(setup, pack, keeping) for pack in setup.step.packs]
    columns = zip(_update_speed(setup), *packs, strict=True)
    return Speed(*(once + setup.step.repeats * sum(each) for once, *each in columns))


def _pack_speed(setup: Setup, pack: PackSize, keeping: Collection[int]) -> Speed:
    shape, zero, itemsize = setup.shape, setup.config.zero, setup.itemsize
    tokens, trained = pack.tokens / setup.degree, sum(shape.trained)
    forwards = 1 + setup.config.model.gradient_checkpointing + setup.scoring_passes
    backwards = 2 if shape.norms_trained else 1  # frozen weights need no gradient of their own
    products = tokens * sum(layer.active for layer in shape.layers) + pack.targets / setup.degree * shape.head
    matrices = 2 * products * (forwards + backwards) / _MATRIX_FLOPS
    windows = [layer.window for layer in shape.layers if layer.attends]
    pairs = {window: pack.pairs(window) / setup.degree for window in set(windows)}
    every, spared = sum(pairs[window] for window in windows), sum(pairs[shape.layers[n].window] for n in keeping)
    attention = 4 * ((forwards + 2.5) * every - spared) * shape.query_width / _ATTENTION_FLOPS

    # Keys and values go round in each pass, and their gradient once, in float32, all the way back to its owner.
    ring, kv = setup.degree // setup.ulysses_degree, shape.kv_width(setup.ulysses_degree) * tokens * len(windows)
    laps = forwards + 1 - len(keeping) / max(len(windows), 1)
    ring_bytes = kv * (laps * (ring - 1) * itemsize + 4 * ring) if ring > 1 else 0.0
    ring_seconds = ring_bytes / _rate(setup, setup.degree) + (laps + 1) * (ring - 1) * len(windows) * _MESSAGE_SECONDS

    # Ulysses trades tokens for heads in attention layers; recurrent layers do so over the whole group.
    traded = (2 * shape.query_width * tokens * len(windows) + kv) * (1 - 1 / setup.ulysses_degree)
    scanned = sum(layer.mixer_width for layer in shape.layers if not layer.attends) * tokens * (1 - 1 / setup.degree)
    traded, scanned = ((forwards + 1) * itemsize * numbers for numbers in (traded, scanned))
    trading = traded / _rate(setup, setup.ulysses_degree) + scanned / _rate(setup, setup.degree)

    others = 1 - 1 / setup.hardware.gpus
    gathers = (2 + setup.scoring_passes) * shape.weight_bytes(itemsize)
    zero_bytes = others * {2: 8 * trained, 3: gathers + 4 * trained}.get(zero.stage, 0)
    parked = setup.config.model.offload_activations * 2 * len(shape.layers) * shape.hidden * tokens * itemsize
    copied = (zero.offload_params * gathers + zero.offload_optimizer * 8 * trained) / setup.hardware.gpus

    computing = matrices + max(attention, ring_seconds) + trading
    at_once = computing, zero_bytes / _rate(setup), parked / _TO_HOST
    seconds = 0.9 * max(at_once) + 0.1 * sum(at_once)  # no overlap is perfect
    return Speed(ring_bytes + traded + scanned, zero_bytes, seconds + copied / _TO_HOST)


def _update_speed(setup: Setup) -> Speed:
    """What happens once a step: stage 1's all-reduce, the optimizer, and the gathering of the new weights."""
    zero, trained, ranks = setup.config.zero, sum(setup.shape.trained), setup.hardware.gpus
    sent = (1 - 1 / ranks) * trained * {0: 8, 1: 8 + setup.itemsize, 2: setup.itemsize, 3: 0}[zero.stage]
    return Speed(0.0, sent, sent / _rate(setup) + zero.offload_optimizer * trained / ranks / _HOST_UPDATES)


def _rate(setup: Setup, ranks: int | None = None) -> float:
    """Bytes a second among this many consecutive ranks, by default all."""
    hardware = setup.hardware
    ranks = ranks or hardware.gpus
    inside = hardware.gpus <= hardware.gpus_per_node or hardware.gpus_per_node % ranks == 0
    return _INSIDE_NODE if inside else _BETWEEN_NODES


def training_flops(shape: ModelShape, packs: Sequence[PackSize], adapter: bool) -> float:
    """The FLOPs of one forward and one backward pass, without what checkpointing repeats or an adapter adds.

    Backward costs two forward passes, or one for a frozen weight, which needs no gradient of its own.
    """
    windows = [layer.window for layer in shape.layers if layer.attends]
    weights = sum(layer.active for layer in shape.layers)
    products = sum(pack.tokens * weights + pack.targets * shape.head for pack in packs)
    pairs = sum(windows.count(window) * pack.pairs(window) for window in set(windows) for pack in packs)
    return 2 * products * (2 if adapter else 3) + 12 * pairs * shape.query_width


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """The device's peak rate, if it is known."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak for part, peak in _PEAKS.items() if part in name and "MIG" not in name), None)
