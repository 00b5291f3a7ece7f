"""What model families need beyond their stock classes.

- `decoder`: the default family, whose tokens meet only in attention.
- `keywords`: families whose attention must be told more than their layers tell it, such as Llama 4.
- `short_conv`, `gated_delta`, `mamba`: families with convolutions and recurrences along a path.
- `sparse`, `qwen4`, `glm5`: families whose attention selects its keys.
- `delta_rule`, `state_space`: the two recurrences, by fused kernels or in plain torch; `libraries` finds the kernels.
- `rerouting`: how a stock layer's tokens reach the mixer.
"""
