# A back end of your own, which has no file here. Set generation.name, and add its options as +generation.<option>.
defaults:
  - _sampling
  - _self_
name: ???
