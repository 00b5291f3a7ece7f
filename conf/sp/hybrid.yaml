# Ulysses within groups of sp.ulysses_degree ranks, and a zigzag ring across the groups.
defaults:
  - _keys
  - _self_
name: hybrid
