# With an adapter, the starting policy inside the same model. Otherwise cached, but live online and on a stream.
name: auto
path: null  # another model with the same tokenizer; null is the starting policy
