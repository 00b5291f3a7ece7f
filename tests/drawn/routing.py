"""A sampler that sends tokens to other experts than its routers would, and the twin that forces a stock model alike.

The experts follow from a token's id and position, so the twin needs no record. It leaves the router's code alone, and
replaces its result by the family's published formula.
"""

from contextlib import contextmanager
from unittest import mock

import torch

from framework.online.local.generator import LocalGenerator


def experts_for(ids, positions, place, k, experts):
    """[tokens, k], in the routed layer at that place."""
    return ((ids + 3 * positions + 5 * place).reshape(-1, 1) + torch.arange(k)) % experts


class Skewed(LocalGenerator):
    """Local generation under `experts_for`. Recording is left to the back end."""

    def __post_init__(self):
        super().__post_init__()
        self.max_logp_gap = None  # that check is of a model that routes for itself

    def generate(self, requests, sampling):
        routers, decoding = self.policy.routers, self.policy.decoding

        @contextmanager
        def skewing(gather):
            def skewed(ids, positions, *more, **pictures):
                places = range(len(routers.layers))
                stream = [experts_for(ids, positions, place, routers.k, routers.experts) + 1 for place in places]
                with routers.forcing(torch.stack(stream, dim=1)):
                    return decode(ids, positions, *more, **pictures)

            with decoding(gather) as decode:
                skewed.encode = getattr(decode, "encode", None)
                yield skewed

        with mock.patch.object(self.policy, "decoding", skewing):
            return super().generate(requests, sampling)


def skew(stock, seen=None):
    """Makes a stock model follow `experts_for` but at a sequence's last token, which no sampler runs.

    `seen` gets (logits, the router's own choice, the choice made) for each call of a router.
    """
    given = {}

    def note(_, arguments, keywords):
        ids = given["ids"] = keywords["input_ids"]
        mask = keywords.get("attention_mask")
        lengths = (torch.ones_like(ids) if mask is None else mask).sum(1, keepdim=True)
        given["ran"] = (torch.arange(ids.shape[1]) < lengths - 1).reshape(-1, 1)

    def replace(router, _, result):
        (logits, _, own), ids = result, given["ids"]
        forced = experts_for(ids, torch.arange(ids.shape[1]), router.place, own.shape[1], logits.shape[1])
        chosen = forced.where(given["ran"], own)
        if hasattr(router, "e_score_correction_bias"):  # DeepSeek-V3: the bias and the groups only choose
            weights, factor = logits.sigmoid().gather(1, chosen), router.routed_scaling_factor
        else:
            weights, factor = logits.softmax(1).gather(1, chosen), 1
        if getattr(router, "norm_topk_prob", True):
            weights = weights / weights.sum(1, keepdim=True)
        if seen is not None:
            seen.append((logits, own, chosen))
        return logits, factor * weights, chosen

    getattr(stock, "get_base_model", lambda: stock)().base_model.register_forward_pre_hook(note, with_kwargs=True)
    for place, router in enumerate(m for m in stock.modules() if type(m).__name__.endswith("Router")):
        router.place = place
        router.register_forward_hook(replace)
    return stock
