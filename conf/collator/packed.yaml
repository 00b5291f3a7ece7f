# Whole sequences one after another, each with its own copy of the prompt.
name: packed
