# A ring in which a rank holds an early and a late piece of each segment, so that causal work balances.
defaults:
  - _keys
  - _self_
name: zigzag
