"""Constrained output. The drawn tests judge its update in every layout, as `output=constrained`."""

import asyncio
import json
import random
import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import framework
from framework import UserError
from framework.data.example import Constrained, Continuation
from framework.data.tokenize.grammar import Grammars
from framework.data.tokenize.vocabulary import Vocabulary
from framework.online.generation import BadConstraint, Constraint
from framework.online.local.generator import LocalGenerator
from framework.testing import tiny_rows, train
from tests import reference
from tests.drawn.grammars import logps_among
from tests.episodes.test_updates import lines

PROMPT = {"prompt_ids": [7, 8, 9]}
TEXTS = list(map("".join, product("abcde", "x", "0123")))
OPTIONS = ['say "no"\n', "é/😀\\", ""]
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def grammars():
    """Over bytes, with merges that straddle JSON's punctuation. Neither stop token is the tokenizer's own."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<eos>", "<end>", "<call>", "</think>"], pre_tokenizers.ByteLevel.alphabet()
    learning = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(['{"name": "say no", "age": 12}'], learning)
    return Grammars(Vocabulary(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>"), (1, 2)))


def is_person(text):
    person = json.loads(text)
    return list(person) == ["name", "age"] and len(person["name"]) <= 4 and person["age"] in range(100)


@pytest.mark.parametrize(
    ("constraint", "holds"),
    [
        (Constraint.choice(OPTIONS), OPTIONS.__contains__),
        (
            Constraint(f"start: /[a-z]{{0,3}}/ </think> {Constraint.json_schema(PERSON).term}"),
            lambda text: is_person(text.partition("</think>")[2]),
        ),
    ],
)
def test_any_walk_through_the_allowed_tokens_meets_the_constraint_and_then_stops(grammars, constraint, holds):
    grammar, draw = grammars.of(constraint, (1, 2)), random.Random(0)
    for _ in range(20):
        matcher, ids, counts = grammars.matcher(grammar), [], []
        while not ids or ids[-1] not in (1, 2):
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            ids.append(draw.choice(allowed))
            counts.append(len(allowed))
            assert matcher.consume_token(ids[-1])
        assert holds(grammars.tokenizer.decode(ids[:-1]))
        assert grammars.traced(grammar, np.array(ids)).forced.tolist() == [count == 1 for count in counts]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"json_schema": "{}"}, "must be an object"),
        ({"choice": "yes"}, "list of one or more strings"),
    ],
)
def test_a_constraint_that_cannot_be_met_is_refused_with_the_cause(grammars, setting, cause):
    with pytest.raises(BadConstraint, match=cause):
        grammars.of(Constraint.of(setting), (1, 2))


def test_forced_tokens_stay_where_they_are_when_a_continuation_is_cut():
    spans = Constrained("a", np.array([True, False, True]), 4), Constrained("b", np.array([False, True]), 1)
    trained, chosen = np.isin(range(9), [2, 3, 4, 6, 7]), [3, 6]
    whole = Continuation(np.arange(9), trained, streams={"place": np.flatnonzero(trained)}, constrained=spans)
    for start, stop in product([0, 2, 5, 6], [*range(6, 11), None]):
        part = whole.cut(start, stop).without_forced()
        assert part.ids[part.trained].tolist() == part.streams["place"].tolist()
        assert part.streams["place"].tolist() == [place for place in chosen if place in part.ids]


def _sampling_and_scoring(model):
    stock = reference.load(model)
    with framework.Trainer(
        f"model.path='{model}'", "generation.temperature=0.7", "generation.max_new_tokens=6"
    ) as trainer:

        def drawn(texts, **how):
            samples = trainer.sample([PROMPT], n=8, constraint={"choice": texts}, **how)[0]
            assert all(sample.finished and sample.text in texts for sample in samples)
            return samples

        free = {"prompt_ids": PROMPT["prompt_ids"], "completion_ids": [4, 27, 30, 1]}
        for how in ({}, {"top_k": 1}, {"top_k": 9}, {"top_p": 0.01}, {"min_p": 1.0}):
            samples = drawn(TEXTS, **how)
            assert (len({sample.text for sample in samples}) > 1) == (how in ({}, {"top_k": 9}))
            # The same tokens under another constraint share a pack with them, as does a row that has none.
            narrow = [samples[0].text, "bz"]
            twin = next(sample for sample in drawn(narrow, temperature=50) if sample.text == narrow[0])
            *scored, (unconstrained,) = trainer.logprobs([*(sample.row() for sample in (*samples, twin)), free])
            for sample, (ours,), texts in zip((*samples, twin), scored, [*[TEXTS] * 8, narrow], strict=True):
                expected = logps_among(stock, PROMPT["prompt_ids"], sample.ids.tolist(), texts, 0.7)
                np.testing.assert_allclose(ours, expected, atol=1e-5)
                np.testing.assert_allclose(ours if sample is twin else sample.logps, expected, atol=1e-5)
            whole = reference.score(stock, *free.values(), 0.7).logp
            np.testing.assert_allclose(unconstrained, whole.detach(), atol=1e-5)
            rows = [sample.row(advantage=1.0) for sample in samples]
            assert trainer.forward_backward(rows, "grpo", weight=0)["trained_tokens"] == 2 * len(rows)

        metrics = trainer.forward_backward([sample.row(advantage=1.0) for sample in drawn(["ab"])], "grpo")
        assert (metrics["trained_tokens"], trainer.optim_step()["grad_norm"]) == (0, 0)
        with pytest.raises(UserError, match=r"generation\.constraint: .*no token can come next"):
            trainer.sample([PROMPT], constraint={"regex": "[a&&b]"})


@pytest.mark.slow
def test_both_sides_log_probs_are_over_what_the_grammar_allows_however_the_sampler_truncates(ranks, llama):
    ranks(1).run(_sampling_and_scoring, llama)


async def agent(row, llm):
    """Four calls at once on one prompt, of which one runs into a dead end; and one that is never made."""
    dead_end = Constraint('start: "a" NOTHING\nNOTHING: /[a&&b]/')
    constraints = [Constraint.choice(TEXTS), Constraint.regex("zz[0-9]"), None, dead_end, Constraint.regex("(")]
    calls = (llm.generate(row["prompt_ids"], max_new_tokens=4, constraint=own) for own in constraints)
    *samples, late, early = await asyncio.gather(*calls, return_exceptions=True)
    assert (type(late), type(early)) == (BadConstraint, BadConstraint)
    assert re.fullmatch("[a-e]x[0-3]<eos>zz[0-9]<eos>", "".join(llm.tokenizer.decode(s.ids) for s in samples[:2]))
    llm.count("free_tokens", len(samples[2].ids))
    return llm.seed % 3


class OneRound(LocalGenerator):
    def generate(self, requests, sampling):
        assert len({request.grammar for request in requests}) == (4 if requests[0].episodes else 1)
        return super().generate(requests, sampling)


class Silent(LocalGenerator):
    takes_grammars = False


class Heedless(LocalGenerator):
    def generate(self, requests, sampling):
        return super().generate([replace(request, grammar=None) for request in requests], sampling)


def run(ranks, llama, folder, backend):
    words = f"algo=grpo algo.num_generations=3 train.steps=1 train.batch_size=2 env=agent env.function={__file__}:agent"
    words += f" reward.functions=[] checkpoint.at_end=false generation.name={__file__}:{backend}"
    return train(ranks(1), llama, tiny_rows("prompts")[:2], folder, *words.split())


def test_calls_with_different_constraints_share_a_round_and_a_bad_one_fails_alone(ranks, llama, tmp_path):
    (metrics,) = run(ranks, llama, tmp_path, "OneRound").metrics
    assert (metrics["frac_failed"], metrics["episodes/calls"]) == (0, 3)
    assert metrics["sampling/sampling_logp_difference/mean"] < 1e-5
    # Lengths count all eight constrained tokens of an episode, and the loss only the three that were chosen.
    free = metrics["episodes/free_tokens"]
    assert metrics["completions/mean_length"] == pytest.approx(free + 8)
    assert np.mean([len(line["completion_ids"]) for line in lines(tmp_path)]) == pytest.approx(free + 8)
    assert metrics["trained_tokens"] == round(6 * (free + 3))


@pytest.mark.parametrize(("backend", "cause"), [("Silent", "takes_grammars"), ("Heedless", "its constraint forbids")])
@pytest.mark.slow
def test_a_back_end_that_would_pass_over_a_constraint_is_refused(ranks, llama, tmp_path, backend, cause):
    with pytest.raises(Exception, match=cause):
        run(ranks, llama, tmp_path, backend)
