# optim.lr from the end of the warm-up on.
name: constant
warmup: 0  # steps, or a share of all steps if below 1
