# What all agents share.
max_tokens: null  # sampled in one episode; null is 8 times generation.max_new_tokens
timeout_seconds: 600  # for one episode, not counting its waits for the model
concurrency: 256  # episodes that a rank runs at once
