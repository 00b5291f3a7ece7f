"""Applies the temperature inside an engine's model, so that its raw log-probs follow it."""

from typing import Any

from torch import Tensor, nn


class Tempering:
    """A hook that divides a vLLM model's logits by the temperature, after which the engine samples at 1.

    vLLM takes raw log-probs before its own temperature, and processed ones after top_k, top_p and min_p. This gives
    what neither does: log-probs at the temperature, over the whole vocabulary.
    """

    def __init__(self) -> None:
        self.temperature = 1.0

    def attach(self, model: nn.Module) -> None:
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        heads = [module for module in model.modules() if isinstance(module, LogitsProcessor)]
        if not heads:
            raise RuntimeError(f"vLLM's {type(model).__name__} has no LogitsProcessor to apply the temperature in")
        for head in heads:
            head.register_forward_hook(self._divide)

    def _divide(self, _module: nn.Module, _inputs: Any, logits: Tensor | None) -> Tensor | None:
        return logits if logits is None or self.temperature == 1 else logits.float().div_(self.temperature)
