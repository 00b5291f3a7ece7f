"""From a step's examples to the packs that each rank runs.

- `packer`: which sequences go into which pack.
- `collator`: where their tokens go inside a pack, and which token predicts which.
"""
