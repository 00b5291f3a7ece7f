"""The stored format of a checkpoint, which any layout can write and any other can read.

- `store`: a checkpoint's folder and manifest, written atomically and verified by checksums.
- `tensors`: weights and optimizer state, as runs of elements.
- `vocabulary`: the chat template and added tokens that were trained with.
- `identity`: the settings and digests that tell whether a checkpoint is of this experiment.
- `user_code`: the code and default options of the plugins that those settings name.
- `migrate`: how the settings that earlier releases stored are read today.

When to save, and where to resume from, is decided in `framework.training`.
"""
