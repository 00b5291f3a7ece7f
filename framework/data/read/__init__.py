"""Files and hub data sets to raw rows, each with its place in its source.

- `sources`: finds the source that `data.path` names: `hub` for a hub data set, `demo` for none, or else files.
- `functions`: rows that a Python function makes.
- `paths`: what a name says about its format.
- `files`: chooses the reader for one file.
- `decoding`: a text file's compression and encoding.
- `extent`: the limits on what a text file unpacks to.
- `json_rows`, `tables`, `arrow`: the readers of JSON, of CSV and TSV, and of Parquet and Arrow.
- `raw_row`: `RawRow`, which all of them give, and the ways in which a row can fail.
"""
