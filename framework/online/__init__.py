"""Training on the policy's own samples: from prompts to rewarded rollouts.

- `worker`: the rollout worker, which samples and rewards a batch on all ranks. Start here.
- `generation`: the interface of a generation back end. `local` generates with the model that is being trained.
- `episodes`: agents, whose calls to the model become sequences. One turn is the default agent.
- `rewards`: calling the user's reward functions.
- `rollouts`: episodes with their rewards, as examples, metrics and lines of the logs.
- `selection`: the best of each row's samples, as rows to train on.
- `checks`: mistakes in the settings, a generator with the wrong weights, and batches that teach nothing.
- `event_loop`, `user_code`: the loops and threads on which all this runs, and the failures of the user's code.
"""
