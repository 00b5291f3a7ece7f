"""The built-in reward functions, which take TRL's arguments.

- `text`: `exact_match`, `format`, `length`, and the reward of the generated task;
- `maths`: `math`, for the right final answer to a maths problem;
- `model`: `reward_model`, a sequence classifier's score.
"""
