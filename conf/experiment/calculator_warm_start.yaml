# @package _global_
# The warm start of experiment=calculator. It gives SmolLM2 a chat template that has tools, and shows it conversations
# of which one in three uses the calculator. So the model learns how to call it, but not that it always should.
defaults:
  - override /algo: sft
  - override /sampler: sequential  # so that each step has one conversation that uses the tool
  - override /schedule: linear
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  gradient_checkpointing: false
data:
  path: framework_plugins.recipes.calculator:demonstrations
  chat_template: trl:qwen2_5  # ChatML, as SmolLM2's own is
optim:
  lr: 2.0e-4
schedule:
  warmup: 3
train:
  batch_size: 3
  steps: 40
  micro_tokens: 1024
checkpoint:
  at_end: false
run:
  dir: runs/calculator-warm-start
