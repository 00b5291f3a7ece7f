# Generate with the model that is being trained, on every rank.
defaults:
  - _sampling
  - _self_
name: local
max_batch_tokens: 65536  # keys and values that a rank holds at once: prompts, samples so far, and episodes between turns
gather_weights: true  # under ZeRO-3, hold the whole model while generating; false fetches each layer for each token
max_logp_gap: null  # stop if the first log-probs are further than this from the trainer's; null: 0.01 in float32, else 0.2
