# With an adapter, the starting policy inside the same model. Otherwise cached offline and live online.
name: auto
path: null  # another model with the same tokenizer; null is the starting policy
