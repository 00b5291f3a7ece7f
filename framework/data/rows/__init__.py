"""A raw row of any shape to a `Row`: a prompt and its sides, which are the answers that follow it.

- `fields`: a row's columns, by the role that each plays.
- `spellings`: the table of other formats' names for roles, keys, parts and columns.
- `envelopes`: the items of a conversation, unwrapped into flat messages.
- `messages`: conversations, in the one form that chat templates read.
- `tools`: tool schemas and tool calls, likewise.
- `columns`: the columns beside a prompt: system prompt, tools, history and media.
- `pretokenized`: rows that hold token ids.
- `checks`: what makes a row bad though it fits a shape.
- `shapes`: recognises the shape, and builds the `Row`.
"""
