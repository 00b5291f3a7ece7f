# Keys and values pass around a ring; a rank holds one contiguous piece of each segment.
defaults:
  - _keys
  - _self_
name: ring
