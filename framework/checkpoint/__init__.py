"""The stored format of a checkpoint, which any layout can write and any other can read.

- `store`: a checkpoint's folder and manifest, written atomically and verified by checksums.
- `tensors`: weights and optimizer state, as runs of elements.
- `state`: what the loader, the callbacks or a script keep beside them.
- `identity`: the settings, digests and user's code that tell whether a checkpoint is of this experiment.
- `folders`: which files a run wrote, and putting one model or checkpoint in the place of another.
- `migrate`: the only module that knows an earlier format.

When to save, and where to resume from, is decided in `framework.tasks`.
"""
