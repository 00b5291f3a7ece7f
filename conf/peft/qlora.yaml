# LoRA on a base model quantized to 4 bits (NF4). Needs the `qlora` extra, and a ZeRO stage below 3.
defaults:
  - lora
  - _self_
name: qlora
