"""Stock transformers models, made to run packs.

- `source`, `family`, `stored_weights`, `stored_adapter`: what is known of a model before its weights load.
- `loading`, `adapter`, `liger`, `zero3`: loading the weights, and what may go on top.
- `recompute`, `offload`, `mlp_chunks`: holding fewer activations.
- `merging`: a model under an adapter, seen as a stock model.
- `attention`: the function through which a stock model's attention reaches the pack's mixer.
- `head`, `scorer`: log-probs at the targets, and the one module that joins body and head.
- `divergence`: how far the head's distribution is from a teacher's.
- `routers`: the load-balancing loss of a mixture of experts.
- `patterns`: choosing parameters by name.
- `runner`: the loaded model, as the rest of the framework uses it.
- `packed_weights`: faster products for decoding on a CPU.
- `selfcheck`, `twin`: the start-up comparison with the stock forward pass, and a small model to make it in float32.
- `export`: saving a model as `from_pretrained` loads it.
"""
