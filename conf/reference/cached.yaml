# Score the run's rows ahead and keep the log-probs on disk, so that no second model stays in memory. Offline only.
name: cached
path: null  # another model with the same tokenizer; null is the starting policy
