# @package _global_
# GRPO on a 256M vision-language model that is to say whether a picture has a triangle, on two CPU cores.
# It reads data/nlvr/dev.parquet. eval/reward is the accuracy on 40 held-out pictures.
defaults:
  - override /algo: grpo
  - override /schedule: constant
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze: [vision_model, connector]  # so a picture is encoded once, for sampling and training together
  gradient_checkpointing: false
data:
  path: framework_plugins.recipes.nlvr:questions
  eval_path: framework_plugins.recipes.nlvr:held_out
  processor_kwargs: {do_image_splitting: false}
generation:
  max_new_tokens: 3
reward:
  functions: [exact_match]
  params:
    exact_match: {pattern: '[A-Za-z]+', ignore_case: true}
algo:
  num_generations: 8
optim:
  lr: 1.0e-5
train:
  batch_size: 4
  steps: 20
eval:
  num_generations: 1
  temperature: 0
  batch_size: 20
checkpoint:
  at_end: false
