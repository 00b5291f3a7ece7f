"""What the drawn constraints allow, found by listing all the texts that they match. A tiny token is one character."""

from itertools import product

import torch

from framework.testing.tiny import tiny_tokenizer
from tests import reference

_MIDDLES = ["".join(own) for size in (1, 2) for own in product("0123456789abc", repeat=size)]
# The texts of the run's `generation.constraint`, and of the one that the drawn agent gives its second call.
_OF_THE_RUN = [*map("".join, product("abcdefgh", "x", _MIDDLES, ("", ".y"))), *map("".join, product("ijkl", repeat=2))]
_OF_A_LATER_CALL = ["qaxe", "qax1", "qby", "qb"]
_IDS = tiny_tokenizer().get_vocab()
_LETTERS = {token: letter for letter, token in _IDS.items()}


def allowed_after(texts, drawn, stop=1):
    """The tokens that can follow those drawn, in a sample that is one of `texts` and then the stop token."""
    start = "".join(_LETTERS.get(token, "<") for token in drawn)
    samples = ([*map(_IDS.get, text), stop] for text in texts if text.startswith(start))
    return sorted({ids[len(drawn)] for ids in samples if ids[: len(drawn)] == drawn})


def with_choices(line):
    """A line of rollouts.jsonl whose trained tokens are those that had alternatives, and know them."""
    whole = line["prompt_ids"] + line["completion_ids"]
    sequences = line.get("sequences") or [{"ids": whole, "trained": [[len(line["prompt_ids"]), len(whole)]]}]
    found = [_with_choices(list(own["ids"]), own["trained"]) for own in sequences]
    calls = (new["ids"][slice(*span)] for old, new in zip(sequences, found, strict=True) for span in old["trained"])
    return line | {"sequences": found, "choices": [sum(type(own) is reference.Chosen for own in ids) for ids in calls]}


def _with_choices(ids, samples):
    trained = []
    for (start, end), texts in zip(samples, (_OF_THE_RUN, _OF_A_LATER_CALL), strict=False):
        for place in range(start, end):
            among = allowed_after(texts, ids[start:place])
            assert ids[place] in among
            if len(among) > 1:
                ids[place] = reference.Chosen(ids[place])
                ids[place].among = among
                trained.append([place, place + 1])
    return {"ids": ids, "trained": trained}


@torch.no_grad()
def logps_among(stock, prompt, ids, texts, temperature, stop=1):
    """A stock model's log-prob of each token of a sample, among those that could have stood in its place."""
    logits = stock(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 :] / temperature
    among = (allowed_after(texts, ids[:place], stop) for place in range(len(ids)))
    return [
        float(own[token] - own[others].logsumexp(0)) for own, token, others in zip(logits, ids, among, strict=False)
    ]
