# Score each step as it comes: with a frozen copy, or with the starting adapter if there is one.
name: live
path: null  # another model with the same tokenizer; null is the starting policy
