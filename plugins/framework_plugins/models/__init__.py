"""What model families need beyond their stock classes.

- `decoder`: the default family, whose tokens meet only in attention; and its near kin, such as Llama 4.
- `short_conv`, `gated_delta`, `mamba`: families with convolutions and recurrences along a path.
- `sparse`: families whose attention selects its keys.
- `rerouting`: how a stock layer's tokens reach the mixer, and how a family finds its library of kernels.
"""
