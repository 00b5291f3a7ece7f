"""A rank's peak GPU memory, by part.

Some memory is held all the time. On top of it comes the most that any one moment of a step needs: the head, a layer's
backward pass, the embedding's, the optimizer's step, or generation. The terms follow what torch and DeepSpeed allocate,
and the tests hold them to within 10% of the tensors that real runs create.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from framework.config import registry
from framework.config.section import option_parameters
from framework.planning.shape import LayerShape
from framework.planning.workload import Setup
from framework.training.engine import working_elements
from framework.training.optimizer import state_bytes

Parts = dict[str, float]  # bytes, by what they hold

STATE = ("weights", "gradients", "optimizer")
PARTS = (*STATE, "frozen models", "activations", "head", "buffers", "generation")
_KEEPING_SHARE = 0.8  # of a GPU, up to which `auto` keeps attention; the estimate may be a tenth too low


@dataclass(frozen=True)
class Memory:
    """The bytes that a rank holds at its peak."""

    parts: Parts
    host: float  # offloaded to the host's memory
    keeping: tuple[int, ...] = ()  # the layers that keep their attention's result
    optional: float = 0.0  # what of the peak that takes, where it is only kept because there is room

    @property
    def peak(self) -> float:
        return sum(self.parts.values())

    @property
    def needed(self) -> float:
        """The peak without what is optional."""
        return self.peak - self.optional

    @property
    def state(self) -> float:
        """Weights, gradients and optimizer state."""
        return sum(self.parts[name] for name in STATE)


@dataclass(frozen=True)
class GenerationSizes:
    """What a back end's `device_bytes` is told of one rank's share of the generating."""

    gpu_bytes: float
    weight_bytes: float  # of the whole model
    gathered_bytes: float  # what it would take to have the trainer's own weights whole; 0 unless they are sharded
    kv_bytes: float  # keys and values of one token, over all layers
    layer_bytes: float  # what one token needs while it passes through a layer
    vocabulary: int
    prompts: int
    prompt_tokens: int  # of the longest
    samples: int  # for each prompt
    new_tokens: int


def peak_memory(setup: Setup) -> Memory:
    """The peak, with attention kept in the layers that `model.keep_attention` asks for, or has room for."""
    model, layers = setup.config.model, setup.shape.layers
    if not (model.gradient_checkpointing and model.keep_attention and setup.config.sp.backend == "native"):
        return _peak_memory(setup, ())
    # Full attention costs most to repeat.
    wanted = sorted(
        (n for n, layer in enumerate(layers) if layer.attends), key=lambda n: -(layers[n].window or math.inf)
    )
    if model.keep_attention is True:
        return _peak_memory(setup, tuple(wanted))
    without = _peak_memory(setup, ())
    if setup.workload.streamed:  # a later row may be far longer than those that the estimate goes by
        return without
    room = max(_KEEPING_SHARE * setup.hardware.gpu_bytes - without.peak, 0)
    memory = _peak_memory(setup, tuple(wanted[: int(room // max(map(_kept_bytes, setup.parts)))]))
    return replace(memory, optional=memory.peak - without.peak)


def _kept_bytes(setup: Setup) -> float:
    """One layer's attention output and log-sum-exp."""
    shape = setup.shape
    return setup.rank_tokens * (shape.query_width * setup.itemsize + 4 * shape.heads)


def _peak_memory(setup: Setup, keeping: tuple[int, ...]) -> Memory:
    (generating, beside_training), zero = _generation(setup), _zero_memory(setup)
    moments = [m for part in setup.parts for m in _training_moments(part, zero, len(keeping) * _kept_bytes(part))]
    peak = max([*moments, {"generation": generating - beside_training}], key=lambda parts: sum(parts.values()))
    averages, offloaded = _average_bytes(setup), setup.config.zero.offload_optimizer
    frozen = _frozen_bytes(setup) + averages * (not offloaded)
    resting = zero.resting | {"frozen models": frozen, "generation": beside_training}
    parked = setup.config.model.offload_activations * max(map(_layer_inputs, setup.parts))
    host = zero.host + averages * offloaded + parked
    return Memory({name: resting.get(name, 0.0) + peak.get(name, 0.0) for name in PARTS}, host, keeping)


class _ZeroMemory(NamedTuple):
    """The bytes of the engine's tensors: at rest, on the host, and the further buffers at four moments."""

    resting: Parts
    host: float
    head: float
    layer: float  # while it runs backward, and one of its matrices has its gradient; stage 2's share is at its largest
    reduction: float  # while the largest gradient is widened to float32 and summed
    update: float


def _zero_memory(setup: Setup) -> _ZeroMemory:
    zero, shape, itemsize, ranks = setup.config.zero, setup.shape, setup.itemsize, setup.hardware.gpus
    # A lone rank in float32 has nothing to shard, and runs stages 1 and 2 as stage 0.
    stage = 0 if ranks == 1 and itemsize == 4 and zero.stage < 3 and not zero.offload_optimizer else zero.stage
    trained, largest, weights = shape.trained_parameters, max(shape.trained), shape.weight_bytes(itemsize)
    share, moments = trained / ranks, state_bytes(setup.config.optim)
    optimizer = moments * trained if stage == 0 else (4 + moments) * share  # stage 0 needs no master weights
    resting = {
        "weights": weights * _weight_share(setup),
        "gradients": 0 if zero.offload_optimizer and stage == 3 else 4 * (share if stage >= 2 else trained),
        "optimizer": 0 if zero.offload_optimizer else optimizer,
        "buffers": zero.bucket_size * itemsize * (stage == 3),
    }
    host = zero.offload_params * weights / ranks + zero.offload_optimizer * (optimizer + (4 + 6 * (stage == 3)) * share)

    held = update = 0.0  # the elements that the stage holds until a backward pass ends; the bytes of the update
    if stage == 2:  # its buckets, and its share of the gradients that fit none
        large = sum(size * count for size, count in shape.trained.items() if size > zero.bucket_size) / ranks
        held = zero.bucket_size * (1 + zero.overlap_comm) + large + largest * zero.offload_optimizer
        update = 8 * min(largest, share)
    elif stage == 3:  # whole weights: the head's, those prefetched, and those kept for the backward pass
        working = max(
            [working_elements(zero) / 2, *(layer.idle + layer.active for layer in shape.kinds if layer.routes)]
        )
        held = min(shape.head + zero.bucket_size * zero.overlap_comm + working, shape.parameters)
        update = 4 * min(share, working_elements(zero) + largest / ranks)
    matrix = max((size for size in shape.trained if size != shape.head), default=0)
    reduction = held * itemsize + largest * (4 + itemsize * {0: 0, 1: 1, 2: 1, 3: 2}[stage])
    return _ZeroMemory(resting, host, held * itemsize * (stage == 3), (held + matrix) * itemsize, reduction, update)


def _weight_share(setup: Setup) -> float:
    """The share of a model's weights that rests on one GPU."""
    zero = setup.config.zero
    return 1 if zero.stage < 3 else 0 if zero.offload_params else 1 / setup.hardware.gpus


def _frozen_bytes(setup: Setup) -> float:
    """A live reference and teachers, which ZeRO-3 shards, and the models of plugins, which it does not."""
    config, shape = setup.config, setup.shape
    sharded = sum(teacher.weight_bytes(setup.teacher_itemsize) for teacher in setup.teachers if teacher is not shape)
    sharded += (config.reference.lags + config.teacher.lags) * shape.trained_parameters * setup.itemsize
    if setup.reference is not None:
        sharded += setup.reference.weight_bytes(setup.itemsize)
    return sharded * _weight_share(setup) + setup.plugin_parameters * setup.itemsize


def _average_bytes(setup: Setup) -> float:
    """A rank's float32 elements of the moving averages of 16-bit weights, which lie where the master weights do."""
    averages = sum(0 < own.mix < 1 for own in (setup.config.reference, setup.config.teacher)) * (setup.itemsize < 4)
    return averages * 4 * setup.shape.trained_parameters / setup.hardware.gpus


def _training_moments(setup: Setup, zero: _ZeroMemory, attention: float) -> Iterator[Parts]:
    """What comes on top of the resting memory, at each moment of a step that could be its peak."""
    shape, model, itemsize = setup.shape, setup.config.model, setup.itemsize
    tokens, hidden = setup.rank_tokens, shape.hidden
    saved = {layer: tokens * _saved_per_token(setup, layer) for layer in shape.kinds}
    if model.gradient_checkpointing:
        on_device = min(2 / len(shape.layers), 1) if model.offload_activations else 1  # a layer's, and the next
        kept = _layer_inputs(setup) * on_device + attention
    else:
        kept = sum(size * shape.kinds[layer] for layer, size in saved.items())
    pictures, tower = _tower(setup)
    kept += pictures
    yield tower
    if own := setup.workload.own_prompts:
        passing = own.pack_tokens(setup) / setup.degree * max(teacher.passing_width for teacher in setup.teachers)
        yield {"activations": passing * setup.teacher_itemsize, "head": _teacher_factors(setup)}
    # The rotary tables, and in 8 bytes each the ids, the positions and the routing.
    rotary = tokens * (2 * shape.head_size * itemsize + 8 * (2 + setup.replayed_routes))
    final_norm = tokens * hidden * (itemsize if setup.fused else 4 + itemsize * shape.norms_trained)

    head = _head(setup) + _teacher_factors(setup)
    yield {"activations": kept + rotary + final_norm, "head": head, "buffers": zero.head}

    # A tied head's gradient waits for the embedding's.
    head_gradient = shape.head * itemsize * (shape.tied and shape.head_trained)
    widest, most = max(saved.items(), key=lambda kind: kind[1])
    # In float32, and if it is lean, the first norm keeps the very tensor that the checkpoint does.
    same_input = itemsize == 4 or _lean_norms(setup, widest) > 0
    again = most - tokens * hidden * itemsize * same_input if model.gradient_checkpointing else 0
    again -= _kept_bytes(setup) * bool(attention)  # the layer's own is what was kept
    layer = again + tokens * _backward_per_token(setup, widest)
    if setup.chunk_share(widest) < 1:  # its weights' gradients are summed in float32
        layer += widest.mlp_width * hidden * (4 + itemsize) * shape.norms_trained
    yield {"activations": kept + rotary + layer, "head": head_gradient, "buffers": zero.layer}
    # The head's gradient is summed while all layers still wait, unless it is tied.
    waiting = 0 if shape.tied and shape.head_trained else kept + rotary + final_norm
    yield {"activations": waiting, "buffers": zero.reduction}
    yield {"buffers": zero.update}


def _tower(setup: Setup) -> tuple[float, Parts]:
    """What a vision tower keeps during the decoder's passes; and its own peak, as it takes a picture at a time."""
    tower, itemsize, pictures = setup.shape.tower, setup.itemsize, setup.step.most_pictures
    if tower is None:
        return 0.0, {}
    patch, saved = tower.patches * itemsize, tower.layer_parameters / tower.hidden + 4 * tower.hidden
    each = tower.hidden if setup.config.model.gradient_checkpointing else saved
    kept = sum(pictures) * patch * (tower.layers * each + 3 * tower.hidden) * bool(tower.trained)
    whole = tower.parameters * itemsize * (setup.config.zero.stage == 3) + tower.trained * (4 + itemsize)
    return kept, {"activations": kept + max(pictures, default=0) * patch * 1.5 * saved, "buffers": whole}


def _layer_inputs(setup: Setup) -> float:
    """What checkpointing keeps: each layer's input."""
    return setup.rank_tokens * len(setup.shape.layers) * setup.shape.hidden * setup.itemsize


def _lean_norms(setup: Setup, layer: LayerShape) -> int:
    """The width of the norms that keep only their input, since they are fused or run in chunks."""
    if setup.fused:
        return layer.norm_width
    return layer.chunkable_norm_width if setup.chunk_share(layer) < 1 else 0


def _mlp_saved(setup: Setup, layer: LayerShape) -> float:
    """A gated MLP's three matrices leave four tensors; three if it is fused, and none in chunks."""
    return layer.mlp_width * (1 if setup.fused else 4 / 3) * (setup.chunk_share(layer) == 1)


def _saved_per_token(setup: Setup, layer: LayerShape) -> float:
    """What a layer's forward pass leaves for its backward pass."""
    shape, itemsize = setup.shape, setup.itemsize
    # A norm keeps its input in float32, and its result before and after the weight.
    lean = _lean_norms(setup, layer)
    norms = (layer.norm_width - lean) * (4 + itemsize * shape.norms_trained)
    norms += (lean + 2 * shape.hidden) * itemsize
    mixer = layer.mixer_width * (1 if layer.attends else 3)
    if layer.attends and setup.ulysses_degree > 1:  # the output is kept both before and after it is traded back
        mixer += shape.query_width + shape.kv_width(setup.ulysses_degree) - shape.kv_width()
    if layer.attends and setup.fused:  # RoPE keeps its inputs
        mixer += shape.query_width + shape.kv_width() // 2
    mlp = _mlp_saved(setup, layer) + 2 * layer.routes * shape.hidden  # experts copy each token in and out
    lora = (7 + 2 * layer.routes) * setup.config.peft.r * (setup.config.peft.name != "none")
    return norms + (mixer + mlp + lora) * itemsize


def _backward_per_token(setup: Setup, layer: LayerShape) -> float:
    """What a layer's backward pass needs beyond that: in the MLP, or in attention once the MLP's share is free."""
    shape, itemsize = setup.shape, setup.itemsize
    residual, queries, keys = shape.hidden * itemsize, shape.query_width, shape.kv_width(setup.ulysses_degree)
    share = setup.chunk_share(layer)
    mlp = (2 / 3 * layer.mlp_width if share == 1 else 2 * layer.mlp_width * share + shape.hidden) * itemsize
    # The kernel has a float32 buffer and its own results. The calls of a ring or a tree are summed in float32 too.
    attention = queries * (4 + 5 * itemsize) + keys * itemsize
    if setup.degree > setup.ulysses_degree or setup.step.each("forks", lambda pack: pack.forks).any():
        attention += 4 * (queries + keys)
    if setup.config.sp.name == "llama3":
        attention += setup.degree * 2 * setup.config.sp.heads_k_stride * shape.head_size * (8 + 4 * itemsize)
    elif setup.degree > setup.ulysses_degree:  # a block of keys and one of their gradient are on their way in and out
        attention += keys * (8 + 2 * itemsize)
    norm = shape.hidden * (2 * itemsize + (0 if _lean_norms(setup, layer) else 4))
    freed = _mlp_saved(setup, layer) * itemsize + norm
    return residual + max(mlp, attention - freed)


def _head(setup: Setup) -> float:
    """The head's peak, in its forward or its backward pass."""
    shape, itemsize = setup.shape, setup.itemsize
    targets = setup.rank_targets
    chunk = min(targets, setup.config.model.head_chunk_tokens) * shape.vocabulary
    inputs, narrow, entropy = targets * shape.hidden, itemsize if itemsize < 4 else 0, setup.workload.objective.entropy
    # The bytes for each logit of a chunk: in forward, in backward, and beside those for a teacher's.
    summary, gradient, taught = (4, 4 + itemsize, 8) if setup.fused else (8 + 4 * entropy, 4 + 4 * entropy + narrow, 16)
    forward = inputs * (itemsize + itemsize * setup.step.most_tokens / max(setup.step.most_targets, 1))
    weight = shape.head * shape.head_trained
    backward = inputs * (itemsize + 4) + weight * 4 + max(chunk * gradient, weight * narrow)
    return max(forward + chunk * summary, backward) + chunk * taught * bool(setup.taught_by)


def _teacher_factors(setup: Setup) -> float:
    """What a teacher leaves for the head: its hidden states at the targets, and under ZeRO-3 its own whole head."""
    targets, gathers = setup.rank_targets, setup.config.zero.stage == 3
    return max((targets * t.hidden + t.head * gathers for t in setup.taught_by), default=0) * setup.teacher_itemsize


def _generation(setup: Setup) -> tuple[float, float]:
    """The back end's bytes while it generates, and while the trainer works."""
    config, shape, itemsize, ranks = setup.config, setup.shape, setup.itemsize, setup.hardware.gpus
    generator = registry.load("generation", config.generation.name, "generation") if setup.workload.sampled else None
    if generator is None or not hasattr(generator, "device_bytes"):
        return 0.0, 0.0
    defaults = {name: parameter.default for name, parameter in option_parameters(generator, 2).items()}
    found: list[tuple[float, float]] = []
    for prompts, prompt_tokens, samples, new_tokens in setup.workload.sampled:
        sharing = 1 if getattr(generator, "whole_groups", False) else max(ranks // prompts, 1)  # ranks for one prompt
        sizes = GenerationSizes(
            gpu_bytes=setup.hardware.gpu_bytes,
            weight_bytes=shape.parameters * itemsize,
            gathered_bytes=shape.weight_bytes(itemsize) * (config.zero.stage == 3),
            kv_bytes=sum(layer.attends for layer in shape.layers) * shape.kv_width() * itemsize,
            layer_bytes=shape.passing_width * itemsize,
            vocabulary=shape.vocabulary,
            prompts=-(-prompts // ranks),
            prompt_tokens=prompt_tokens,
            samples=-(-samples // sharing),
            new_tokens=new_tokens,
        )
        found.append(generator.device_bytes(defaults | config.generation.options, sizes))
    return max(found)


def gib(size: float) -> str:
    """Bytes as GiB, to about three figures."""
    size /= 2**30
    return f"{size:,.0f}" if size >= 100 else f"{size:.1f}" if size >= 1 else f"{size:.2g}"
