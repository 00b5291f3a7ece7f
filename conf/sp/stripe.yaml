# A ring in which tokens are dealt to the ranks one at a time.
defaults:
  - _keys
  - _self_
name: stripe
