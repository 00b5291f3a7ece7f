"""A `Row` to an `Example`: token ids, and which of them are trained.

- `vocabulary`: the tokenizer, with its chat template and stop tokens.
- `control`: which special tokens are the model's own, and which its users have added.
- `template`: renders the chat template, and learns its habits from trial conversations.
- `thoughts`: learns the markers that the template puts around reasoning.
- `letters`: keeps a message's text from being read as the template's tokens.
- `answers`: the text that a model would generate for one message, after the generation prompt.
- `turns`: cuts a conversation's text into trained and untrained pieces.
- `text`: pieces of text to ids, and a conversation's prompts without tokenizing its history again.
- `questions`: tells plain questions, which get the template, from texts to continue.
- `unread`: what in a row would not reach the model.
- `abridged`: cuts the middle out of a huge row before it is tokenized.
- `foreign_ids`: sets aside a row's token ids if they are for another tokenizer.
- `scoring`: what is saved with a reward model: its padding, and how its rows were rendered.
- `lengths`: measures and truncates examples.
- `encoder`: `RowEncoder`, which takes one raw row through all of these.
"""
