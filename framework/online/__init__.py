"""Training on the policy's own samples: from prompts to rewarded rollouts, and from those to a step's batch.

- `generation`, `samples`: the interface of a generation back end, and the checks on what one gives.
- `stop_strings`: where a sample ends.
- `episodes`: agents, whose calls to the model become sequences. One turn is the default agent.
- `rewards`, `scoring`: calling the user's reward functions, and what they get of an episode.
- `rollouts`, `groups`: sharing out episodes and rewards among the ranks, and what comes back.
- `shaping`: adds to the rewards, and filters groups.
- `examples`, `lines`: rollouts as examples with advantages, and as lines of JSON.
- `cycles`, `feed`: the rollouts of several steps, and the queue that gives them to the loop.
- `selection`: the best of each row's samples, as rows to train on.
- `evaluation`, `metrics`, `timings`, `alarms`: what is measured and reported.
- `checks`, `logp_check`: mistakes in the settings, and a generator with the wrong weights.
- `setup`: puts these together.
"""
