# @package _global_
# What all algorithms share.
algo:
  loss: null  # a loss in place of the algorithm's own: a registered name or file.py:name
  params: {}  # that loss's arguments
