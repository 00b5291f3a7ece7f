"""`generation=local`: generation with the very model that is being trained.

It is part of the core because it runs the trainer's own attention kernels and plans, which are private.

- `generator`: the back end and its decoding loop;
- `draft`: a sample while it is drawn, each token from the sample's own seed;
- `cache`: keys, values and recurrent states: a shared prefix's once, and an episode's between its turns;
- `mixers`: how the model's layers reach the cache, in prefill and in decoding.
"""
