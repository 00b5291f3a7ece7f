from framework.loss import NonNegative, Pairs, Term, Terms, wins


def slic(pairs: Pairs, delta: NonNegative = 1.0, likelihood_weight: NonNegative = 0.1) -> Terms:
    """SLiC-HF (Zhao et al., 2023): max(0, delta - log p(chosen) + log p(rejected)), plus the chosen side's NLL."""
    margin = pairs.chosen.sum_logp - pairs.rejected.sum_logp
    return Terms(
        loss={
            "hinge_loss": Term((delta - margin).relu(), per="pairs"),
            "nll_loss": Term(-pairs.chosen.logp, per="chosen_tokens", weight=likelihood_weight),
        },
        metrics={"rewards/margins": margin, "rewards/accuracies": wins(margin, 1 - pairs.chosen.sum_logp)},
    )
