"""From a step's examples to the packs that each rank runs.

- `budget`: how many tokens a pack may hold.
- `units`: the parts of a step that are never cut, and bundles of those that begin alike.
- `packer`: which of them go into which pack.
- `deals`: keeps a batch's deal for all of its passes.
- `collator`: where their tokens go inside a pack, and which token predicts which.
"""
