# For rows of mixed lengths: a tree stays on as few ranks as balance allows, and a rank gets only the keys that it sees.
defaults:
  - _keys
  - _self_
name: adaptive
