"""`generation=local`, against the stock model."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from framework.config.model import ModelConfig
from framework.online.generation import Request, Sampling, StopStrings
from framework.online.local.draft import gumbel_noise, pick
from framework.online.local.generator import LocalGenerator
from framework.system import signals
from framework.testing.tiny import tiny_model, tiny_tokenizer
from tests import reference
from tests.model.policies import plain_policy

STOPS = (1, 7, 20, 33)


def requests():
    draw = np.random.default_rng(0)
    shapes = (9, 5), (1, 3), (23, 1), (3, 6)
    return [Request(draw.integers(4, 44, n, np.int32), tuple(range(100 * n, 100 * n + size))) for n, size in shapes]


def assert_stock(stock, prompt, sample, temperature=1.0):
    expected = reference.score(stock, prompt.tolist(), sample.ids.tolist(), temperature=temperature).logp
    np.testing.assert_allclose(sample.logps, expected.detach(), atol=2e-5, rtol=0)


def tokens_of(groups):
    return [sample.ids.tolist() for group in groups for sample in group]


class Watched:
    """A generator that notes the tokens of each pass, and the most slots that its cache has had."""

    def __init__(self, model, budget=65536):
        self.policy, self.prefills, self.steps, self.most_slots = plain_policy(ModelConfig(path=str(model))), [], [], 0
        self.generator = LocalGenerator(self.policy, 2000, budget)
        self.generate = self.generator.generate
        self.policy.module.register_forward_hook(self._note)

    def _note(self, module, inputs, logits):
        (self.steps if len(logits) else self.prefills).append(inputs[0].shape[1])
        held = [len(part) for parts in self.generator._cache._tensors.values() for part in parts]
        self.most_slots = max(self.most_slots, *held)


# The drawn tests decode with the other kinds of layer.
@pytest.mark.slow
@pytest.mark.parametrize("name", ["nemotron_h", "falcon_h1", "kimi_linear", "qwen4_moe_text"])
def test_log_probs_are_the_stock_models_and_any_stop_token_ends_a_sample(family, name):
    generator, stock = (
        LocalGenerator(plain_policy(ModelConfig(path=str(family(name)))), 50),
        reference.load(family(name)),
    )
    groups = generator.generate(requests(), Sampling(20, 0.7, 0.9, STOPS))
    assert [len(group) for group in groups] == [5, 3, 1, 6]
    for request, group in zip(requests(), groups, strict=True):
        for sample in group:
            assert_stock(stock, request.prompt, sample, temperature=0.7)
            assert not np.isin(sample.ids[:-1], STOPS).any()
            assert sample.finished == (sample.ids[-1] in STOPS)
            assert sample.finished or len(sample.ids) == 20


def test_a_shared_prefix_is_run_once_and_a_finished_sample_costs_nothing(llama):
    watched, start = Watched(llama), np.arange(4, 14, dtype=np.int32)
    asked = [replace(request, prompt=np.concatenate([start, request.prompt])) for request in requests()]
    lengths = list(map(len, tokens_of(watched.generate(asked, Sampling(20, 1.0, 1.0, STOPS)))))
    assert len(set(lengths)) > 4
    # A prompt's last token is the first input of decoding.
    prefixes = {tuple(request.prompt[:n]) for request in asked for n in range(1, len(request.prompt))}
    assert watched.prefills == [len(prefixes)]
    assert watched.steps == [sum(length > step for length in lengths) for step in range(max(lengths))]


def test_a_seed_gives_the_tokens_of_its_own_stream_of_gumbel_noise(llama):
    """This is how releases have drawn, so stored runs go on as they would have."""
    stock, sampling = reference.load(llama), Sampling(20, 0.8, 1.0, STOPS)
    for request, group in zip(requests(), Watched(llama).generate(requests(), sampling), strict=True):
        for seed, sample in zip(request.seeds, group, strict=True):
            ids = torch.from_numpy(np.concatenate([request.prompt, sample.ids[:-1]])).long()
            logits = stock(ids[None]).logits[0, -len(sample.ids) :].detach() / 0.8
            blocks = torch.cat([logits, torch.full((len(logits), 5), -torch.inf)], dim=1).view(-1, 7, 7)
            noise = torch.from_numpy(np.random.default_rng(seed).gumbel(size=(len(logits), 2, 7)))
            block = (blocks.logsumexp(2) + noise[:, 0]).argmax(1)
            within = (blocks[torch.arange(len(block)), block] + noise[:, 1]).argmax(1)
            assert sample.ids.tolist() == (7 * block + within).tolist()


@pytest.mark.slow
def test_the_budget_holds_when_every_sample_runs_to_its_limit_and_changes_no_token(family):
    name = "qwen3_5_text"
    sampling, tight = Sampling(30, 1.0, 1.0, ()), Watched(family(name), budget=90)
    expected = Watched(family(name)).generate(requests(), sampling)
    with mock.patch("framework.online.local.generator._HEADROOM", 8):
        found = tight.generate(requests(), sampling)
    assert tight.most_slots == 90
    assert max(tight.steps) > 90 // 30, "samples were not given their room as they grew"
    assert sum(tight.prefills) > 2 * (8 + 22 + 2), "no sample had to step back"
    assert tokens_of(found) == tokens_of(expected)
    for mine, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose([s.logps for s in mine], [s.logps for s in theirs], atol=2e-5, rtol=0)


def test_a_sample_that_is_longer_than_the_budget_runs_alone(llama):
    sampling, tight = Sampling(6, 1.0, 1.0, ()), Watched(llama, budget=4)
    assert tokens_of(tight.generate(requests(), sampling)) == tokens_of(Watched(llama).generate(requests(), sampling))
    assert (set(tight.steps), tight.most_slots) == ({1}, 22 + 6)


def test_contexts_of_several_tiles_have_the_stock_models_log_probs(family):
    name = "gpt_oss"
    draw, stock = np.random.default_rng(0), reference.load(family(name))
    text = draw.integers(4, 44, 1100, np.int32)
    prompts = text, text[:700], np.append(text[:600], 5), text[3:9], text[::-1][:513]
    asked = [Request(prompt, tuple(range(size))) for prompt, size in zip(prompts, (3, 1, 2, 1, 2), strict=True)]
    for request, group in zip(asked, Watched(family(name)).generate(asked, Sampling(11, 1.0, 1.0, ())), strict=True):
        assert_stock(stock, request.prompt, group[-1])


def test_a_requests_limit_and_a_stop_string_cut_a_sample_and_save_the_work(llama):
    watched, sampling, decode = Watched(llama), Sampling(40, 1.0, 1.0, ()), tiny_tokenizer().decode
    whole = tokens_of(watched.generate(requests(), sampling))
    limited = [replace(request, max_new_tokens=n) for request, n in zip(requests(), (3, 99, None, 11), strict=True)]
    limits = [3] * 5 + [40] * 4 + [11] * 6
    assert tokens_of(watched.generate(limited, sampling)) == [ids[:n] for ids, n in zip(whole, limits, strict=True)]

    strings = decode(whole[0][7:9]), decode(whole[6][2:3])
    watched.steps.clear()
    groups = watched.generate(requests(), replace(sampling, stop=StopStrings(strings, decode)))
    for ids, sample in zip(whole, (sample for group in groups for sample in group), strict=True):
        ends = [n for n in range(1, 41) if any(string in decode(ids[:n]) for string in strings)]
        assert (sample.ids.tolist(), sample.finished) == (ids[: min(ends, default=40)], bool(ends))
        assert len(sample.logps) == len(sample.ids)
    assert sum(watched.steps) <= 15 * 40 - 2 * 24


def test_packed_weights_have_the_stock_models_log_probs_and_do_not_outlive_a_call(tmp_path):
    model = tiny_model(
        tmp_path, hidden_size=256, intermediate_size=300, vocab_size=260, mlp_bias=True, initializer_range=0.03
    )
    watched, stock = Watched(model), reference.load(model)
    for _ in range(2):
        with torch.profiler.profile() as profile:
            (group,) = watched.generate(requests()[:1], Sampling(3, 1.0, 1.0, ()))
        if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
            assert sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == 4 * 2 * 3 + 3
        assert_stock(stock, requests()[0].prompt, group[0])
        with torch.no_grad():
            for parameter in (*watched.policy.module.parameters(), *stock.parameters()):
                parameter *= 1.2
    module = watched.policy.module
    assert module.head.product(torch.ones(1, 256)).requires_grad
    module.model.model.layers[0].mlp.up_proj(torch.ones(1, 256)).sum().backward()
    assert module.model.model.layers[0].mlp.up_proj.weight.grad.eq(1).all()


def test_a_signal_ends_generation_at_the_next_token(llama):
    watched = Watched(llama)
    with mock.patch.object(signals, "requested", side_effect=lambda: len(watched.steps) >= 3):
        watched.generate(requests()[:1], Sampling(100, 1.0, 1.0, ()))
    assert len(watched.steps) == 3


def test_tokens_are_drawn_with_the_probabilities_of_transformers_processors():
    temperature, min_p, top_k, top_p = 2, 0.2, 9, 0.6
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits, draws = torch.randn(1, 23, generator=torch.Generator().manual_seed(0)), 20_000
    left = logits / temperature
    for processor in MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or 23), TopPLogitsWarper(top_p):
        left = processor(None, left)
    expected, noise = left.softmax(1)[0], torch.from_numpy(gumbel_noise(0, 0, draws, 23))
    tokens, logps = pick(logits.expand(draws, -1), noise, Sampling(1, temperature, top_p, (), top_k, min_p))
    shares = tokens.bincount(minlength=23) / draws
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()
    torch.testing.assert_close(logps, (logits[0] / temperature).log_softmax(0)[tokens])
