# An all-to-all gives each rank all tokens of some heads.
defaults:
  - _keys
  - _self_
name: ulysses
