"""A `Row` to an `Example`: token ids, and which of them are trained.

- `encoder`: `RowEncoder`, which takes one raw row through all of the others.
- `vocabulary`: the tokenizer, with its chat template, its stop tokens and the tokens that users have added.
- `template`: renders the chat template, and learns its habits from trial conversations.
- `turns`: cuts a conversation's text into untrained prompts and trained answers.
- `text`: pieces of text to ids.
- `pictures`: the model's processor, which gives a picture's tokens and pixels.
- `streams`: a row's per-token columns.
- `lengths`: measures examples, and cuts them to a limit.
"""
