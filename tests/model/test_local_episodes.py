"""`generation=local` keeps an episode's keys, values and recurrent states between its turns."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from framework.online.generation import Request, Sampling, StopStrings
from framework.testing.tiny import tiny_tokenizer
from tests import reference
from tests.model.test_local_generation import STOPS, Watched, assert_stock

SAMPLING = Sampling(12, 1.0, 1.0, STOPS)
FIRST, REPLY = np.arange(4, 24, dtype=np.int32), np.arange(30, 37, dtype=np.int32)
EPISODES = 4


def talk(generator, turns):
    """One group's calls, as (prompt, sample). Each turn appends the sample, and a tool's reply."""
    prompts, calls = [FIRST] * EPISODES, []
    for turn in range(turns):
        asked = [Request(prompt, (100 * turn + n,), episodes=(n,)) for n, prompt in enumerate(prompts)]
        calls += [(p, sample) for p, (sample,) in zip(prompts, generator.generate(asked, SAMPLING), strict=True)]
        prompts = [np.concatenate([prompt, sample.ids, REPLY]) for prompt, sample in calls[-EPISODES:]]
    return calls


def new_tokens(turns):
    """The first prompt once; then each reply, shifted by the one token that is always the next step's input."""
    return len(FIRST) - 1 + (turns - 1) * EPISODES * len(REPLY)


@pytest.mark.slow
def test_ten_times_the_turns_cost_ten_times_the_prefill(family):
    name = "qwen3_5_text"
    watched, stock = Watched(family(name)), reference.load(family(name))
    calls = talk(watched, turns=20)
    assert (sum(watched.prefills[:2]), sum(watched.prefills)) == (new_tokens(2), new_tokens(20))
    assert sum(watched.steps) == sum(len(sample.ids) for _, sample in calls)
    for prompt, sample in calls[-EPISODES:]:
        assert_stock(stock, prompt, sample)


def wander(generator, rounds):
    """Episodes that extend, branch from, shorten or repeat any earlier call, and sometimes end."""
    draw, calls = np.random.default_rng(0), []
    sampling = replace(SAMPLING, stop=StopStrings(("b", "c"), tiny_tokenizer().decode))
    texts = [FIRST[:1], FIRST]
    for _ in range(rounds):
        asked = []
        for text in [texts[place] for place in draw.integers(len(texts), size=draw.integers(1, 6))]:
            start = text[: draw.choice([len(text), draw.integers(len(text)) + 1])][:60]
            prompt, count = np.concatenate([start, REPLY[: draw.integers(3)]]), draw.integers(1, 4)
            seeds, episodes = (tuple(draw.integers(high, size=count).tolist()) for high in (10**6, 6))
            asked.append(Request(prompt, seeds, int(draw.integers(1, 15)), episodes * int(draw.random() < 0.8)))
        for request, group in zip(asked, generator.generate(asked, sampling), strict=True):
            calls += [(request.prompt, sample) for sample in group]
            texts += [np.concatenate([request.prompt, sample.ids]) for sample in group]
        generator.end_episodes(draw.integers(6, size=draw.integers(3)).tolist())
    return calls


# With windows, and with recurrent layers.
@pytest.mark.parametrize(("name", "budget"), [("qwen2", 80), pytest.param("qwen3_5_text", 600, marks=pytest.mark.slow)])
def test_any_calls_have_the_stock_log_probs_within_the_budget_and_repeat_bit_for_bit(family, name, budget):
    watched, stock = Watched(family(name), budget), reference.load(family(name))
    with mock.patch("framework.online.local.generator._HEADROOM", 8):
        calls = wander(watched.generator, rounds=8)
        watched.generator.release()
        again = wander(watched.generator, rounds=8)
    assert watched.most_slots <= budget
    for (prompt, sample), (_, repeated) in zip(calls, again, strict=True):
        assert_stock(stock, prompt, sample)
        assert (sample.ids.tobytes(), sample.logps.tobytes()) == (repeated.ids.tobytes(), repeated.logps.tobytes())


def test_nothing_is_kept_past_new_weights_or_the_end_of_its_episodes(llama):
    watched, stock = Watched(llama), reference.load(llama)
    talk(watched, turns=2)
    watched.generate([Request(FIRST, (1, 2))], SAMPLING)  # single turns, which are not kept at all
    watched.generator.end_episodes(range(EPISODES))
    assert not watched.generator._cache._tensors
    talk(watched, turns=2)
    watched.generator.update()
    with torch.no_grad():
        for model in (watched.policy.model, stock):
            model.model.layers[0].self_attn.k_proj.weight *= 2
    for prompt, sample in talk(watched, turns=2):
        assert_stock(stock, prompt, sample)


def test_when_episodes_outgrow_the_budget_those_that_are_still_kept_go_first(llama):
    watched = Watched(llama, budget=3 * 31)
    asked = [Request(np.full(30, 4 + n, np.int32), (n,), episodes=(n,)) for n in range(4)]
    for _ in range(3):
        watched.generate(asked, Sampling(1, 1.0, 1.0, ()))
    assert sum(watched.prefills) == (4 + 1 + 1) * 29
