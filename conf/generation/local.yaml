# Generate with the model that is being trained, on every rank.
defaults:
  - _sampling
  - _self_
name: local
max_batch_tokens: 65536  # keys and values that a rank holds at once: prompts, and room for their samples
gather_weights: true  # under ZeRO-3, hold the whole model while generating; false fetches each layer for each token
