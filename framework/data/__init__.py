"""From a user's rows to tokenized examples. Each part imports only those above it.

- `example`: `Example` and `Continuation`, which the rest of the framework trains on.
- `prefixes`: sorts a data set's rows by how they start.
- `trie`: some examples' sequences, with their common prefixes held once.
- `read`: files and hub data sets to raw rows.
- `rows`: a raw row of any shape to a prompt and its sides.
- `tokenize`: a prompt and its sides to an example.
- `digest`: the hash by which a checkpoint recognises its data.
- `cache`: tokenizes a source once, and keeps its examples on disk.
- `dataset`: `prepare_data`, which runs all of this, and the `Dataset` that it gives.
- `order`: which examples make each batch.
"""
