# Mix the sources of data.path=[a,b,...]. An epoch has as many rows as the sources together.
name: weighted
weights: null  # each source's part of an epoch, as in [3, 1]; null is equal parts
