"""The start-up check: a tiny pack must give what the model's own forward pass gives. It catches unknown families.

The rounding of bfloat16 would hide a small fault, so there a twin in float32 must pass too. It has random weights, all
the layers of the model and heads of the same size, but two heads, few experts and a small vocabulary.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.config.data import DataConfig
from framework.data.picture import Picture
from framework.data.read.raw_row import BadRow
from framework.data.tokenize.pictures import PictureProcessor
from framework.data.tokenize.vocabulary import load_vocabulary
from framework.errors import UserError, first_line
from framework.model.attention import as_stock, register
from framework.model.routers import TURN_OFF, balancing_loss
from framework.model.runner import ModelRunner, ModelWithHead
from framework.model.source import ModelSource
from framework.model.zero3 import gathered
from framework.parallel.forest import ROOT, Forest, Segment
from framework.parallel.mesh import Mesh, on_first

# The lengths of the segments of the sequence that is compared. Most of its tokens start one.
_PIECES = (4, 3, 1, 1, 1, 1, 1, 1, 1, 1)
_ROUTED_TOKENS = 32
# A picture's height, width and colours; the texts around pictures; and how many of their tokens are compared.
_PICTURE, _AROUND, _READ = (56, 112, 3), ("1 2 ", "3 4 5 6", " 7 8 9"), 64
_LENGTHS, _WINDOW = ("sliding_window", "attention_chunk_size", "floor_scale"), 3
# The root mean square of a token's differences in log-probs, as a share of the spread of the logits.
_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.15}
_OF_SHAPES = re.compile(r"shape|size|dimension|dtype", re.IGNORECASE)
_REMEDY = "use a family listed in docs/parallelism.md, or describe this one in a model plugin"
_TO_SEE = "use a family listed in docs/pictures.md"
_IF_ROUNDING = ". If it passes with model.dtype=float32, this is rounding: set model.startup_check=false"

_HEADS, _VOCABULARY, _MOST_PARAMETERS = 2, 256, 1_000_000_000
# The largest value of each size in the twin's config. A size that is missed only makes the twin larger.
_LARGEST = {
    r"index\w*_n_heads": 16,  # with fewer, scores tie at zero
    r"heads?$|n_groups$": _HEADS,
    r"vocab_size": _VOCABULARY,
    r"intermediate_size|ffn_(dim|hidden_size)|^(n_inner|dff|d_ff)$|lora_rank$": 32,
    r"experts_per_tok|^(moe_k|moe_topk|top_k_experts)$": 2,
    r"^(moe_)?(num|n)_(local_|routed_)?experts$": 16,
}


def check_against_stock(policy: ModelRunner) -> None:
    """Raises UserError if a sequence has other logits inside a pack than on its own."""
    difference = _compare(policy, seed=0)
    if policy.dtype != torch.float32:
        on_first(policy.mesh.world, lambda: _check_twin(policy))
    if not difference <= _TOLERANCE[policy.dtype]:
        raise _other_logits(policy, difference, "" if policy.dtype == torch.float32 else _IF_ROUNDING)


def check_pictures(model: ModelRunner, policy: ModelRunner) -> None:
    """Raises UserError unless `model` reads a picture in the policy's packs as its stock class would. Collective."""
    if (tower := model.tower) is None or policy.tower is None:
        raise UserError(f"{_name(model)} cannot see in a way that is handled, and some rows have pictures; {_TO_SEE}")
    if tower.checked:
        return
    pictures, given = _seen(model, tower.processor)
    if model.source.path != policy.source.path:
        own = load_vocabulary(model.source.path, DataConfig(max_pixels=tower.processor.max_pixels), model.source.key)
        theirs = _seen(model, own.pictures)[1] if own.pictures else {}
        alike = theirs.keys() == given.keys() and all(theirs[name].equal(given[name]) for name in given)
        if not alike or (tower.rotary, tower.both_ways) != (policy.tower.rotary, policy.tower.both_ways):
            raise UserError(f"{_name(model)} takes pictures otherwise than the policy; use a model of its family")
    if model.dtype != torch.float32 and not getattr(model.source.family, "proven_with_pictures", False):
        raise UserError(
            f"{_name(model)} cannot be checked with pictures in bfloat16, whose rounding would hide a fault; run it "
            "once with model.dtype=float32, and if that starts, set model.startup_check=false"
        )
    with _refusing(model, "a pack with a picture"):
        difference = _compare_seeing(model, pictures, given)
    if not difference <= _TOLERANCE[model.dtype]:
        raise UserError(
            f"{_name(model)} gives other logits for a picture in a pack than on its own (off by {difference:.2g} of "
            f"their spread), so it can only be trained on text; {_TO_SEE}"
        )
    tower.checked = True


def unused_weights(policy: ModelRunner) -> set[nn.Parameter]:
    """The tower's trained weights that no picture passes, such as LLaVA's last layer. Collective, with no engine."""
    if (tower := policy.tower) is None or not (trained := [w for w in tower.parameters() if w.requires_grad]):
        return set()
    with suppress(UserError), _refusing(policy, "its tower"):  # `check_pictures` says so, if a picture ever comes
        pictures, device = _seen(policy, tower.processor)[0], policy.mesh.device
        with gathered(tower.to(device).parameters()), torch.enable_grad():
            total = torch.cat([tower.encode(picture, None, device) for picture in pictures]).sum()
            grads = torch.autograd.grad(total, trained, allow_unused=True) if total.requires_grad else ()
        return {weight for weight, grad in zip_longest(trained, grads) if grad is None}
    return set()


def _seen(model: ModelRunner, processor: PictureProcessor) -> tuple[list[Picture], Mapping[str, Tensor]]:
    """A large picture and a small one, and what the processor itself makes of a text with both."""
    from PIL import Image

    small = Image.fromarray(np.random.default_rng(0).integers(256, size=_PICTURE, dtype=np.uint8))
    with _refusing(model, "its processor"):
        images = [small.resize(processor.large_size, Image.Resampling.NEAREST), small][: 1 + processor.takes_several]
        text = processor.token.join(_AROUND[: len(images) + 1])
        if not processor.agrees(images, text):
            raise UserError(f"its processor changes the text around a picture; {_TO_SEE}")
        return [processor.read(image) for image in images], processor.in_a_text(images, text)


@contextmanager
def _refusing(model: ModelRunner, what: str, remedy: str = _TO_SEE) -> Iterator[None]:
    """Inside, the errors of code that was written for other families become a refusal."""
    try:
        yield
    except UserError as refusal:
        raise UserError(f"{model.source.key}: {refusal}") from refusal
    except (BadRow, TypeError, AttributeError, ValueError, LookupError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _OF_SHAPES.search(str(error)):
            raise  # such as a lack of memory, which is no fault of the family
        raise UserError(f"{_name(model)} cannot run {what} ({first_line(error)}); {remedy}") from error


def _compare_seeing(model: ModelRunner, pictures: list[Picture], given: Mapping[str, Tensor]) -> float:
    """As `_compare`, for the processor's own sequence with pictures, after a stranger in the pack."""
    assert model.tower is not None
    device, own = model.mesh.device, given["input_ids"][0]
    ids, read = torch.cat([own[-2:], own]), torch.linspace(0, len(own) - 1, _READ).long().unique()
    forest = Forest((Segment(0, 2), Segment(2, len(ids))))
    streams = {name: torch.from_numpy(x) for name, x in model.tower.processor.inputs(ids.numpy(), pictures).items()}
    shard = model.probe(ids, forest, read + 2, inputs=streams, pictures={picture.key: picture for picture in pictures})
    with model.frozen():
        seen = {"inputs": shard.inputs, "features": shard.pictures}
        ours = model.forward(shard.ids, shard.positions, shard.mixer, shard.predictors, **seen)
        inputs = model.tower.on_device(given, device)
        with as_stock(model.model):
            stock = model.forward(inputs["input_ids"], None, None, read.to(device), inputs=inputs)
    return _difference(model, ours, stock)


def check_balancing_loss(policy: ModelRunner) -> None:
    """Raises UserError unless the routers' loss of one sequence is the stock model's own."""
    shard = policy.probe(torch.arange(_ROUTED_TOKENS) % policy.source.text_config.vocab_size)
    repeats = torch.ones(_ROUTED_TOKENS, device=policy.mesh.device)
    with policy.frozen(), as_stock(policy.model):
        stock = policy.forward(shard.ids, None, None, None, repeats=repeats)
    if not isinstance(stock, Tensor):
        raise UserError(f"{_name(policy)} asks for the routers' loss, and its stock class has none; {TURN_OFF}")
    sums = policy.router_sums(shard, repeats)
    if not abs(float(balancing_loss(sums, sums) / stock) - 1) <= _TOLERANCE[policy.dtype]:
        raise UserError(f"{_name(policy)} defines the routers' loss in a way that is not handled; {TURN_OFF}")


def _check_twin(policy: ModelRunner) -> None:
    try:
        twin = build_twin(policy.source)
        # A near tie may send a token to another expert in one draw. A fault shows in every draw.
        passed = any((difference := _compare(twin, seed)) <= _TOLERANCE[torch.float32] for seed in range(2))
    except Exception as error:  # a config or a plugin may depend on the real sizes in any way
        raise UserError(
            f"{_name(policy)} cannot be checked in bfloat16, whose rounding would hide a fault, since its narrow twin "
            f"in float32 fails ({first_line(error)}); run it once with model.dtype=float32, and if that starts, set "
            "model.startup_check=false"
        ) from error
    if not passed:
        raise _other_logits(policy, difference)


def _compare(policy: ModelRunner, seed: int) -> float:
    """The difference between a sequence's logits in a pack and in the model's own forward pass."""
    device, (forest, path) = policy.mesh.device, _among_strangers()
    tokens = min(policy.model.config.get_text_config().vocab_size, policy.source.text_config.vocab_size, 4096)
    ids = torch.randint(tokens, (forest.size,), generator=torch.Generator().manual_seed(seed))
    shard = policy.probe(ids, forest, path)
    with policy.frozen(), _short_windows(policy.model):
        with _refusing(policy, "a pack", _REMEDY):
            ours = policy.forward(shard.ids, shard.positions, shard.mixer, shard.predictors)
        with _refusing(policy, "on text alone", _REMEDY), as_stock(policy.model):
            stock = policy.forward(ids[path][None].to(device), None, None, torch.arange(len(path), device=device))
    return _difference(policy, ours, stock)


def _other_logits(policy: ModelRunner, difference: float, hint: str = "") -> UserError:
    return UserError(
        f"{_name(policy)} gives other logits in a pack than on its own (off by {difference:.2g} of their spread), so "
        f"it mixes tokens or shapes logits in a way that is not handled; {_REMEDY}{hint}"
    )


def _name(policy: ModelRunner) -> str:
    return f"{policy.source.key}: `{policy.source.config.model_type}`"


def _among_strangers() -> tuple[Forest, Tensor]:
    """A forest, and the tokens of one sequence in it. Each of its segments follows a sibling that it must not see.

    A leak between neighbours so reaches most of its tokens at first hand, and shows even in their median.
    """
    segments: list[Segment] = []
    path: list[int] = []
    parent = ROOT
    for length in _PIECES:
        start = segments[-1].end if segments else 0
        own = Segment(start + 2, start + 2 + length, parent)
        segments += [Segment(start, own.start, parent), own]
        path += range(own.start, own.end)
        parent = len(segments) - 1
    return Forest(tuple(segments)), torch.tensor(path)


def _difference(model: ModelRunner, ours: Tensor, stock: Tensor) -> float:
    """How far apart two sets of logits are, as a share of their spread.

    In float32 it is the worst token's. In bfloat16 it is the mean, or the median where rounding can send a token to
    another expert.
    """
    if ours.shape[1] == 1:  # a classifier's scores, which only differ from token to token
        ours, stock = ours.T, stock.T
    squares = (ours.log_softmax(1) - stock.log_softmax(1)).square().mean(1)
    routed = getattr(model.source.text_config, "num_experts_per_tok", None)
    square = squares.max() if model.dtype == torch.float32 else squares.median() if routed else squares.mean()
    return float(square.sqrt() / stock.std(1).mean().clamp(min=1e-6))


@contextmanager
def _short_windows(model: Any) -> Iterator[None]:
    """Shrinks windows and chunks to fit the tiny pack, or a model that has them only in its mask would pass."""
    owners = [model.config.get_text_config(), *model.modules()]
    lengths = [(owner, name, length) for owner in owners for name in _LENGTHS if (length := vars(owner).get(name))]
    for owner, name, _ in lengths:
        setattr(owner, name, _WINDOW)
    try:
        yield
    finally:
        for owner, name, length in lengths:
            setattr(owner, name, length)


def build_twin(source: ModelSource) -> ModelRunner:
    """The twin, on the CPU. Raises whatever the family's classes do if the narrower config does not suit them."""
    values = source.config.to_dict()
    _narrow(values.get("text_config") or values, source.layer_configs[0])
    config = type(source.config).from_dict(values)
    build_family: Any = type(source.family)
    family = build_family(config)
    with torch.device("meta"):
        model = family.model_class.from_config(config, attn_implementation=register(), dtype=torch.float32)
    body, head = family.body(model), model.get_output_embeddings()
    used = nn.ModuleList([model] if config.get_text_config() is config else [body, head])  # not a vision tower
    if sum(parameter.numel() for parameter in used.parameters()) > _MOST_PARAMETERS:
        raise ValueError("the twin would be too large")
    used.to_empty(device="cpu")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model.initialize_weights()  # which also fills buffers, such as RoPE's frequencies
        for parameter in used.parameters():
            # Each layer must matter, whatever the family starts it at.
            if parameter.ndim > 1:
                parameter.normal_(std=0.5 * max(parameter.shape[-2:]) ** -0.5)
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
        _tame_scores(body)
        family.prepare(model)
    twin = replace(source, config=config, family=family, stored_adapter=None, classifier=False)
    module = ModelWithHead(model, family, None, _VOCABULARY)
    return ModelRunner(module, twin, None, Mesh(torch.device("cpu")), torch.float32)


def _tame_scores(body: nn.Module) -> None:
    """Gemma 4 leaves the scale of scores to the queries' norm. At 1, each layer would multiply float32's rounding."""
    for module in body.modules():
        if getattr(module, "scaling", None) == 1 and isinstance(norm := getattr(module, "q_norm", None), nn.Module):
            for weight in norm.parameters():
                weight.mul_(len(weight) ** -0.5)


def _narrow(values: dict[str, Any], config: Any) -> None:
    heads = getattr(config, "num_attention_heads", None) or max(config.hidden_size // 64, 1)
    width = config.hidden_size // heads * min(heads, _HEADS)
    if values.get("head_dim"):  # the width is then free, and the experts' kernel wants its rows aligned
        width += -width % 8
    values[config.attribute_map.get("hidden_size", "hidden_size")] = width
    for name, value in values.items():
        largest = next((size for pattern, size in _LARGEST.items() if re.search(pattern, name)), None)
        if largest is not None:
            values[name] = [_capped(v, largest) for v in value] if isinstance(value, list) else _capped(value, largest)
        elif name == "pad_token_id" and value:
            values[name] = 0
    if "mamba_d_head" in values:  # Mamba's heads must fill its inner width
        if values.get("mamba_d_ssm"):
            values["mamba_d_ssm"] = values["mamba_expand"] * width
        values["mamba_d_head"] = values["mamba_expand"] * width // values["mamba_n_heads"]


def _capped(value: Any, largest: int) -> Any:
    return min(value, largest) if type(value) is int else value
