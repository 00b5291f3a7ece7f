functions: ${demo:[demo],[]}  # registered names, file.py:name or package.module:name
weights: null  # one for each function; null is 1 for each
params: {}  # each function's options under its name, as in {math: {column: solution}}
timeout_seconds: 600  # for one call of a function on a rank's samples
sample_timeout_seconds: null  # score samples one by one, and give up on one that takes longer
fallback: unscored  # or a number, as the score of such a sample
retries: 3  # further attempts at samples on which a function raised, or gave NaN
