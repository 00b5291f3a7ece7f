"""What a model plugin is: all that a family of models needs beyond its stock transformers class."""

from typing import Any, Protocol

from torch import nn

__all__ = ["Family"]


class Family(Protocol):
    """A model plugin. It is built as `Family(config)` from the transformers config, before any weights load.

    It may have `input_streams`: the names of keyword arguments of its body that take a whole number for each token.
    They are filled from the examples' input streams of those names, and with 0 where an example has none.

    If it sees pictures, it may have `both_ways`: the kinds of layer, of `full_attention` and `sliding_attention`, in
    which a picture's tokens all see one another. And `proven_with_pictures`, if the start-up check has passed with
    pictures in float32, since bfloat16's rounding could hide a fault from it.
    """

    @property
    def model_class(self) -> Any:
        """The transformers class to load, which has `from_config` and `from_pretrained`."""

    @property
    def logit_scale(self) -> float:
        """The factor on the LM head's output."""

    @property
    def logit_softcap(self) -> float | None:
        """The cap, if the scaled logits become cap * tanh(logits / cap)."""

    @property
    def exact_length(self) -> int | None:
        """The longest sequence whose result does not depend on what else is in its pack, if there is a limit."""

    def check(self, skeleton: Any) -> None:
        """Raises UserError for what cannot be trained exactly. `skeleton` is the model on the meta device."""

    def prepare(self, model: Any) -> None:
        """Makes the layers that mix tokens other than by attention use the `mixer` keyword."""

    def body(self, model: Any) -> nn.Module:
        """The module from token ids to the hidden states that the LM head reads."""


def input_streams(family: Family) -> tuple[str, ...]:
    return tuple(getattr(family, "input_streams", ()))


def both_ways(family: Family) -> frozenset[str]:
    return frozenset(getattr(family, "both_ways", ()))
