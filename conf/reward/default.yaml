functions: ${demo:[demo],[]}  # registered names, file.py:name or package.module:name
weights: null  # one for each function; null is 1 for each
params: {}  # each function's options under its name, as in {math: {column: solution}}
timeout_seconds: 600  # a function that takes longer over a rank's samples ends the run
sample_timeout_seconds: null  # score samples one by one, and give up on one that takes longer
fallback: 0.0  # the score of such a sample; null leaves it unscored
