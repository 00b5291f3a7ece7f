"""The data cache: each source is tokenized once, and its examples are memory-mapped from disk.

- `store`: one source's examples, the summary of its rows, and its digest.
- `preparation`: finds a source in the cache, or tokenizes it there in several processes.
"""
