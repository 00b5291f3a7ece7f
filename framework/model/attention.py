"""The attention function that stock models call. It hands their tensors to the pack's mixer."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from framework.errors import UserError
from framework.model.fused import unfused
from framework.parallel.kernels.base import Qkv, Scoring, Selection
from framework.parallel.mixer import Mixer

# Models pass these on to attention, where they change nothing.
_HARMLESS = frozenset(
    {"input_ids", "position_ids", "cache_position", "use_cache", "return_dict"}
    | {"output_attentions", "output_hidden_states", "output_router_logits"}
)


def register() -> str:
    """Registers our attention with transformers, and gives the `attn_implementation` to load a model with."""
    AttentionInterface.register("longrein", _attend)
    return "longrein"


@contextmanager
def as_stock(model: Any) -> Iterator[None]:
    """Inside, the model runs as transformers would have it. Attention is SDPA, but for soft caps and sinks."""
    config = model.config.get_text_config()
    sdpa = model._supports_sdpa and not getattr(config, "attn_logit_softcapping", None)
    ours, config._attn_implementation = config._attn_implementation, "sdpa" if sdpa else "eager"
    try:
        with unfused(model):
            yield
    finally:
        config._attn_implementation = ours


def _attend(
    module: nn.Module,
    query: Tensor,  # [rows, heads, length, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    mixer: Mixer | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    both_ways: Collection[str] = (),  # the kinds of layer in which a picture's tokens all see one another
    # A family's plugin gives these, where the stock model has them only in a mask or counts a rank's own tokens.
    attention_chunk: int | None = None,
    query_factor: Tensor | None = None,  # [rows, length]
    selection_span: int | None = None,  # with it, `indices` are the selected blocks: [rows, length, blocks]
    **others: Any,
) -> tuple[Tensor, None]:
    if mixer is None:
        raise _refusal(module, "is not given the model's keyword arguments, so it cannot know the pack")
    if attention_mask is not None:
        raise _refusal(module, "builds an attention mask of its own")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise _refusal(module, "is not causal")
    if dropout:
        raise _refusal(module, f"has attention dropout of {dropout}", "set model.disable_dropout=true")
    selection = Selection(others.pop("indices").flatten(0, 1), selection_span) if selection_span else None
    for name, given in others.items():
        if given is not None and given is not False and name not in _HARMLESS:
            raise _refusal(module, f"passes `{name}` to attention")

    rows, _, length, size = query.shape
    if query_factor is not None:
        query = (query * query_factor[:, None, :, None]).to(query.dtype)
    qkv = Qkv(*(part.transpose(1, 2).flatten(0, 1) for part in (query, key, value)))
    scale = size**-0.5 if scaling is None else scaling
    whole = ("sliding_attention" if sliding_window else "full_attention") in both_ways
    scoring = Scoring(scale, sliding_window or None, softcap or None, attention_chunk, selection, both_ways=whole)
    return mixer.attend(module, qkv, scoring, s_aux).unflatten(0, (rows, length)), None


def _refusal(module: nn.Module, what: str, remedy: str = "use a family listed in docs/parallelism.md") -> UserError:
    return UserError(f"{type(module).__name__} {what}, which cannot be trained exactly; {remedy}")
