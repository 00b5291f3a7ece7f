steps: null  # optimizer steps; wins over epochs
epochs: 1
seed: 0
batch_size: ${demo:4,8}  # rows in a step, over all ranks; online, prompts
micro_tokens: null  # a rank's share of a pack; null grows with the longest example
