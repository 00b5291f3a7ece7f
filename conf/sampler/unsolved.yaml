# Online: shuffled, but it passes over the prompts whose samples were all solved.
name: unsolved
solved_reward: ${eval.pass_reward}  # the score that the deciding reward, eval.pass_function, must reach
patience: 1  # times in a row that all of a prompt's samples must be
revisit: 0.1  # the chance that such a prompt still comes in a pass over the data
