# A linear decay after the warm-up.
name: linear
warmup: 0  # steps, or a share of all steps if below 1
min_lr_ratio: 0.0  # where the decay ends, as a share of optim.lr
