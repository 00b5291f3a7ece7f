"""A raw row of any shape to a `Row`: a prompt and its sides, which are the answers that follow it.

- `fields`: a row's columns, by the role that each plays.
- `pictures`: the marks that stand for pictures in a message's text, and their bytes.
- `messages`: conversations and tools in any format, to the one that chat templates read.
- `requests`: a request to OpenAI's Responses or Anthropic's Messages, as messages and tools.
- `traces`: agents' traces and runs' logs, as rows of the usual columns.
- `shapes`: recognises the shape, builds the `Row`, and refuses one that would lose a part of itself.
"""
