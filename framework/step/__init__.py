"""The arithmetic of one step: from a batch of examples to a gradient and its metrics.

- `objective`: the loss, with its options bound and its needs settled.
- `advantages`: calls its function from rewards to advantages.
- `feed`: supplies each step's batch.
- `reference`, `logp_cache`: the reference's log-probs, live or from disk.
- `passes`: deals a batch into packs, and runs them through the model.
- `records`: builds the loss's argument for each pack.
- `totals`, `tally`: the step's denominators, and the sums that they divide.
- `stock_step`: the same step on stock transformers, for `task=verify`.
"""
