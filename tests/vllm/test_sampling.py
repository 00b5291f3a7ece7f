"""What each real back end draws under each way of sampling and under grammars, against stock transformers."""

import time
from contextlib import closing
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from framework.cli.compose import compose
from framework.config.model import ModelConfig
from framework.online.checks import configured_generator
from framework.online.generation import Constraint, Request, Sampling, StopStrings
from framework.testing.tiny import tiny_tokenizer
from tests import reference
from tests.drawn.grammars import logps_among
from tests.model.policies import plain_policy

PROMPT = np.arange(10, 30, dtype=np.int32)
GROUP = Request(PROMPT, tuple(range(2**62, 2**62 + 12)))
TOKENS = 24
WARPERS = {"top_k": (5, TopKLogitsWarper), "top_p": (0.6, TopPLogitsWarper), "min_p": (0.3, MinPLogitsWarper)}
TOKENIZER = tiny_tokenizer()
STOP = 3  # which is not the token at which vLLM would end a grammar
LANGUAGES = [list(map("".join, product("abcde", "x", "0123", ("", ".y")))), ["a", "ax0", "b"]]


def text(ids):
    return TOKENIZER.decode(list(ids))


def draw(generator, temperature):
    """The same group under each way of sampling."""
    generator.update()
    plain = Sampling(TOKENS, temperature, 1.0, ())
    ways = {"plain": plain, "again": plain, "greedy": replace(plain, temperature=0.0, top_k=3)}
    ways |= {name: replace(plain, **{name: value}) for name, (value, _) in WARPERS.items()}
    groups = {name: generator.generate([GROUP], sampling)[0] for name, sampling in ways.items()}
    groups["short"], groups["third"] = generator.generate(
        [replace(GROUP, max_new_tokens=5), Request(PROMPT, GROUP.seeds[2:3], episodes=(7,))], plain
    )
    stop = StopStrings(stop_strings(groups["plain"]), TOKENIZER.decode)
    return groups | {"stop": generator.generate([GROUP], replace(plain, stop=stop))[0]}


def stop_strings(group):
    """A string of several tokens, the end of any special token, and more than a server takes."""
    return text(group[0].ids[4:7]), ">", "never", "ever", text(group[1].ids[1:4])


def assert_follows_grammars(generator, model, sampling):
    """Two grammars, and a request with none, in one batch."""
    grammars, stock = plain_policy(ModelConfig(path=str(model))).grammars, AutoModelForCausalLM.from_pretrained(model)
    requests = [replace(GROUP, grammar=grammars.of(Constraint.choice(texts), (STOP,))) for texts in LANGUAGES]
    generator.update()
    *groups, free = generator.generate([*requests, GROUP], sampling)
    assert generator.takes_grammars
    for texts, group in zip(LANGUAGES, groups, strict=True):
        assert len({tuple(sample.ids) for sample in group}) > 1
        for sample in group:
            assert (sample.ids[-1], grammars.tokenizer.decode(sample.ids[:-1]) in texts) == (STOP, True)
            expected = logps_among(stock, PROMPT, sample.ids.tolist(), texts, sampling.temperature, STOP)
            np.testing.assert_allclose(sample.logps, expected, atol=1e-3)
    whole = reference.score(stock, PROMPT.tolist(), free[0].ids.tolist(), sampling.temperature)
    np.testing.assert_allclose(free[0].logps, whole.logp.detach(), atol=1e-3)


def opened(policy, longest, *settings):
    return closing(configured_generator(compose(["algo=grpo", *settings]))(policy, longest))


def draw_in_engine(model, temperature):
    with opened(plain_policy(ModelConfig(path=str(model))), 100, "generation=vllm") as engine:
        assert_follows_grammars(engine, model, Sampling(8, temperature, 0.95, (STOP,), top_k=3))
        return draw(engine, temperature)


def connected(server, model, folder, policy=None):
    settings = (
        "generation=vllm_server",
        f"generation.url='{server.url}'",
        f"model.path='{model}'",
        f"run.dir='{folder}'",
    )
    return opened(policy or plain_policy(ModelConfig(path=str(model))), 400, *settings)


@torch.no_grad()
def logits_of(stock, sample, temperature):
    return stock(torch.tensor([[*PROMPT, *sample.ids]])).logits[0, len(PROMPT) - 1 : -1] / temperature


def assert_drawn_as_asked(groups, model, temperature, without_logps=()):
    stock = AutoModelForCausalLM.from_pretrained(model)
    for name, group in groups.items():
        for sample in group:
            logps = logits_of(stock, sample, 1 if name == "greedy" else temperature).log_softmax(1)
            assert name != "greedy" or sample.ids.tolist() == logps.argmax(1).tolist()
            if name in without_logps:
                assert sample.logps is None
            else:
                np.testing.assert_allclose(sample.logps, logps[range(len(logps)), sample.ids.tolist()], atol=1e-3)

    for name, (value, warper) in WARPERS.items():
        kept = {
            way: torch.cat(
                [
                    warper(value)(None, logits_of(stock, s, temperature))[range(TOKENS), s.ids.tolist()]
                    for s in groups[way]
                ]
            ).isfinite()
            for way in (name, "plain")
        }
        assert (kept[name].all(), kept["plain"].all()) == (True, False)
        assert len({tuple(sample.ids) for sample in groups[name]}) > 1

    ids = {name: [sample.ids.tolist() for sample in group] for name, group in groups.items()}
    assert (ids["again"], ids["third"], len(ids["greedy"])) == (ids["plain"], ids["plain"][2:3], 12)
    assert ids["short"] == [sample[:5] for sample in ids["plain"]]

    strings = stop_strings(groups["plain"])
    spelled = [[n for n in range(TOKENS + 1) if any(s in text(x[:n]) for s in strings)] for x in ids["plain"]]
    assert ids["stop"] == [x[: min(ends, default=TOKENS)] for x, ends in zip(ids["plain"], spelled, strict=True)]
    assert [sample.finished for sample in groups["stop"]] == [bool(ends) for ends in spelled]
    assert any(text(sample).endswith(">") for sample in ids["stop"])


def test_the_engine_has_whole_log_probs_at_any_temperature_and_truncation_and_over_what_a_grammar_allows(ranks, model):
    first, second = ranks(2).run(draw_in_engine, model, 1.4)
    assert_drawn_as_asked(first, model, 1.4)
    assert [sample.ids.tolist() for sample in first["top_p"]] == [sample.ids.tolist() for sample in second["top_p"]]


@pytest.mark.parametrize(("which", "temperature", "without_logps"), [(0, 1.4, WARPERS), (1, 1.0, ())])
def test_a_server_gives_log_probs_only_where_they_are_right(
    servers, model, tmp_path, which, temperature, without_logps
):
    with connected(servers[which], model, tmp_path) as generator:
        assert_drawn_as_asked(draw(generator, temperature), model, temperature, without_logps)


def test_a_server_takes_grammars_if_it_has_llguidance_and_a_tokenizer(servers, model, tmp_path):
    with connected(servers[0], model, tmp_path) as generator:
        assert_follows_grammars(generator, model, Sampling(8, 1.4, 1.0, (STOP,)))
    with connected(servers[1], model, tmp_path) as generator:
        assert not generator.takes_grammars


def test_a_server_stops_working_at_a_stop_string_and_on_a_cancelled_request(servers, model, tmp_path):
    server, long = servers[0], Sampling(380, 1.4, 1.0, ())

    def until(running):
        while bool(server.metric("num_requests_running")) != running:
            time.sleep(0.01)

    with connected(server, model, tmp_path) as generator:
        generator.update()
        before = server.metric("generation_tokens_total")
        generator.submit(GROUP, replace(long, stop=StopStrings(tuple("abcd"), TOKENIZER.decode))).result()
        until(running=False)
        future = generator.submit(GROUP, long)
        until(running=True)
        assert future.cancel()
        until(running=False)
    assert server.metric("generation_tokens_total") - before < 12 * 380
