"""A target stream and an input stream, each added as a user's plugin would, and their twins for the reference."""

import torch

from framework.loss import Completions, Term, Terms, Weight, needs
from framework_plugins.models.decoder import Decoder


@needs(streams={"emphasis": 1.0}, sums_tokens=True)
def emphasised(rows: Completions) -> Terms:
    return Terms(Term(-rows.streams["emphasis"] * rows.logp, per=Weight("emphasis")))


class Amplified(Decoder):
    """A model in which the stream `gain` scales each token's embedding."""

    input_streams = ("gain",)

    def prepare(self, model):
        super().prepare(model)
        self.body(model).register_forward_pre_hook(_amplifying, with_kwargs=True)


def _amplifying(body, arguments, keywords):
    ids, gain = keywords.pop("input_ids"), keywords.pop("gain")
    return arguments, keywords | {"inputs_embeds": body.embed_tokens(ids) * (1 + gain[..., None] / 4).to(body.dtype)}


def gains(ids):
    """A sequence's gains. They depend on its last token, so sequences that begin with the same ids may still differ."""
    return [ids[-1] % 3 * (place % 7 == 4) for place in range(len(ids))]


def amplify(stock):
    """Makes a stock model work out the gains of each whole sequence that it is given."""

    def hook(body, arguments, keywords):
        return _amplifying(
            body, arguments, keywords | {"gain": torch.tensor([gains(keywords["input_ids"][0].tolist())])}
        )

    stock.base_model.register_forward_pre_hook(hook, with_kwargs=True)
