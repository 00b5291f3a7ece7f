"""A `Row` to an `Example`: token ids, and which of them are trained.

- `vocabulary`: the tokenizer, with its chat template and stop tokens.
- `control`: which special tokens are the model's own, and which its users have added.
- `template`: renders the chat template, and learns its habits from trial conversations.
- `thoughts`: learns the markers that the template puts around reasoning.
- `answers`: the text that a model would generate for one message, after the generation prompt.
- `turns`: cuts a conversation's text into trained and untrained pieces.
- `text`: pieces of text to ids, and a conversation's prompts without tokenizing its history again.
- `unread`: what the summary says of a row beyond its tokens: unused keys, and control tokens in text.
- `abridged`: cuts the middle out of a huge row before it is tokenized.
- `foreign_ids`: sets aside a row's token ids if they are for another tokenizer.
- `padding`: the token that a reward model is padded with.
- `lengths`: measures and truncates examples.
- `encoder`: `RowEncoder`, which takes one raw row through all of these.
"""
