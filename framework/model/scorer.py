"""The one module that the engine wraps: a stock model's body, and our head."""

from typing import Any, Self

from torch import Tensor, nn

from framework.model.adapter import Adapter
from framework.model.family import Family
from framework.model.head import Head, HeadSettings, ReadOut, ScoreHead
from framework.model.merging import TRAINED, head_of, is_classifier, lora_layers
from framework.model.routers import router_sums
from framework.parallel.mixer import Mixer

_STORED_PREFIX = "model"  # part of the checkpoint format


class Scorer(nn.Module):
    """Runs the stock model's body on a shard, and reads the targets off its hidden states with our head."""

    def __init__(self, model: Any, family: Family, adapter: Adapter | None, chunk: int, dropout: bool = False) -> None:
        super().__init__()
        self.model = model
        self._family, self._dropout = family, dropout
        self._records_routers = getattr(model.config.get_text_config(), "output_router_logits", False)
        stock, logits = head_of(model), HeadSettings(family.logit_scale, family.logit_softcap, chunk)
        kind = ScoreHead if is_classifier(model) else Head
        self.head = kind(stock, TRAINED if adapter else None, logits)
        self.starting_head = kind(stock, adapter.starting_name, logits) if adapter else None

    def train(self, mode: bool = True) -> Self:
        """Sets the mode. Without `dropout` the stock layers stay in evaluation mode, which is what turns noise off.

        No setting is changed, since one that looks like noise may be none: PhiMoE's jitter is also a threshold.
        """
        super().train(mode)
        if mode and not self._dropout:
            self.model.eval()
            for layer in lora_layers(self.model):  # peft.dropout is a setting of its own
                layer.training = True
                layer.lora_dropout.train()
        return self

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters that get a gradient, under their names in a checkpoint. The heads only share the model's."""
        named = self.model.named_parameters(prefix=_STORED_PREFIX)
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def forward(
        self,
        ids: Tensor,  # [rows, length]
        positions: Tensor,  # [rows, length]
        mixer: Mixer | None,
        predictors: Tensor,  # [targets], into the flattened ids
        labels: Tensor | None = None,  # [targets]
        read_out: ReadOut = ReadOut(),  # noqa: B008
        starting: bool = False,
        repeats: Tensor | None = None,  # [tokens]
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The head's result at `predictors`; and with `repeats`, the routers' sums over tokens that count so often.

        With no mixer, the stock model's own logits for one row, or with `repeats` its routers' loss, to compare with.
        """
        if mixer is None and repeats is not None:
            return getattr(self.model(input_ids=ids, use_cache=False), "aux_loss", None)  # type: ignore[return-value]
        if mixer is None and is_classifier(self.model):  # whose own forward pass gives only the last token's
            hidden = self.model.base_model(input_ids=ids, use_cache=False)[0]
            return self.model.score(hidden[0, predictors]).float()
        if mixer is None:
            logits = self.model(input_ids=ids, use_cache=False, logits_to_keep=predictors).logits[0]
            return (logits if len(logits) == len(predictors) else logits[predictors]).float()
        routing = {"output_router_logits": repeats is not None} if self._records_routers else {}
        body = self._family.body(self.model)
        out = body(input_ids=ids, position_ids=positions, use_cache=False, mixer=mixer, **routing)
        head = self.starting_head if starting and self.starting_head else self.head
        result = head(out[0].flatten(0, 1).index_select(0, predictors), labels, read_out)
        if repeats is None:
            return result
        return result, router_sums(out.router_logits, repeats, self.model.config.get_text_config().num_experts_per_tok)
