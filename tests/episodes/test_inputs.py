"""An episode's calls merge by their tokens and pictures, and the routing that they report reaches the examples."""

import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from framework.data.example import Example
from framework.online.episodes.episode import Limits, LiveEpisode, Prompt
from framework.online.generation import Sample, StopStrings
from framework.online.rewards import SampleReward
from framework.online.rollouts import Rollout, RolloutGroup, _recorded
from framework.tasks.loader import RolloutLoader
from framework.testing import tiny_model
from tests.episodes.wandering import drew
from tests.runs import Run, on_rank, signal_last_rank

AGENTS = Path(__file__).with_name("wandering.py")
ROW = Example(0, np.array([5, 6], np.int32))


def running(*calls, row=ROW, stop=None):
    """The episode of these calls. Each is a prompt, a sample, and the one expert of each of their tokens."""
    live = LiveEpisode(row, 0, Limits(context=2000))
    for prompt, ids, experts in calls:
        inputs = {"routing": np.array(experts, np.uint8).reshape(-1, 1, 1)} if experts else {}
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(np.array(prompt, np.int32))
        live.answer(live.call(prompt, 9, stop, None), Sample(np.array(ids), None, True, inputs=inputs))
    return live


def group_of(*episodes, by_agent=True):
    rollouts = tuple(Rollout(record, "", SampleReward(1.0, {})) for record in _recorded(episodes))
    return RolloutGroup(episodes[0].example, rollouts, by_agent)


def whole(examples, name="routing"):
    """Each sequence's stream, with the first value of each token."""
    streams = (np.concatenate([e.inputs[name], c.inputs[name]]) for e in examples for c in e.continuations)
    return [stream.reshape(len(stream), -1)[:, 0].tolist() for stream in streams]


def test_calls_make_one_branch_in_which_each_token_keeps_the_routing_of_the_first_call_that_ran_it():
    episode = running(([5, 6], [7, 8], [1, 1, 1, 0]), ([5, 6, 7, 8, 9], [10], [2, 2, 2, 2, 2, 0]))
    assert whole(group_of(episode).examples()) == [[1, 1, 1, 2, 2, 0]]


def test_a_sample_that_a_stop_string_cuts_has_the_routing_of_one_that_stopped_there():
    stop = StopStrings(("7",), lambda ids: "".join(map(str, ids)))
    episode = running(([5, 6], [7, 8, 8], [1, 1, 1, 1, 0]), ([5, 6, 7], [9], [2, 2, 2, 0]), stop=stop)
    assert whole(group_of(episode).examples()) == [[1, 1, 2, 0]]


def test_a_prompt_has_its_first_samples_routing_which_goes_to_other_ranks_once():
    row = Example(0, np.full(1000, 5, np.int32))
    samples = [running((row.prompt, [7, 8], [n] * 1001 + [0]), row=row) for n in range(1, 9)]
    group = group_of(*samples, by_agent=False)
    assert whole(group.examples()) == [[1] * 1000 + [n, 0] for n in range(1, 9)]
    assert pickle.dumps(group.rollouts).count(bytes([1] * 1000)) == 1
    assert bytes([2] * 1000) not in pickle.dumps(group.rollouts)


def test_episodes_share_a_prefix_up_to_where_one_sampled_a_token_under_other_routing():
    def episode(n, drawn):
        first = [4, 5, 6], [7], [n, n, drawn, 0]
        return running(first, ([4, 5, 6, 7, 8, 8], [9 + n], [n, n, n, n, n, n, 0]))

    group = group_of(episode(1, drawn=7), episode(2, drawn=7), episode(3, drawn=8))
    expected = [[1, 1, 7, 1, 1, 1, 0], [1, 1, 7, 1, 1, 2, 0], [1, 1, 8, 3, 3, 3, 0]]
    assert whole(group.examples()) == whole([group.as_one_example(lambda episode: episode.branches)]) == expected


def test_a_call_extends_a_branch_only_if_their_pictures_agree_too():
    def shown(ids, key):
        return Prompt(np.array(ids, np.int32), {"picture": np.array([[0, 0], [key, 0], [0, 0], [0, 0]][: len(ids)])})

    row = Example(0, ROW.prompt, inputs=shown([5, 6], 77).inputs)
    first = shown([5, 6], 77), [7], None
    same, other = (running(first, (shown([5, 6, 7, 8], key), [9], None), row=row) for key in (77, 78))
    expected = [[0, 77, 0, 0, 0], [0, 77, 0], [0, 78, 0, 0, 0]]
    group = group_of(same, other)
    assert [len(example.prompt) for example in group.examples()] == [2, 1]
    assert whole(group.examples(), "picture") == expected
    assert whole([group.as_one_example(lambda episode: episode.branches)], "picture") == expected


def _batches(config, at):
    """The examples of each step that the run takes."""
    batches, following = {}, RolloutLoader.next

    def noting(loader, step, objective):
        batch = following(loader, step, objective)
        batches[step] = batch.examples
        return batch

    with mock.patch.object(RolloutLoader, "next", noting):
        on_rank(config, at)
    return batches


@pytest.mark.slow
def test_routing_reaches_the_trainer_through_ranks_filters_a_lag_iterations_and_a_resume(ranks, tmp_path):
    agent = "env=agent", f"env.function='{AGENTS}:wander'", "reward.functions=[]"
    model = tiny_model(tmp_path / "model", "mixtral", num_local_experts=8, num_experts_per_tok=2)
    settings = (
        *("algo=grpo", "algo.num_generations=3", "algo.rollout_lag=1", "algo.num_iterations=2", "train.steps=4"),
        *("algo.mask_truncated_completions=true", "algo.dynamic_sampling_rounds=1", "generation.stop=[a,b,c]"),
        *(f"generation.name='{AGENTS}:Routed'", "train.batch_size=2", *agent),
    )
    config = Run(model, tmp_path / "run", settings).config()
    (before, _), (after,) = (
        ranks(2).run(_batches, config, {("updating", 0): signal_last_rank}),
        ranks(1).run(_batches, config, {}),
    )
    assert (list(before), list(after)) == ([1], [2, 3, 4])
    assert whole(before[1]) == whole(after[2])
    for example in (example for batch in after.values() for example in batch):
        for c in example.continuations:
            routing, start = np.concatenate([example.inputs["routing"], c.inputs["routing"]]), len(example.prompt)
            assert routing.dtype == np.uint8
            assert routing.all((1, 2)).tolist() == [True] * (start + len(c.ids) - 1) + [False]
            for place in np.flatnonzero(c.trained[1:]):
                assert routing[start + place].tolist() == drew(c.ids[place + 1], start + place)
    assert {bool(c.trained.any()) for batch in after.values() for e in batch for c in e.continuations} == {True, False}
