"""TRL's `loss_type`s of DPO, each as a function of one pair.

Below, h(y) = log policy(y) - log reference(y), and the margin m is beta (h(chosen) - h(rejected)).
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, relu

from framework.errors import UserError
from framework.loss import Pairs, Term
from framework_plugins.losses.pairwise import logistic

LossType = Literal[
    "sigmoid",
    "sigmoid_norm",
    "hinge",
    "ipo",
    "exo_pair",
    "nca_pair",
    "robust",
    "bco_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "discopop",
    "udpo",
    "sft",
    "aot",
    "aot_unpaired",
]
_SMOOTHED = ("sigmoid", "exo_pair", "robust", "udpo")


def check_types(kinds: list[LossType], weights: list[float], smoothing: float) -> None:
    """Raises UserError unless these types can be mixed with these settings."""
    if sorting := [kind for kind in kinds if kind.startswith("aot")]:
        raise UserError(
            f"algo.loss_type={sorting[0]} sorts a pack's pairs, so it would depend on the layout; use another"
        )
    if not kinds or len(set(kinds)) < len(kinds):
        raise UserError(f"algo.loss_type={kinds} is empty or has a repeat; give each type once")
    if len(weights) != len(kinds):
        raise UserError(
            f"algo.loss_weights has {len(weights)} values for {len(kinds)} of algo.loss_type; give one each"
        )
    if smoothing and not set(kinds) & set(_SMOOTHED):
        raise UserError(f"algo.label_smoothing is read only by the loss types {', '.join(_SMOOTHED)}; remove it")
    if "exo_pair" in kinds and not smoothing:
        raise UserError("algo.loss_type=exo_pair is infinite without algo.label_smoothing; its paper sets 0.001")
    if smoothing >= 0.5 and {"robust", "udpo"} & set(kinds):
        raise UserError(f"algo.label_smoothing={smoothing} says that most labels are wrong; give less than 0.5")


@dataclass(frozen=True)
class PairLosses:
    """Each loss type is a method, which gives a value for each pair."""

    pairs: Pairs
    chosen: Tensor  # [pairs]: beta h(chosen)
    rejected: Tensor  # [pairs]: beta h(rejected)
    beta: float
    smoothing: float
    tau: float

    def term(self, kind: LossType, weight: float) -> Term:
        if kind == "sft":
            return Term(-self.pairs.chosen.logp, per="chosen_tokens", weight=weight)
        return Term(getattr(self, kind)(), per="pairs", weight=weight)

    @property
    def margin(self) -> Tensor:
        return self.chosen - self.rejected

    @property
    def margin_per_token(self) -> Tensor:
        return self.chosen / self.pairs.chosen.lengths - self.rejected / self.pairs.rejected.lengths

    def sigmoid(self) -> Tensor:
        """-log sigmoid(m); with smoothing, conservative DPO (Mitchell, 2023)."""
        return logistic(self.margin, self.smoothing).values

    def sigmoid_norm(self) -> Tensor:
        """The same on means over tokens (Lambert et al., 2024)."""
        return -logsigmoid(self.margin_per_token)

    def hinge(self) -> Tensor:
        """RSO's hinge (Liu et al., 2023)."""
        return relu(1 - self.margin)

    def ipo(self) -> Tensor:
        """IPO (Azar et al., 2023), on means over tokens."""
        return ((self.margin_per_token - 0.5) / self.beta).square()

    def exo_pair(self) -> Tensor:
        """EXO (Ji et al., 2024): the KL from the policy's preference to the smoothed label."""
        won, lost = logsigmoid(self.margin), logsigmoid(-self.margin)
        return won.exp() * (won - math.log1p(-self.smoothing)) + lost.exp() * (lost - math.log(self.smoothing))

    def nca_pair(self) -> Tensor:
        """NCA (Chen et al., 2024)."""
        return -logsigmoid(self.chosen) - (logsigmoid(-self.chosen) + logsigmoid(-self.rejected)) / 2

    def robust(self) -> Tensor:
        """Robust DPO (Chowdhury et al., 2024): unbiased if that share of the labels is flipped."""
        flips = self.smoothing
        return (flips * logsigmoid(-self.margin) - (1 - flips) * logsigmoid(self.margin)) / (1 - 2 * flips)

    def bco_pair(self) -> Tensor:
        """BCO (Jung et al., 2024): each side is classified on its own."""
        return -logsigmoid(self.chosen) - logsigmoid(-self.rejected)

    def sppo_hard(self) -> Tensor:
        """SPPO (Wu et al., 2024), with win rates of 1 and 0."""
        return ((self.chosen - 0.5).square() + (self.rejected + 0.5).square()) / self.beta**2

    def apo_zero(self) -> Tensor:
        """APO (D'Oosterlinck et al., 2024), for chosen sides that are better than the model."""
        return torch.sigmoid(-self.chosen) + torch.sigmoid(self.rejected)

    def apo_down(self) -> Tensor:
        """APO, for chosen sides that are worse than the model."""
        return torch.sigmoid(self.chosen) + torch.sigmoid(-self.margin)

    def discopop(self) -> Tensor:
        """DiscoPOP (Lu et al., 2024): a blend of the logistic and the exponential loss."""
        sharp = self.margin / self.tau
        # Multiplied as logarithms, since the exponential alone overflows where its share is 0.
        return -logsigmoid(self.margin) * torch.sigmoid(-sharp) + (logsigmoid(sharp) - self.margin).exp()

    def udpo(self) -> Tensor:
        """UDPO, as TRL has it: a scaled likelihood of labels of which that share is flipped."""
        odds = self.smoothing / (1 - self.smoothing)
        flipped = logsigmoid(-self.margin) + (math.log(odds) if odds else -math.inf)
        return -(1 + odds**0.5) / (1 - odds**0.5) * torch.logaddexp(logsigmoid(self.margin), flipped)
