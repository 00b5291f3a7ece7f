# Online: shuffled, but it passes over the prompts whose samples were all solved.
name: unsolved
solved_reward: 1.0  # a sample is solved if its reward is at least this
patience: 1  # times in a row that all of a prompt's samples must be
revisit: 0.1  # the chance that such a prompt still comes in a pass over the data
