"""How `generation=vllm_server` places, bounds and drops requests, against stand-in servers that hold their answers."""

import asyncio
import queue
import threading
from concurrent.futures import wait
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from framework.cli.compose import compose
from framework.config.model import ModelConfig
from framework.errors import UserError
from framework.online.checks import configured_generator
from framework.online.generation import Request, Sampling, StopStrings
from framework.testing.tiny import tiny_tokenizer
from framework_plugins.generation.vllm.client import Server, ServerFault
from framework_plugins.generation.vllm.server import logprobs_modes
from tests.model.policies import plain_policy
from tests.pretend import vllm_stand_in

SAMPLING = Sampling(6, 1.0, 1.0, ())
SECONDS = 60  # for what must happen at once


class Held(vllm_stand_in.Routes):
    """Notes each request's seed as it arrives, and answers only while the gate is open."""

    def __init__(self, folder):
        super().__init__(folder)
        self.arrivals, self.gate = queue.SimpleQueue(), threading.Event()
        self.gate.set()

    def completions(self, prompt, **settings):
        self.arrivals.put(settings["seed"])
        self.gate.wait(SECONDS)
        return super().completions(prompt, **settings)

    def seeds(self, count):
        """The next seeds to arrive, which must be all that have."""
        found = {self.arrivals.get(timeout=SECONDS) for _ in range(count)}
        with pytest.raises(queue.Empty):
            self.arrivals.get(timeout=0.2)
        return found


@pytest.fixture
def connect(llama, tmp_path):
    """`connect(servers, *overrides)` gives a back end that has sent its weights to them."""

    def connected(servers, *overrides):
        urls = [stack.enter_context(vllm_stand_in.serving(llama, routes))[0] for routes in servers]
        for routes in servers:
            stack.callback(routes.gate.set)
        settings = "algo=grpo", "generation=vllm_server", f"generation.url={urls}", f"run.dir='{tmp_path}'"
        build = configured_generator(compose([*settings, f"model.path='{llama}'", *overrides]))
        generator = stack.enter_context(closing(build(plain_policy(ModelConfig(path=str(llama))), 50)))
        generator.update()
        return generator

    with ExitStack() as stack:
        yield connected


def call(seed, episode=None):
    return Request(np.array([5, 6, 7], np.int32), (seed,), episodes=() if episode is None else (episode,))


@pytest.mark.slow
def test_an_episode_stays_on_its_server_and_a_new_one_goes_where_others_have_ended(connect, llama):
    first, second = servers = Held(llama), Held(llama)
    generator = connect(servers)
    for seeds in ((0, 1, 2, 3), (11, 13, 12, 10)):  # the last digit tells the episode
        wait([generator.submit(call(seed, episode=2 * (seed % 10)), SAMPLING) for seed in seeds])
    generator.generate([call(seed, episode=2 * (seed % 10)) for seed in (23, 20, 22, 21)], SAMPLING)
    homes = [first.seeds(6), second.seeds(6)]
    assert [len({seed % 10 for seed in seeds}) for seeds in homes] == [2, 2]

    generator.end_episodes([2 * (seed % 10) for seed in homes[1]])
    wait([generator.submit(call(n, episode=n), SAMPLING) for n in (30, 31)])
    assert (first.seeds(0), second.seeds(2)) == (set(), {30, 31})


@pytest.mark.slow
def test_max_requests_counts_groups_and_a_cancelled_request_gives_up_its_place(connect, llama):
    allowed = 2 * 3
    server = Held(llama)
    generator = connect([server], "generation.max_requests=2", "algo.num_generations=3")
    server.gate.clear()
    futures = [generator.submit(call(n, n), SAMPLING) for n in range(allowed + 2)]
    assert server.seeds(allowed) == set(range(allowed))

    assert futures.pop(allowed).cancel()  # it was still waiting, and is never sent
    assert futures.pop(0).cancel()
    assert server.seeds(1) == {allowed + 1}
    server.gate.set()
    assert all(len(future.result(SECONDS)[0].ids) == 6 for future in futures)


def test_closing_ends_what_is_in_flight_and_what_comes_later(connect, llama):
    server = Held(llama)
    generator = connect([server], "generation.max_requests=1")
    server.gate.clear()
    futures = [generator.submit(call(n), SAMPLING) for n in range(2)]
    server.seeds(1)
    generator.close()
    generator.end_episodes([0])
    assert [future.cancelled() for future in futures] == [True, True]
    assert isinstance(generator.submit(call(2), SAMPLING).exception(SECONDS), ServerFault)


def test_an_answer_from_a_server_that_has_restarted_is_refused_and_asked_for_again(connect, llama):
    server = Held(llama)
    generator = connect([server])
    (before,) = generator.submit(call(1, episode=1), SAMPLING).result(SECONDS)
    server.__init__(llama)
    with pytest.raises(ServerFault, match="has lost this run's weights"):
        generator.submit(call(1, episode=1), SAMPLING).result(SECONDS)
    ((after,),) = generator.generate([call(1, episode=1)], SAMPLING)
    np.testing.assert_array_equal(after.logps, before.logps)


@pytest.mark.parametrize(
    ("user", "no_proxy", "expected", "proxied"),
    [("me:pw@", "10.0.0.0/8, 127.0.0.1", "Basic bWU6cHc=", False), ("", "10.0.0.0/8", "Bearer key", True)],
)
def test_a_call_takes_its_key_and_proxy_from_the_environment(llama, monkeypatch, user, no_proxy, expected, proxied):
    seen, answer = [], vllm_stand_in._Handler.do_GET
    monkeypatch.setattr(
        vllm_stand_in._Handler, "do_GET", lambda h: (seen.append(h.headers["Authorization"]), answer(h))
    )
    with vllm_stand_in.serving(llama) as (url, directly), vllm_stand_in.serving(llama) as (proxy, through_proxy):
        for name, value in {"VLLM_API_KEY": "key", "http_proxy": proxy, "no_proxy": no_proxy}.items():
            monkeypatch.setenv(name, value)
        asyncio.run(Server(url.replace("//", f"//{user}"), SECONDS).get("/weight_info"))
    assert (seen, bool(directly), bool(through_proxy)) == ([expected], not proxied, proxied)


class Listing(Held):
    """Keeps the names of the weights that it was last given."""

    def collective_rpc(self, method, kwargs):
        self.names = load_file(Path(kwargs["weights_path"], "model.safetensors")).keys()
        super().collective_rpc(method, kwargs)


def test_frozen_weights_are_sent_again_only_to_a_server_that_has_restarted(connect, llama):
    server = Listing(llama)
    generator = connect([server])
    whole = set(server.names)
    generator._weights.policy.model.model.layers[0].requires_grad_(False)
    generator.update()
    assert set(server.names) == {name for name in whole if "layers.0" not in name} != whole
    server.__init__(llama)
    generator.update()
    assert set(server.names) == whole


class Uncached(Held):
    def server_info(self):
        uncached = {"cache_config": {"enable_prefix_caching": False}}
        return {"vllm_config": super().server_info()["vllm_config"] | uncached}


def test_episodes_on_a_server_without_a_prefix_cache_bring_a_warning(connect, llama, capsys):
    connect([Uncached(llama)], "env=agent", "env.function=tests.drawn.toys:agent")
    assert "`--enable-prefix-caching`" in capsys.readouterr().err


class Hasty(Held):
    """A server whose tokenizer sees a stop string in every first token."""

    def completions(self, prompt, **settings):
        answer = super().completions(prompt, **settings | ({"max_tokens": 1} if "stop" in settings else {}))
        return {"choices": [choice | {"stop_reason": settings.get("stop", [None])[0]} for choice in answer["choices"]]}


def test_a_sample_ends_at_our_stop_string_although_the_server_sees_another(connect, llama):
    generator, decode = connect([Hasty(llama)]), tiny_tokenizer().decode
    ((whole,),) = generator.generate([call(3)], SAMPLING)
    stop = StopStrings((decode(whole.ids[:3].tolist()),), decode)
    ((cut,),) = generator.generate([call(3)], Sampling(6, 1.0, 1.0, (), stop=stop))
    assert (cut.ids.tolist(), cut.logps.tolist()) == (whole.ids[:3].tolist(), whole.logps[:3].tolist())
    assert (whole.finished, cut.finished) == (False, True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("generation.top_k=5", "gives processed_logprobs.*`--logprobs-mode raw_logprobs`"),
        ("generation.min_p=0.1 generation.temperature=0.6", "min_p=0.1 with .*=0.6.* or generation=vllm,"),
    ],
)
def test_log_probs_that_would_bias_the_correction_are_refused(connect, llama, overrides, message):
    with pytest.raises(UserError, match=message):
        connect([Held(llama)], *overrides.split())


def test_a_run_takes_the_servers_whose_log_probs_are_right_for_it():
    config = compose(["algo=grpo", "generation.temperature=0.6", "generation.top_k=0"])
    assert logprobs_modes(config) == ("processed_logprobs",)
