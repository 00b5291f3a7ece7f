"""From a user's rows to tokenized examples. Each part imports only those above it.

- `picture`: a reference to a picture.
- `example`: `Example` and `Continuation`, which the rest of the framework trains on.
- `trie`: some examples' sequences, with their common prefixes held once.
- `read`: files, hub data sets and functions to raw rows.
- `rows`: a raw row of any shape to a prompt and its sides.
- `tokenize`: a prompt and its sides to an example.
- `cache`: tokenizes a source once, and keeps its examples on disk.
- `dataset`: `prepare_data`, which runs all of this, and the `Dataset` that it gives.
- `order`: which examples make each batch.
- `stream`: the order that reads and tokenizes its rows as a run goes.
"""
