# Mix the sources of data.path=[a,b,...] by their tokens. An epoch has as many rows as the sources together.
name: weighted_tokens
weights: null  # each source's part of an epoch's trained tokens, as in [3, 1]; null is equal parts
