"""A stock model's vision tower, run on each picture once, and the way by which its features enter the language model.

The stock forward pass wants whole sequences with their pixels, and waits for the device to count placeholders. Here
its `get_image_features` is called alone, and hooks put the rows at the placeholders that this rank holds.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from framework.data.picture import PICTURE, Picture
from framework.data.tokenize.pictures import PictureProcessor
from framework.errors import UserError
from framework.model.adapter import head_of
from framework.model.family import Family, both_ways
from framework.model.zero3 import fetch_as_one, is_sharded
from framework.parallel.forest import ROOT, Forest, Segment
from framework.parallel.mesh import to_device
from framework.parallel.shard import Pack, PictureShare

ROTARY = "rotary"  # the input stream [tokens, 3] of what M-RoPE adds to a token's position
_REMEMBERED_BYTES = 2**31
_HOOKS = "_forward_pre_hooks", "_forward_hooks"


class Features(NamedTuple):
    """What pictures put in the place of some tokens."""

    places: Tensor  # [n], into the flattened ids
    values: Tensor  # [n, width]: the embedding, and then what is added after each of the first layers


def tower_parts(model: Any, family: Family) -> list[Any]:
    """The largest modules, and the bare parameters, that lie beside the language model. Those for sound are not."""
    body, head = family.body(model), head_of(model)

    def beside(module: nn.Module) -> Iterator[Any]:
        yield from module.parameters(recurse=False)
        for name, child in module.named_children():
            if child is not body and child is not head and "audio" not in name:
                yield from beside(child) if any(inner is body for inner in child.modules()) else [child]

    return list(beside(model)) if hasattr(_seeing(model), "get_image_features") else []


def tower_parameters(model: Any, family: Family) -> list[nn.Parameter]:
    found = ([part] if isinstance(part, nn.Parameter) else part.parameters() for part in tower_parts(model, family))
    language = {*family.body(model).parameters(), *head_of(model).parameters()}
    return list(dict.fromkeys(parameter for own in found for parameter in own if parameter not in language))


def _seeing(model: Any) -> Any:
    return model.base_model if hasattr(model.base_model, "get_image_features") else model


class Remembered(dict[int, Tensor]):
    """A frozen tower's features by their pictures' keys, on the host. All models with that tower share one."""

    def __init__(self) -> None:
        self._bytes = 0

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def offer(self, key: int, features: Tensor) -> None:
        if self._bytes + features.nbytes <= _REMEMBERED_BYTES:
            self[key] = features.to("cpu", non_blocking=True)  # only the device's own queue reads it again
            self._bytes += features.nbytes

    def clear(self) -> None:
        super().clear()
        self._bytes = 0


class Tower(nn.Module):
    """The tower as one module, which shares the stock model's parameters.

    Ranks have different numbers of pictures, and that must not show, since ZeRO relies on the order of hooks. So each
    enters this module once for a pack, which fetches all of its weights, and one autograd node gives all of their
    gradients: zeros, on a rank that has no picture.
    """

    def __init__(self, model: Any, family: Family, processor: PictureProcessor, dtype: torch.dtype) -> None:
        super().__init__()
        self.weights = nn.ParameterList(tower_parameters(model, family))
        self.parts = tuple(part for part in tower_parts(model, family) if isinstance(part, nn.Module))
        self.processor, self.both_ways, self._dtype = processor, bool(both_ways(family)), dtype
        self.remembered: Remembered | None = None  # given if no weight of it is trained
        self.pictures_trained = 0  # that this rank has taken in passes with gradient
        self.checked = False  # against the stock model, which is put off until the first picture comes
        # A tuple is no child.
        self._stock: tuple[Any, Any, Any] = _seeing(model), family.body(model), model.get_input_embeddings()
        text, vision = model.config.get_text_config(), getattr(model.config, "vision_config", None)
        self._hidden, self._pad_id = text.hidden_size, getattr(text, "pad_token_id", None) or 0
        self._depth = len(getattr(vision, "deepstack_visual_indexes", None) or ())
        self._offsets: dict[tuple[int, ...], NDArray[np.int64]] = {}
        for module in (module for part in self.parts for module in part.modules()):
            if (config := getattr(module, "config", text)) is not text and config is not model.config:
                config._attn_implementation = "sdpa" if model._supports_sdpa else "eager"
        for module in (*self.parts, self) if any(map(is_sharded, self.weights)) else ():
            fetch_as_one(module)

    @property
    def rotary(self) -> bool:
        """Whether a picture's tokens have positions in time, height and width."""
        return hasattr(self._stock[0], "get_rope_index")

    def annotated(self, pack: Pack) -> Pack:
        """The pack with what its pictures mean for this family: further positions, or attention both ways."""
        if PICTURE not in pack.inputs:
            return pack
        stream, forest = pack.inputs[PICTURE].numpy(), pack.forest
        if self.rotary:
            offsets = self._along_paths(stream, pack.pictures, forest.segments)
            pack = replace(pack, inputs={**pack.inputs, ROTARY: torch.from_numpy(offsets)})
        return replace(pack, forest=replace(forest, both_ways=_runs(stream, forest))) if self.both_ways else pack

    def rotary_offsets(self, stream: NDArray[Any], pictures: Mapping[int, Picture]) -> NDArray[np.int64] | None:
        """`ROTARY` for one sequence: [tokens + 1, 3], whose last row holds for what follows. None without M-RoPE."""
        if not self.rotary:
            return None
        return self._along_paths(np.pad(stream, ((0, 1), (0, 0))), pictures, [Segment(0, len(stream) + 1)])

    def decode_ahead(self, share: PictureShare) -> None:
        """Makes the pixels of a rank's pictures, which is work for the host alone."""
        wanted = (picture for picture in share.own if picture.key not in (self.remembered or ()))
        share.pixels.update({picture.key: self.processor.pixels(picture) for picture in wanted})

    def features(self, share: PictureShare) -> Features:
        """The features at this rank's placeholders. Collective."""
        self.pictures_trained += len(share.own) * torch.is_grad_enabled()
        # Not `self.weights`: ZeRO-3 would gather each weight that is looked up here, and keep it for the whole pass.
        trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in self.parameters())
        # ZeRO-3 reduces such a module's gradients on the way to its input.
        anchor = torch.zeros((), device=share.rows.device, requires_grad=trains)
        return Features(share.places, share.deliver(self(anchor, share.own, share.pixels)))

    def forward(self, anchor: Tensor, pictures: Sequence[Picture], pixels: Mapping[int, dict[str, Tensor]]) -> Tensor:
        """These pictures' features, one after another: [their tokens, width]."""
        nothing = anchor.new_zeros(0, self._hidden * (1 + self._depth), dtype=self._dtype)

        def encode() -> list[Tensor]:
            with self._parts_unhooked(), self._stock[2].register_forward_pre_hook(_refuse_embeddings):
                return [nothing, *(self.encode(one, pixels.get(one.key), anchor.device) for one in pictures)]

        if not anchor.requires_grad:
            with torch.no_grad():
                return torch.cat(encode())
        return _AsOneNode.apply(encode, anchor, *(weight for weight in self.parameters() if weight.requires_grad))

    @contextmanager
    def showing(self, ids: Tensor, features: Features) -> Iterator[Tensor]:
        """Inside, the language model sees these features. Gives the ids to call it with."""
        (_, body, embeddings), places = self._stock, features.places
        first, *deep = features.values.split(self._hidden, dim=1)
        with ExitStack() as hooks:
            hooks.enter_context(embeddings.register_forward_hook(partial(_put, Tensor.index_copy, places, first)))
            for layer, values in zip(body.layers if deep else (), deep, strict=False):
                hooks.enter_context(layer.register_forward_hook(partial(_put, Tensor.index_add, places, values)))
            # A placeholder's id may lie outside the table, and Gemma 4 looks the padding's up for its layers.
            yield ids.flatten().index_fill(0, places, self._pad_id).view_as(ids)

    def stock_inputs(self, stream: NDArray[Any], pictures: Mapping[int, Picture]) -> dict[str, NDArray[Any]]:
        """What the stock forward pass works out one sequence's positions and masks from."""
        taken, shown = inspect.signature(self._stock[0].forward).parameters, stream[:, 0] != 0
        name = next((name for name in ("mm_token_type_ids", "token_type_ids") if name in taken), None)
        given = {name: shown[None].astype(np.int64)} if name and shown.any() else {}
        grids = [pictures[key].grid for key in stream[shown & (stream[:, 1] == 0), 0].tolist()]
        return given | ({"image_grid_thw": np.array(grids)} if self.rotary and grids else {})

    def on_device(self, given: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
        """A processor's outputs as the model takes them."""
        moved = {name: to_device(values, device) for name, values in given.items()}
        return {
            name: values.to(self._dtype) if values.is_floating_point() else values for name, values in moved.items()
        }

    def encode(self, picture: Picture, pixels: dict[str, Tensor] | None, device: torch.device) -> Tensor:
        """One picture's features, from weights that are whole: [its tokens, width]."""
        if self.remembered is not None and picture.key in self.remembered:
            return self.remembered[picture.key].to(device, non_blocking=True)
        get = self._stock[0].get_image_features
        taken = inspect.signature(get).parameters
        given = {name: values for name, values in (pixels or self.processor.pixels(picture)).items() if name in taken}
        out = get(**self.on_device(given, device), return_dict=True)
        levels = [out.pooler_output, *(out.deepstack_features if self._depth else ())]
        features = torch.cat([torch.cat([rows.reshape(-1, rows.shape[-1]) for rows in _listed(x)]) for x in levels], 1)
        if features.shape != (picture.tokens, self._hidden * len(levels)):
            raise UserError(
                f"the vision tower gives features of shape {list(features.shape)} for a picture of {picture.tokens} "
                "placeholders; check that the processor's files belong to this model"
            )
        if self.remembered is not None:
            self.remembered.offer(picture.key, features.to(self._dtype))
        return features.to(self._dtype)

    @contextmanager
    def _parts_unhooked(self) -> Iterator[None]:
        """ZeRO-3's hooks on the parts serve the stock forward pass. Here they would run once for each picture."""
        held = [(vars(part), name, vars(part)[name]) for part in self.parts for name in _HOOKS]
        for attributes, name, hooks in held:
            attributes[name] = type(hooks)()
        try:
            yield
        finally:
            for attributes, name, hooks in held:
                attributes[name] = hooks

    def _along_paths(
        self, stream: NDArray[Any], pictures: Mapping[int, Picture], segments: Sequence[Segment]
    ) -> NDArray[np.int64]:
        """A picture's tokens lie on a grid, and it moves the positions after it on by less than its tokens."""
        offsets, skips = np.zeros((2, len(stream), 3), np.int64)
        tokens = stream[:, 0].nonzero()[0]
        tokens = tokens[stream[tokens, 0].argsort(kind="stable")]
        keys, firsts = np.unique(stream[tokens, 0], return_index=True)
        for key, own in zip(keys.tolist(), np.split(tokens, firsts[1:]), strict=False):
            table, rows = self._of_one(pictures[key]), stream[own, 1]
            offsets[own], skips[own[rows == len(table) - 2]] = table[rows], table[-1]
        through = skips.cumsum(0)
        for start, end, parent in segments:
            before = 0 if parent == ROOT else through[segments[parent].end - 1]
            through[start:end] += before - (through[start] - skips[start])
        return offsets + through - skips

    def _of_one(self, picture: Picture) -> NDArray[np.int64]:
        """The stock model's own offsets for a picture's tokens, and for the token after them: [tokens + 1, 3]."""
        if picture.grid not in self._offsets:
            kinds = torch.tensor([[0] + [1] * picture.tokens + [0]])
            given = {"mm_token_type_ids": kinds, "image_grid_thw": torch.tensor([picture.grid])}
            positions, _ = self._stock[0].get_rope_index(kinds * self.processor.placeholder_id, **given)
            self._offsets[picture.grid] = (positions[:, 0] - torch.arange(kinds.shape[1])).T[1:].numpy()
        return self._offsets[picture.grid]


def _refuse_embeddings(*_: Any) -> None:
    """They are none of the tower's weights, so they would get no gradient from it, and its features would go stale."""
    raise UserError("a picture's features come from the text's embeddings; use a family listed in docs/pictures.md")


def _listed(values: Any) -> Sequence[Tensor]:
    return [values] if isinstance(values, Tensor) else values


def _put(how: Callable[..., Tensor], places: Tensor, values: Tensor, _: nn.Module, __: Any, hidden: Tensor) -> Tensor:
    return how(hidden.flatten(0, 1), 0, places, values.to(hidden.dtype)).view_as(hidden)


def _runs(stream: NDArray[Any], forest: Forest) -> tuple[tuple[int, int], ...]:
    """The unbroken runs of placeholders, each of which sees itself whole."""
    marked = stream[:, 0] != 0
    follows = marked & np.roll(marked, 1)  # another placeholder, on its own path
    for start, _, parent in forest.segments:
        follows[start] = False
        if marked[start] and parent != ROOT and marked[forest.segments[parent].end - 1]:
            raise UserError(
                "sequences part inside a picture whose tokens see each other both ways, so it cannot be shared; use "
                "collator=packed, or algo.routing_replay=false"
            )
    starts, ends = (marked & ~follows).nonzero()[0], (marked & ~np.roll(follows, -1)).nonzero()[0] + 1
    return tuple(zip(starts.tolist(), ends.tolist(), strict=True))


class _AsOneNode(torch.autograd.Function):
    """Some pictures' features. Each has a graph of its own, and the weights' gradients are summed in float32."""

    @staticmethod
    def forward(ctx: Any, encode: Callable[[], list[Tensor]], anchor: Tensor, *trained: Tensor) -> Tensor:
        with torch.enable_grad():
            ctx.parts, ctx.trained = encode(), trained
        return torch.cat(ctx.parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts, totals = vars(ctx).pop("parts"), [torch.zeros_like(p, dtype=torch.float32) for p in ctx.trained]
        for part, upstream in zip(parts, grad.split([len(part) for part in parts]), strict=True):
            if part.requires_grad:
                torch._foreach_add_(totals, torch.autograd.grad(part, ctx.trained, upstream, materialize_grads=True))
        weights = (total.to(p.dtype) for total, p in zip(totals, ctx.trained, strict=True))
        return None, grad.new_zeros((), dtype=torch.float32), *weights
