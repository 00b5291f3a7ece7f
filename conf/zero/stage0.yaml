# Nothing is sharded. For float32 only: in bfloat16 this stage would sum gradients in bfloat16.
defaults:
  - _keys
  - _self_
stage: 0
