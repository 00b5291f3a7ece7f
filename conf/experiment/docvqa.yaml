# @package _global_
# GRPO on questions about scanned documents (DocVQA; Mathew et al., 2021), on eight GPUs. It has not been trained.
# A group of 16 encodes its page once. The validation split is used, since the test split has no answers.
defaults:
  - override /algo: grpo
  - override /zero: stage3
  - override /schedule: constant
model:
  path: Qwen/Qwen3-VL-8B-Instruct
data:
  path:
    - {path: lmms-lab/DocVQA, subset: DocVQA, split: validation}
  eval_share: 0.05
  system_prompt: "Answer with the words of the document alone."
  max_length: 8192
  processor_kwargs: {size: {shortest_edge: 65536, longest_edge: 4194304}}  # at most 4,096 tokens for a page
generation:
  max_new_tokens: 64
reward:
  functions: [exact_match]
  params:
    exact_match: {column: answers, ignore_case: true}
algo:
  num_generations: 16
optim:
  lr: 1.0e-6
  groups: [{pattern: visual, lr: 2.0e-7}]
train:
  batch_size: 64
eval:
  num_generations: 1
  temperature: 0
