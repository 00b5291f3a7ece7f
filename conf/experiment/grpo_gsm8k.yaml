# @package _global_
# GRPO on GSM8K (Cobbe et al., 2021), on one GPU or more. Add generation=vllm for speed.
# To evaluate: 'data.eval_path={test: {path: openai/gsm8k, subset: main, split: test}}'
defaults:
  - override /algo: grpo
  - override /schedule: constant
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  path:
    - {path: openai/gsm8k, subset: main}
  system_prompt: "Work through the problem step by step. End with a line that holds #### and then the number alone."
  max_length: 1024
generation:
  max_new_tokens: 512
reward:
  functions: [math]
algo:
  num_generations: 8
optim:
  lr: 2.0e-6
schedule:
  warmup: 10
train:
  batch_size: 32
eval:
  num_generations: 1
  temperature: 0
