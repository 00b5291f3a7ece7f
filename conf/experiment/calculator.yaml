# @package _global_
# GRPO teaches a 135M model to use a calculator for products of three-digit numbers, on two CPU cores.
# Run experiment=calculator_warm_start first, in the same folder. eval/reward is the accuracy on held-out products.
defaults:
  - override /algo: grpo
  - override /env: tools
  - override /schedule: constant
model:
  path: runs/calculator-warm-start/final
  gradient_checkpointing: false
data:
  path: framework_plugins.recipes.calculator:questions
  eval_path: framework_plugins.recipes.calculator:held_out
env:
  tools: ["framework_plugins.recipes.calculator:calculator"]
  max_turns: 2
  max_tokens: 64
generation:
  max_new_tokens: 48
reward:
  functions: ["framework_plugins.recipes.calculator:correct"]
algo:
  num_generations: 6
optim:
  lr: 1.0e-5
train:
  batch_size: 2
  steps: 10
  micro_tokens: 1024
eval:
  num_generations: 1
  batch_size: 50
checkpoint:
  at_end: false
