# Keys and values are all-gathered, a few heads at a time.
defaults:
  - _keys
  - _self_
name: llama3
