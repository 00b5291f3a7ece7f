"""An episode's calls merge by their tokens' ids and input streams, and those streams reach the examples."""

import numpy as np

from framework.data.example import Example
from framework.online.episodes.episode import Limits, LiveEpisode
from framework.online.generation import Sample
from framework.online.rewards import SampleReward
from framework.online.rollouts import Rollout, RolloutGroup

ROW = Example(0, np.array([5, 6], np.int32), inputs={"picture": np.array([0, 77])})


def played(*calls):
    """The episode of these calls, each a prompt, a sample and the experts that all of their tokens went to."""
    live = LiveEpisode(ROW, 0, Limits(context=20))
    for prompt, ids, experts in calls:
        inputs = {"experts": np.array(experts)} if experts else {}
        live.answer(
            live.call(np.array(prompt, np.int32), 9, None, None), Sample(np.array(ids), None, True, inputs=inputs)
        )
    return live.record()


def streams(inputs):
    return {name: values.tolist() for name, values in inputs.items()}


def test_a_call_extends_a_branch_only_if_their_input_streams_agree_too():
    first = [5, 6], [7], [0, 0, 3]
    same, other = (played(first, ([5, 6, 7, 8], [9], [0, 0, expert, 1, 2])) for expert in (3, 4))
    assert [streams(branch.inputs) for branch in same.branches] == [{"experts": [3, 1, 2], "picture": [0, 0, 0]}]
    assert [branch.inputs["experts"].tolist() for branch in other.branches] == [[3], [4, 1, 2]]
    assert [branch.trained.tolist() for branch in other.branches] == [[True], [False, False, True]]


def test_a_rows_input_streams_follow_its_tokens_where_episodes_share_only_a_part_of_its_prompt():
    episodes = played(([5, 6], [7], None)), played(([5, 8], [9], None))
    group = RolloutGroup(ROW, tuple(Rollout(each, "", SampleReward(1.0, {})) for each in episodes), by_agent=True)
    assert [streams(example.inputs) for example in group.examples()] == [{"picture": [0, 77]}, {"picture": [0]}]
    whole = group.as_one_example(lambda episode: episode.branches)
    assert [(c.ids.tolist(), c.inputs["picture"].tolist()) for c in whole.continuations] == [
        ([6, 7], [77, 0]),
        ([8, 9], [0, 0]),
    ]
