# vllm on GPUs, if it is installed and can run the model; otherwise local, whose keys this has.
defaults:
  - local
  - _self_
name: auto
