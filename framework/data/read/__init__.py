"""Sources to raw rows, each with its place.

- `raw_row`: `RawRow`, which every reader gives, and the ways in which a row can fail.
- `files`: the readers of one file: JSON, tables, text, Parquet and Arrow.
- `sources`: what `data.path` names: files, a hub data set, a function or the generated task.
- `agents`: the rows that an agent's plugin supplies.
"""
