"""From a user's rows to tokenized examples."""
