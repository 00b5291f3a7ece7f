"""Stock transformers models, made to run packs.

- `source`, `stored`, `family`: what is known of a model before its weights load.
- `loading`, `adapter`, `zero3`: loading the weights, LoRA on top of them, and parameters that ZeRO-3 has sharded.
- `experts`: routed experts, and LoRA on them.
- `attention`: the function through which a stock model's attention reaches the pack's mixer.
- `head`, `routers`: log-probs at the targets, and the load-balancing loss of a mixture of experts.
- `loss_parameters`: the parameters that a loss owns, such as a value head's.
- `tower`: a vision tower, run on each picture once.
- `runner`: the module that joins body and head, and the loaded model as the rest of the framework uses it.
- `activations`: checkpointing, offloading and chunked MLPs.
- `fused`, `compiled`: norms, RoPE and MLPs as kernels of `torch.compile`.
- `packed_weights`: faster products for decoding on a CPU.
- `selfcheck`: the start-up comparison with the stock forward pass.
- `export`: saving a model as `from_pretrained` loads it.
"""
